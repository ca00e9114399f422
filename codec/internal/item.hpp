// The ItemInfo header, as docs/wire-format.md describes it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace ringfeed::detail {

/// What an item's payload is. On the wire this is the field `version`.
enum class Role : std::int32_t { tensor = 0, name = 1, structure = 2 };

/// On the wire this is the field `dataType`.
enum class ItemKind : std::int32_t { whole = 0, end = 1, abnormal = 2, slice = 3, last_slice = 4 };

struct ItemInfo {
  Role role;                 // version
  ItemKind kind;             // dataType
  std::uint32_t index;       // curCnt
  std::uint32_t count;       // cnt
  std::int32_t dtype;        // tensorType
  std::uint32_t rank;        // dimNum
  std::uint32_t dims_bytes;  // dynamicBitSize: the dims and the padding after them, or 0 for none
  std::uint16_t slices;      // sliceNum
  std::uint16_t slice;       // sliceId
  std::array<std::uint64_t, 3> reserved;
  std::uint64_t payload_bytes;  // dataLen
};

static_assert(sizeof(ItemInfo) == 64);
static_assert(offsetof(ItemInfo, slices) == 28 && offsetof(ItemInfo, payload_bytes) == 56);

inline constexpr std::size_t payload_alignment = 64;
inline constexpr std::int32_t marker_dtype = -1;
inline constexpr std::size_t max_slices = 65'535;
inline constexpr std::size_t max_items = std::size_t{1} << 20U;

constexpr bool is_marker(ItemKind kind) {
  return kind == ItemKind::end || kind == ItemKind::abnormal;
}

constexpr bool is_slice(ItemKind kind) {
  return kind == ItemKind::slice || kind == ItemKind::last_slice;
}

}  // namespace ringfeed::detail

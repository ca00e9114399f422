#pragma once

#include <string>

#include <ringfeed/codec.hpp>

#include "bytes.hpp"
#include "item.hpp"
#include "structure_check.hpp"

namespace ringfeed::detail {

/// An item whose header has been copied out and checked. Its payload is still where it was.
struct Item {
  Role role = Role::tensor;
  ItemKind kind = ItemKind::whole;
  DType dtype = DType::string;  // The name and the structure count as string scalars.
  std::uint16_t slices = 0;
  std::uint16_t slice = 0;
  std::uint32_t index = 0;
  std::size_t offset = 0;        // Of the header in its message.
  std::size_t tensor_bytes = 0;  // Of the whole tensor, as its dims tell; zero for strings.
  Bytes payload;
  Shape shape;

  std::size_t size_bytes() const { return dtype == DType::string ? payload.size() : tensor_bytes; }
};

/// Throws the FormatError for a field of `item`. `field` is its name in the wire format, and
/// `field_offset` its place in the header.
[[noreturn, gnu::cold]] void refuse_item(const Item& item, const char* field,
                                         std::size_t field_offset, const std::string& why);

/// Walks a message that is not trusted, and may be changing meanwhile.
class ItemReader {
 public:
  explicit ItemReader(Bytes message) : message_(message) {}

  bool done() const { return index_ == count_; }
  std::uint32_t index() const { return index_; }

  /// Reads the next item. `detached` is its payload, if that travelled beside the message.
  void next(Item& item, const Bytes* detached = nullptr);

 private:
  void check_position(const ItemInfo& info, const Item& item);
  void read_dims(const ItemInfo& info, Item& item);

  Bytes message_;
  std::size_t offset_ = 0;
  std::uint32_t index_ = 0;
  std::uint32_t count_ = 1;  // Until the first header tells.
  bool sliced_ = false;
};

/// The checks on a whole dataset that read payloads. These must be private copies by now.
/// Returns the number of tensors.
std::size_t check_contents(std::span<const Item> items, StructureChecker& structures);

/// decode() for a dataset that another process could change meanwhile. Its name, structure and
/// strings are put in `copies`, and checked there.
Message decode_shared(Bytes message, std::vector<std::byte>& copies);

/// The reason in a sender's abnormal marker, or what is wrong with that.
std::string abort_reason(Bytes marker);

}  // namespace ringfeed::detail

#include "item_reader.hpp"

#include "dtype_table.hpp"
#include "fail.hpp"
#include "strings.hpp"

namespace ringfeed::detail {
namespace {

struct Field {
  const char* name;
  std::size_t offset;
};

constexpr Field header_field{"header", 0};
constexpr Field role_field{"version", offsetof(ItemInfo, role)};
constexpr Field kind_field{"dataType", offsetof(ItemInfo, kind)};
constexpr Field index_field{"curCnt", offsetof(ItemInfo, index)};
constexpr Field count_field{"cnt", offsetof(ItemInfo, count)};
constexpr Field dtype_field{"tensorType", offsetof(ItemInfo, dtype)};
constexpr Field rank_field{"dimNum", offsetof(ItemInfo, rank)};
constexpr Field dims_bytes_field{"dynamicBitSize", offsetof(ItemInfo, dims_bytes)};
constexpr Field slices_field{"sliceNum", offsetof(ItemInfo, slices)};
constexpr Field slice_field{"sliceId", offsetof(ItemInfo, slice)};
constexpr Field payload_bytes_field{"dataLen", offsetof(ItemInfo, payload_bytes)};
constexpr Field dims_field{"dims", sizeof(ItemInfo)};

template <class... Arguments>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Item& item, Field field,
                                                   fmt::format_string<Arguments...> why,
                                                   Arguments... arguments) {
  refuse_item(item, field.name, field.offset,
              detail::vformat(text_of(why), fmt::make_format_args(arguments...)));
}

void check_kind(const ItemInfo& info, const Item& item) {
  if (info.role < Role::tensor || info.role > Role::structure) {
    refuse(item, role_field, "{} is not a known version", static_cast<int>(info.role));
  }
  if (info.kind < ItemKind::whole || info.kind > ItemKind::last_slice) {
    refuse(item, kind_field, "{} is not a known kind", static_cast<int>(info.kind));
  }
  if (info.slices != 0 && !is_slice(info.kind)) {
    refuse(item, slices_field, "it is {} in an item that is not a slice", info.slices);
  }
  if (info.slice != 0 && info.slice >= info.slices) {
    refuse(item, slice_field, "there is no slice {} of {}", info.slice, info.slices);
  }
}

void check_marker(const ItemInfo& info, const Item& item) {
  if (info.role != Role::tensor) refuse(item, role_field, "a marker has version 0");
  if (info.count != 1) refuse(item, count_field, "a marker stands alone, not among {}", info.count);
  if (info.rank != 0) refuse(item, rank_field, "a marker has no dims");
  if (info.kind == ItemKind::end && info.payload_bytes != 0) {
    refuse(item, payload_bytes_field, "an end marker has no payload");
  }
}

void check_tensor_size(const ItemInfo& info, Item& item) {
  item.dtype = static_cast<DType>(info.dtype);
  if (facts_of(item.dtype).name.empty()) {
    refuse(item, dtype_field, "{} is not a known dtype", info.dtype);
  }
  const auto elements = count_elements(item.shape);
  if (!elements) refuse(item, dims_field, "a dim is negative, or their product is over 2^56");
  item.tensor_bytes = payload_bytes(item.dtype, *elements);
  if (item.dtype != DType::string && info.slices == 0 && info.payload_bytes != item.tensor_bytes) {
    refuse(item, payload_bytes_field, "it is {}, but {} elements of {} take {} bytes",
           info.payload_bytes, *elements, dtype_name(item.dtype), item.tensor_bytes);
  }
}

}  // namespace

void refuse_item(const Item& item, const char* field, std::size_t field_offset,
                 const std::string& why) {
  fail(Errc::malformed_message, "malformed message: item {}, {} at offset {}: {}", item.index,
       field, item.offset + field_offset, why);
}

void ItemReader::check_position(const ItemInfo& info, const Item& item) {
  if (index_ == 0) {
    if (info.count == 0 || info.count > std::min(message_.size() / sizeof info, max_items)) {
      refuse(item, count_field, "{} bytes cannot be {} items (the limit is {})", message_.size(),
             info.count, max_items);
    }
    count_ = info.count;
    sliced_ = is_slice(info.kind);
  }
  if (info.index != index_) refuse(item, index_field, "it is {}, not {}", info.index, index_);
  if (info.count != count_) refuse(item, count_field, "it is {}, not {}", info.count, count_);
  if (is_slice(info.kind) != sliced_) refuse(item, kind_field, "slices and whole items are mixed");
  if (info.kind == ItemKind::last_slice && index_ + 1 != count_) {
    refuse(item, kind_field, "items follow the last of a sliced dataset");
  }
}

void ItemReader::read_dims(const ItemInfo& info, Item& item) {
  if (info.rank > Shape::max_rank) {
    refuse(item, rank_field, "{} is over the limit of {}", info.rank, Shape::max_rank);
  }
  const std::size_t needed = info.rank * sizeof(std::int64_t);
  const std::size_t taken = info.dims_bytes == 0 ? needed : info.dims_bytes;
  if (taken < needed) {
    refuse(item, dims_bytes_field, "{} bytes cannot hold {} dims", taken, info.rank);
  }
  if (taken > message_.size() - offset_) {
    refuse(item, info.dims_bytes == 0 ? rank_field : dims_bytes_field,
           "it asks for {} bytes, and {} are left", taken, message_.size() - offset_);
  }
  std::int64_t* const dims = item.shape.resize(info.rank);
  for (std::size_t axis = 0; axis < info.rank; ++axis) {
    dims[axis] = snapshot<std::int64_t>(message_.data() + offset_ + axis * sizeof *dims);
  }
  offset_ += taken;
}

void ItemReader::next(Item& item, const Bytes* detached) {
  item.index = index_;
  item.offset = offset_;
  if (message_.size() - offset_ < sizeof(ItemInfo)) {
    refuse(item, header_field, "it takes 64 bytes, and {} are left", message_.size() - offset_);
  }
  const auto info = snapshot<ItemInfo>(message_.data() + offset_);
  offset_ += sizeof info;
  check_kind(info, item);
  check_position(info, item);
  read_dims(info, item);

  item.role = info.role;
  item.kind = info.kind;
  item.slices = info.slices;
  item.slice = info.slice;
  if (info.role == Role::tensor && !is_marker(info.kind)) {
    check_tensor_size(info, item);
  } else {
    if (is_marker(info.kind)) check_marker(info, item);
    item.dtype = DType::string;
    item.shape.resize(0);
    item.tensor_bytes = 0;
  }

  const Bytes rest = detached != nullptr ? *detached : message_.subspan(offset_);
  if (info.payload_bytes > rest.size()) {
    refuse(item, payload_bytes_field, "it asks for {} bytes, and {} are left", info.payload_bytes,
           rest.size());
  }
  item.payload = rest.first(info.payload_bytes);
  if (detached == nullptr) offset_ += info.payload_bytes;
  if (++index_ == count_ && offset_ != message_.size()) {
    refuse(item, payload_bytes_field, "{} bytes are left over after the last item",
           message_.size() - offset_);
  }
}

std::size_t check_contents(std::span<const Item> items, StructureChecker& structures) {
  const Item* name = nullptr;
  const Item* structure = nullptr;
  std::size_t tensors = 0;
  for (const Item& item : items) {
    if (item.role != Role::tensor) {
      const Item*& only = item.role == Role::name ? name : structure;
      if (only != nullptr) refuse(item, role_field, "item {} has that version too", only->index);
      only = &item;
      continue;
    }
    ++tensors;
    if (item.dtype != DType::string) continue;
    if (const auto fault = strings_fault(item.shape, item.payload)) {
      refuse_item(item, "payload of the item", 0, *fault);
    }
  }
  if (structure != nullptr) {
    if (const auto fault = structures.fault(structure->payload, tensors)) {
      refuse_item(*structure, "payload of the item", 0, *fault);
    }
  }
  return tensors;
}

}  // namespace ringfeed::detail

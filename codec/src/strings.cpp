#include "strings.hpp"

#include <ringfeed/tensor_view.hpp>

#include "dtype_table.hpp"
#include "fail.hpp"

namespace ringfeed {
namespace detail {
namespace {

// Signed on the wire. Read as unsigned, a negative value is simply out of range.
struct StringPlace {
  std::uint64_t offset;
  std::uint64_t length;
};

std::optional<Bytes> find_string(Bytes payload, std::size_t count, std::size_t index) {
  const auto place = snapshot<StringPlace>(payload.data() + index * sizeof(StringPlace));
  if (place.offset < count * sizeof(StringPlace) || place.offset > payload.size() ||
      place.length > payload.size() - place.offset) {
    return std::nullopt;
  }
  return payload.subspan(place.offset, place.length);
}

}  // namespace

std::optional<std::string> strings_fault(const Shape& shape, Bytes payload) {
  if (shape.empty()) return std::nullopt;
  const std::size_t count = *count_elements(shape);
  if (count > payload.size() / sizeof(StringPlace)) {
    return format("{} bytes cannot hold the offsets of {} strings", payload.size(), count);
  }
  for (std::size_t index = 0; index < count; ++index) {
    if (!find_string(payload, count, index)) {
      return format("the offset and length of string {} lie outside the strings' bytes", index);
    }
  }
  return std::nullopt;
}

std::string_view string_at(DType dtype, const Shape& shape, Bytes bytes, std::size_t index) {
  check_cast(dtype, DType::string, nullptr, 1);
  const std::size_t count = *count_elements(shape);
  if (index >= count) fail(Errc::invalid_argument, "there is no string {} among {}", index, count);
  if (shape.empty()) return as_text(bytes);
  const auto found = find_string(bytes, count, index);
  if (!found) fail(Errc::malformed_message, "the offset of string {} was overwritten", index);
  return as_text(*found);
}

}  // namespace detail

std::vector<std::byte> pack_strings(std::span<const std::string_view> strings) {
  std::vector<std::byte> payload(strings.size() * sizeof(detail::StringPlace));
  for (std::size_t index = 0; index < strings.size(); ++index) {
    const detail::Bytes text = detail::as_bytes(strings[index]);
    const detail::StringPlace place{payload.size(), text.size()};
    std::memcpy(payload.data() + index * sizeof place, &place, sizeof place);
    payload.insert(payload.end(), text.begin(), text.end());
  }
  return payload;
}

}  // namespace ringfeed

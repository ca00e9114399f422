#include <algorithm>
#include <charconv>

#include <boost/locale/encoding_utf.hpp>

#include "dtype_table.hpp"
#include "npy.hpp"
#include "terminal.hpp"

namespace ringfeed::tools {
namespace {

std::u32string to_utf32(std::string_view text) {
  return boost::locale::conv::utf_to_utf<char32_t>(text.data(), text.data() + text.size());
}

// `descr` is a Python literal.
void write_header(const NpyOutput& output, std::string_view descr,
                  std::span<const std::int64_t> shape) {
  std::string dict = format("{{'descr': {}, 'fortran_order': False, 'shape': ({}{}), }}", descr,
                            join_dims(shape), shape.size() == 1 ? "," : "");
  // Version 1 has two bytes for the size, and only version 3 is UTF-8.
  const bool is_ascii = std::ranges::none_of(dict, [](char each) { return (each & 0x80) != 0; });
  const char version = is_ascii && dict.size() < 65'000 ? 1 : 3;
  const std::size_t size_bytes = version == 1 ? 2 : 4;
  const std::size_t before_dict = npy_magic.size() + 2 + size_bytes;
  dict.resize(align_up(before_dict + dict.size() + 1, 64) - before_dict - 1, ' ');
  dict += '\n';
  std::string start = std::string(npy_magic) + version + '\0';
  for (std::size_t nth = 0; nth < size_bytes; ++nth) {
    start += static_cast<char>(dict.size() >> (8 * nth));
  }
  output.write(as_bytes(start + dict));
}

void write_strings(const NpyOutput& output, const TensorView& tensor, std::string_view tag) {
  std::vector<std::string_view> strings(*count_elements(tensor.shape()));
  for (std::size_t index = 0; index < strings.size(); ++index)
    strings[index] = tensor.string(index);
  const std::string_view descr = tag.starts_with(strings_tag) ? tag.substr(strings_tag.size()) : "";
  std::uint16_t tagged_length = 0;
  if (descr.size() > 2) std::from_chars(descr.begin() + 2, descr.end(), tagged_length);
  const bool text = !descr.starts_with("|S") && std::ranges::all_of(strings, is_utf8);
  std::size_t longest = std::max<std::size_t>(tagged_length, 1);
  bool ends_in_zero = false;
  for (const std::string_view string : strings) {
    longest = std::max(longest, text ? to_utf32(string).size() : string.size());
    ends_in_zero |= string.ends_with('\0');
  }
  if (ends_in_zero) {
    complain(
        format("NumPy will drop the zeros that end a string in {}; `ringfeed record` keeps them",
               output.label));
  }

  write_header(output, format("'{}{}'", text ? "<U" : "|S", longest), tensor.shape());
  std::string batch;
  for (const std::string_view string : strings) {
    const std::size_t end = batch.size() + longest * (text ? sizeof(char32_t) : 1);
    const std::u32string wide = text ? to_utf32(string) : U"";
    batch += text ? as_text(std::as_bytes(std::span(wide))) : string;
    batch.resize(end);
    if (batch.size() >= 1 * mib) output.write(as_bytes(std::exchange(batch, {})));
  }
  output.write(as_bytes(batch));
}

void write_header_of_numbers(const NpyOutput& output, const TensorView& tensor,
                             std::string_view tag) {
  const std::span<const std::int64_t> shape = tensor.shape();
  if (const auto tagged = dtype_of_tag(tag); tagged && tagged->wire == tensor.dtype()) {
    const std::string descr = tagged->tag.substr(tagged->tag.find(' ') + 1);
    if (tagged->kind != 'V') return write_header(output, format("'{}'", descr), shape);
    if (!shape.empty() && std::cmp_equal(shape.back(), tagged->bytes)) {
      return write_header(output, descr, shape.first(shape.size() - 1));
    }
  }
  const auto* const type = std::ranges::find(npy_types, tensor.dtype(), &NpyType::dtype);
  const unsigned bits = dtype_bits(tensor.dtype());
  if (type != npy_types.end()) {
    write_header(output, format("'{}{}'", bits == 8 ? '|' : '<', type->code), shape);
  } else if (bits % 8 == 0) {
    write_header(output, format("'|V{}'", bits / 8), shape);
  } else {
    write_header(output, "'|V1'", Shape{std::ssize(tensor.bytes())});
  }
}

}  // namespace

bool numpy_knows(DType dtype) {
  return dtype == DType::string ||
         std::ranges::find(npy_types, dtype, &NpyType::dtype) != npy_types.end();
}

void write_npy(const NpyOutput& output, const TensorView& tensor, std::string_view tag) {
  if (tensor.dtype() == DType::string) return write_strings(output, tensor, tag);
  write_header_of_numbers(output, tensor, tag);
  output.write(tensor.bytes());
}

}  // namespace ringfeed::tools

#include <fcntl.h>

#include <algorithm>
#include <charconv>
#include <cstdio>

#include <boost/locale/encoding_utf.hpp>

#include "dtype_table.hpp"
#include "npy.hpp"
#include "terminal.hpp"

namespace ringfeed::tools {
namespace {

std::u32string to_utf32(std::string_view text) {
  return boost::locale::conv::utf_to_utf<char32_t>(text.data(), text.data() + text.size());
}

/// A file that gets its name only once it is whole.
class NpyOutput : boost::noncopyable {
 public:
  explicit NpyOutput(const std::string& path)
      : path_(path),
        partial_(path + ".part"),
        file_(open(partial_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
    if (!file_) fail_on_file("create", quote(path_));
  }
  ~NpyOutput() {
    if (file_) unlink(partial_.c_str());
  }

  const std::string& path() const { return path_; }
  void write(Bytes bytes) { write_all(file_.get(), bytes, quote(path_)); }

  void write_header(std::string_view descr, const Shape& shape) {
    constexpr std::size_t before_dict = npy_magic.size() + 4;
    std::string dict = format("{{'descr': '{}', 'fortran_order': False, 'shape': ({}{}), }}", descr,
                              join_dims(shape), shape.size() == 1 ? "," : "");
    dict.resize(align_up(before_dict + dict.size() + 1, 64) - before_dict - 1, ' ');
    dict += '\n';
    const std::string version_and_size{1, 0, static_cast<char>(dict.size()),
                                       static_cast<char>(dict.size() >> 8U)};
    write(as_bytes(std::string(npy_magic) + version_and_size + dict));
  }

  void finish() {
    if (std::rename(partial_.c_str(), path_.c_str()) != 0) fail_on_file("write", quote(path_));
    file_ = {};
  }

 private:
  std::string path_;
  std::string partial_;
  Descriptor file_;
};

void write_strings(NpyOutput& output, const TensorView& tensor, std::string_view tag) {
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
               quote(output.path())));
  }

  output.write_header(strings_descr(text, longest), tensor.shape());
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

void write_numbers(NpyOutput& output, const TensorView& tensor) {
  const auto* const type = std::ranges::find(npy_types, tensor.dtype(), &NpyType::dtype);
  const unsigned bits = dtype_bits(tensor.dtype());
  if (type != npy_types.end()) {
    output.write_header(format("{}{}", bits == 8 ? '|' : '<', type->code), tensor.shape());
  } else if (bits % 8 == 0) {
    output.write_header(format("|V{}", bits / 8), tensor.shape());
  } else {
    output.write_header("|V1", {std::ssize(tensor.bytes())});
  }
  output.write(tensor.bytes());
}

}  // namespace

std::string strings_descr(bool text, std::size_t length) {
  return format("{}{}", text ? "<U" : "|S", length);
}

bool numpy_knows(DType dtype) {
  return dtype == DType::string ||
         std::ranges::find(npy_types, dtype, &NpyType::dtype) != npy_types.end();
}

void write_npy(const std::string& path, const TensorView& tensor, std::string_view tag) {
  NpyOutput output(path);
  if (tensor.dtype() == DType::string) {
    write_strings(output, tensor, tag);
  } else {
    write_numbers(output, tensor);
  }
  output.finish();
}

}  // namespace ringfeed::tools

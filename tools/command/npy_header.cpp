#include <algorithm>
#include <charconv>

#include "dtype_table.hpp"
#include "npy.hpp"

namespace ringfeed::tools {
namespace {

constexpr std::size_t max_header_bytes = 1 * mib;
constexpr std::size_t max_strings = std::size_t{1} << 28U;

[[noreturn]] void refuse_npy(const Input& input, const std::string& why) {
  fail(Errc::invalid_argument, "{} {}", input.label(), why);
}

/// Reads the little of Python's syntax that a header has.
class HeaderParser {
 public:
  HeaderParser(const Input& input, std::string_view text) : input_(input), rest_(text) {}

  NpyHeader parse() {
    std::vector<std::string_view> missing{"descr", "fortran_order", "shape"};
    expect("{");
    take_items("}", [&] {
      const std::string_view key = take_string();
      if (std::erase(missing, key) == 0) refuse_syntax("a known key");
      expect(":");
      if (key == "descr") take_dtype();
      if (key == "fortran_order") take_order();
      if (key == "shape") take_shape();
    });
    if (!missing.empty()) refuse_syntax(format("the key '{}'", missing.front()));
    skip_spaces();
    if (!rest_.empty()) refuse_syntax("its end");
    return header_;
  }

 private:
  [[noreturn]] void refuse_syntax(std::string_view wanted) const {
    refuse_npy(input_, format("has a corrupt header: {} should come before {}; save it again",
                              wanted, quote(rest_.substr(0, 20))));
  }

  void skip_spaces() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  bool take(std::string_view token) {
    skip_spaces();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!take(token)) refuse_syntax(format("'{}'", token));
  }

  template <class TakeItem>
  void take_items(std::string_view closing, TakeItem take_item) {
    while (!take(closing)) {
      take_item();
      if (!take(",")) return expect(closing);
    }
  }

  std::string_view take_string() {
    const char mark = take("'") ? '\'' : take("\"") ? '"' : '\0';
    const std::size_t end = rest_.find(mark);
    if (mark == '\0' || end == std::string_view::npos) refuse_syntax("a string");
    return std::exchange(rest_, rest_.substr(end + 1)).substr(0, end);
  }

  void take_order() {
    header_.fortran_order = take("True");
    if (!header_.fortran_order) expect("False");
  }

  void take_shape() {
    std::vector<std::int64_t> dims;
    expect("(");
    take_items(")", [&] {
      const auto [end, error] = std::from_chars(rest_.begin(), rest_.end(), dims.emplace_back());
      if (error != std::errc()) refuse_syntax("a dim");
      rest_ = {end, rest_.end()};
      take("L");  // From Python 2.
      if (dims.size() > Shape::max_rank) {
        refuse_npy(input_, format("has over {} dims; reshape it", Shape::max_rank));
      }
    });
    header_.spec.shape = Shape(dims);
  }

  void take_dtype() {
    if (take("[")) refuse_npy(input_, "holds a structured array; save each field on its own");
    const std::string_view descr = take_string();
    const std::string_view code =
        descr.substr(std::min(descr.find_first_not_of("<>|="), descr.size()));
    header_.big_endian = descr.starts_with('>');
    header_.kind = code.empty() ? '\0' : code.front();

    const auto* const type = std::ranges::find(npy_types, code, &NpyType::code);
    if (type != npy_types.end()) {
      header_.spec.dtype = type->dtype;
      header_.element_bytes = dtype_bits(type->dtype) / 8;
      return;
    }
    std::uint32_t length = 0;
    if ((header_.kind != 'S' && header_.kind != 'U') ||
        std::from_chars(code.begin() + 1, code.end(), length).ptr != code.end()) {
      refuse_dtype(descr);
    }
    header_.spec.dtype = DType::string;
    header_.element_bytes = length * (header_.kind == 'U' ? sizeof(char32_t) : 1);
  }

  [[noreturn]] void refuse_dtype(std::string_view descr) const {
    const auto refuse = [&](const char* what, const char* remedy) {
      refuse_npy(input_,
                 format("holds {} ({}), which no tensor can; {}", what, quote(descr), remedy));
    };
    if (header_.kind == 'O') refuse("an object array", "save numbers or strings instead");
    if (header_.kind == 'M') refuse("datetime64", "save it as int64");
    if (header_.kind == 'm') refuse("timedelta64", "save it as int64");
    if (header_.kind == 'V') refuse("raw void bytes", "save a view of it as unsigned integers");
    if (descr.ends_with("f16") || descr.ends_with("c32"))
      refuse("long double", "save it as double");
    refuse_npy(input_, format("has the unknown dtype {}; save it as another", quote(descr)));
  }

  const Input& input_;
  std::string_view rest_;
  NpyHeader header_;
};

std::vector<std::byte> read_header_text(Input& input) {
  std::vector<std::byte> bytes;
  input.read(bytes, npy_magic.size());
  if (as_text(bytes).starts_with("PK")) {
    refuse_npy(input, "is a .npz or zip archive; unzip it and send the .npy files inside");
  }
  if (as_text(bytes) != npy_magic)
    refuse_npy(input, "is not a .npy file; write it with numpy.save");

  const auto read_part = [&](std::size_t size) {
    input.read(bytes, size);
    if (bytes.size() != size) refuse_npy(input, "is cut off inside its header; save it again");
  };
  read_part(2);
  const auto version = std::to_integer<int>(bytes[0]);
  if (version < 1 || version > 3) {
    refuse_npy(input, format("has .npy version {}; save it as version 1, 2 or 3", version));
  }
  read_part(version == 1 ? 2 : 4);
  std::uint32_t size = 0;
  std::memcpy(&size, bytes.data(), bytes.size());
  if (size > max_header_bytes) {
    refuse_npy(input, format("has a header of over {}, so it is corrupt or a structured array",
                             format_size(max_header_bytes)));
  }
  read_part(size);
  return bytes;
}

}  // namespace

NpyHeader read_npy_header(Input& input) {
  const std::vector<std::byte> text = read_header_text(input);
  NpyHeader header = HeaderParser(input, as_text(text)).parse();

  const auto elements = count_elements(header.spec.shape);
  if (!elements || *elements > max_elements / std::max<std::size_t>(header.element_bytes, 1)) {
    refuse_npy(input, format("has the impossible shape ({}); save it again",
                             join_dims(header.spec.shape)));
  }
  if (header.spec.dtype == DType::string && *elements > max_strings) {
    refuse_npy(input, format("has over {} strings; split it", max_strings));
  }
  header.elements = *elements;
  if (const auto left = input.remaining(); left && *left != header.data_bytes()) {
    refuse_npy_length(input, header, *left > header.data_bytes());
  }
  return header;
}

void refuse_npy_length(const Input& input, const NpyHeader& header, bool too_long) {
  const std::size_t size = header.data_bytes();
  refuse_npy(input, too_long
                        ? format("goes on after its array of {} bytes; save one to a file", size)
                        : format("is cut off: its array takes {} bytes; save it again", size));
}

}  // namespace ringfeed::tools

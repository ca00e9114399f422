#include <algorithm>
#include <charconv>
#include <set>

#include <boost/locale/encoding_utf.hpp>

#include "dtype_table.hpp"
#include "npy.hpp"

namespace ringfeed::tools {
namespace {

constexpr std::size_t max_header_bytes = 1 * mib;
constexpr std::size_t max_strings = std::size_t{1} << 28U;
constexpr std::size_t max_record_bytes = (std::size_t{1} << 31U) - 1;  // As in NumPy.
constexpr int max_record_depth = 32;

[[noreturn]] void refuse_npy(std::string_view label, const std::string& why) {
  fail(Errc::invalid_argument, "{} {}", label, why);
}

// What follows "M8" or "m8": nothing, or the likes of "[25ms]".
bool is_time_unit(std::string_view text) {
  if (text.empty()) return true;
  if (!text.starts_with('[') || !text.ends_with(']')) return false;
  text = text.substr(text.find_first_not_of("0123456789", 1));
  constexpr std::array<std::string_view, 13> units{"Y",  "M",  "W",  "D",  "h",  "m", "s",
                                                   "ms", "us", "ns", "ps", "fs", "as"};
  return std::ranges::find(units, text.substr(0, text.size() - 1)) != units.end();
}

/// Reads the little of Python's syntax that a header has.
class HeaderParser {
 public:
  HeaderParser(std::string_view label, std::string_view text) : label_(label), rest_(text) {}

  NpyHeader take_header() {
    NpyHeader header;
    std::vector<std::string_view> missing{"descr", "fortran_order", "shape"};
    expect("{");
    take_items("}", [&] {
      const std::string_view key = take_string();
      if (std::erase(missing, key) == 0) refuse_syntax("a known key");
      expect(":");
      if (key == "descr") header.dtype = take_dtype();
      if (key == "fortran_order") header.fortran_order = take_boolean();
      if (key == "shape") header.shape = take_shape();
    });
    if (!missing.empty()) refuse_syntax(format("the key '{}'", missing.front()));
    skip_spaces();
    if (!rest_.empty()) refuse_syntax("its end");
    return header;
  }

  NpyDtype take_dtype() {
    if (!take("[")) return simple_dtype(take_string());
    std::string literal(records_tag);
    const std::size_t bytes = take_fields(literal, 1);
    return {.tag = literal, .kind = 'V', .bytes = bytes};
  }

  NpyDtype simple_dtype(std::string_view descr) const {
    const std::string_view code = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
    NpyDtype dtype{.kind = code.empty() ? '\0' : code.front(),
                   .needs_swapping = descr.starts_with('>')};
    const auto* const type = std::ranges::find(npy_types, code, &NpyType::code);
    std::uint32_t length = 0;
    if (type != npy_types.end()) {
      dtype.wire = type->dtype;
      dtype.bytes = dtype_bits(type->dtype) / 8;
    } else if ((code.starts_with("M8") || code.starts_with("m8")) && is_time_unit(code.substr(2))) {
      dtype.wire = DType::int64;
      dtype.tag = format("{}<{}", times_tag, code);
      dtype.bytes = sizeof(std::int64_t);
    } else if (code.find_first_of("SUV") != 0 ||
               std::from_chars(code.begin() + 1, code.end(), length) !=
                   std::from_chars_result{code.end(), {}}) {
      refuse_dtype(descr, dtype.kind);
    } else if (dtype.kind == 'V') {
      return {.tag = format("{}'|V{}'", records_tag, length), .kind = 'V', .bytes = length};
    } else {
      const bool text = dtype.kind == 'U';
      dtype.wire = DType::string;
      dtype.tag = format("{}{}{}", strings_tag, text ? "<U" : "|S", length);
      dtype.bytes = length * (text ? sizeof(char32_t) : 1);
      dtype.needs_swapping &= text;
    }
    return dtype;
  }

 private:
  [[noreturn]] void refuse_syntax(std::string_view wanted) const {
    refuse_npy(label_, format("has a corrupt header: {} should come before {}; save it again",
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

  // With its quotes and escapes.
  std::string_view take_literal() {
    take("u");  // From Python 2.
    std::size_t end = 1;
    while (end < rest_.size() && rest_[end] != rest_[0]) end += rest_[end] == '\\' ? 2 : 1;
    if (rest_.find_first_of("'\"") != 0 || end >= rest_.size()) refuse_syntax("a string");
    return std::exchange(rest_, rest_.substr(end + 1)).substr(0, end + 1);
  }

  std::string_view take_string() {
    const std::string_view literal = take_literal();
    return literal.substr(1, literal.size() - 2);
  }

  bool take_boolean() {
    if (take("True")) return true;
    expect("False");
    return false;
  }

  Shape take_shape() {
    std::vector<std::int64_t> dims;
    expect("(");
    take_items(")", [&] {
      const auto [end, error] = std::from_chars(rest_.begin(), rest_.end(), dims.emplace_back());
      if (error != std::errc()) refuse_syntax("a dim");
      rest_ = {end, rest_.end()};
      take("L");                             // From Python 2.
      if (dims.size() >= Shape::max_rank) {  // Records take one more.
        refuse_npy(label_, format("has over {} dims; reshape it", Shape::max_rank - 1));
      }
    });
    return Shape(dims);
  }

  // Each is (name, dtype) or (name, dtype, shape), and padding is a field with no name. These add
  // what they read to `literal`, as today's Python spells it, and return its size.
  std::size_t take_fields(std::string& literal, int depth) {
    if (depth > max_record_depth) {
      refuse_npy(label_, format("has fields nested over {} deep; flatten them", max_record_depth));
    }
    std::size_t bytes = 0;
    std::set<std::string_view> names;
    literal += '[';
    take_items("]", [&] {
      expect("(");
      literal += literal.ends_with('[') ? "(" : ", (";
      const std::string_view name = take_name(literal);
      if (name.size() > 2 && !names.insert(name).second) {
        refuse_npy(label_, format("has two fields named {}; save it again", printable(name)));
      }
      expect(",");
      literal += ", ";
      bytes += take_field_type(literal, depth);
      if (bytes > max_record_bytes) refuse_syntax("a smaller field");
      expect(")");
      literal += ')';
    });
    literal += ']';
    return bytes;
  }

  std::string_view take_name(std::string& literal) {
    const bool has_title = take("(");
    if (has_title) {
      literal += format("({}, ", take_literal());
      expect(",");
    }
    const std::string_view name = take_literal();
    literal += format("{}{}", name, has_title ? ")" : "");
    if (has_title) expect(")");
    return name;
  }

  std::size_t take_field_type(std::string& literal, int depth) {
    std::size_t bytes = 0;
    if (take("[")) {
      bytes = take_fields(literal, depth + 1);
    } else {
      const std::string_view descr = take_string();
      bytes = simple_dtype(descr).bytes;
      literal += format("'{}'", descr);
    }
    if (!take(",")) return bytes;
    const Shape shape = take_shape();
    literal += format(", ({}{})", join_dims(shape), shape.size() == 1 ? "," : "");
    const std::optional<std::size_t> count = count_elements(shape);
    if (!count || *count > max_record_bytes / std::max<std::size_t>(bytes, 1)) {
      refuse_syntax("a smaller field");
    }
    return bytes * *count;
  }

  [[noreturn]] void refuse_dtype(std::string_view descr, char kind) const {
    if (kind == 'O') {
      refuse_npy(label_,
                 "holds an object array, which is a pickle; save numbers or strings instead");
    }
    if (descr.ends_with("f16") || descr.ends_with("c32")) {
      refuse_npy(label_, format("holds long double ({}), which no tensor can; save it as double",
                                quote(descr)));
    }
    refuse_npy(label_, format("has the unknown dtype {}; save it as another", quote(descr)));
  }

  std::string_view label_;
  std::string_view rest_;
};

// As UTF-8.
std::string read_header_text(Source& input) {
  std::vector<std::byte> bytes;
  const auto read_part = [&](std::size_t size) {
    input.read(bytes, size);
    if (bytes.size() == size) return;
    refuse_npy(input.label(), "is cut off inside its header; save it again");
  };
  read_part(2);
  const auto version = std::to_integer<int>(bytes[0]);
  if (version < 1 || version > 3) {
    refuse_npy(input.label(), format("has .npy version {}; save it as version 1, 2 or 3", version));
  }
  read_part(version == 1 ? 2 : 4);
  std::uint32_t size = 0;
  std::memcpy(&size, bytes.data(), bytes.size());
  if (size > max_header_bytes) {
    refuse_npy(input.label(), format("has a header of over {}; save it again, with fewer fields",
                                     format_size(max_header_bytes)));
  }
  read_part(size);
  if (version == 3) {
    if (is_utf8(as_text(bytes))) return std::string(as_text(bytes));
    refuse_npy(input.label(), "has a corrupt header, which is not UTF-8; save it again");
  }
  const auto* const latin1 = reinterpret_cast<const unsigned char*>(bytes.data());
  return boost::locale::conv::utf_to_utf<char>(std::u32string(latin1, latin1 + size));
}

}  // namespace

TensorSpec NpyHeader::spec() const {
  std::vector<std::int64_t> dims(shape.begin(), shape.end());
  if (dtype.kind == 'V') dims.push_back(static_cast<std::int64_t>(dtype.bytes));
  return {dtype.wire, Shape(dims)};
}

NpyHeader read_npy_header(Source& input) {
  NpyHeader header = HeaderParser(input.label(), read_header_text(input)).take_header();

  const auto elements = count_elements(header.shape);
  if (!elements || *elements > max_elements / std::max<std::size_t>(header.dtype.bytes, 1)) {
    refuse_npy(input.label(),
               format("has the impossible shape ({}); save it again", join_dims(header.shape)));
  }
  if (header.dtype.wire == DType::string && *elements > max_strings) {
    refuse_npy(input.label(), format("has over {} strings; split it", max_strings));
  }
  header.elements = *elements;
  if (const auto left = input.remaining(); left && *left < header.data_bytes()) {
    refuse_as_cut_off(input, header);
  }
  return header;
}

void refuse_as_cut_off(const Source& input, const NpyHeader& header) {
  refuse_npy(input.label(),
             format("is cut off: its array takes {} bytes; save it again", header.data_bytes()));
}

std::optional<NpyDtype> dtype_of_tag(std::string_view tag) {
  const bool is_times = tag.starts_with(times_tag);
  if (!is_times && !tag.starts_with(records_tag)) return std::nullopt;
  const std::string_view descr = tag.substr(tag.find(' ') + 1);
  try {
    HeaderParser parser("a tag", descr);
    NpyDtype dtype = is_times ? parser.simple_dtype(descr) : parser.take_dtype();
    if (dtype.tag == tag) return dtype;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the tensor is whole without it.
  }
  return std::nullopt;
}

}  // namespace ringfeed::tools

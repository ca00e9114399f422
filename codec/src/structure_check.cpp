#include "structure_check.hpp"

#include "fail.hpp"
#include "text.hpp"

namespace ringfeed::detail {
namespace {

using Kind = Structure::Kind;

class Walk {
 public:
  Walk(Bytes encoded, std::size_t tensors) : all_(encoded), rest_(encoded), tensors_(tensors) {}

  std::optional<std::string> fault() {
    if (value(1) && (rest_.empty() || refuse("bytes are left over"))) return std::nullopt;
    return format("{}, at byte {} of the structure", fault_, all_.size() - rest_.size());
  }

 private:
  // Every value takes a byte at least, so a huge count ends as soon as the bytes do.
  bool value(std::size_t depth) {
    if (depth > Structure::max_depth) return refuse("it is nested more than 64 deep");
    Bytes field;
    std::size_t count = 0;
    if (!take(1, field)) return false;
    switch (static_cast<Kind>(field[0])) {
      case Kind::none: return true;
      case Kind::boolean:
        return take(1, field) && (field[0] <= std::byte{1} || refuse("a boolean is not 0 or 1"));
      case Kind::integer:
      case Kind::real: return take(8, field);
      case Kind::text: return text();
      case Kind::bytes: return take_count(count) && take(count, field);
      case Kind::tensor:
        return take_count(count) && (count < tensors_ || refuse("it names a missing tensor"));
      case Kind::list:
      case Kind::tuple: return take_count(count) && values(count, depth + 1);
      case Kind::dict: return take_count(count) && values(2 * count, depth + 1);
      case Kind::tagged: return text() && value(depth + 1);
    }
    return refuse("a value is of an unknown kind");
  }

  bool values(std::size_t count, std::size_t depth) {
    while (count > 0 && value(depth)) --count;
    return count == 0;
  }

  bool text() {
    Bytes field;
    std::size_t length = 0;
    return take_count(length) && take(length, field) &&
           (is_utf8(as_text(field)) || refuse("text is not UTF-8"));
  }

  bool take_count(std::size_t& count) {
    Bytes field;
    if (!take(sizeof(std::uint32_t), field)) return false;
    count = snapshot<std::uint32_t>(field.data());
    return true;
  }

  bool take(std::size_t size, Bytes& field) {
    if (size > rest_.size()) return refuse("it is cut short");
    field = rest_.first(size);
    rest_ = rest_.subspan(size);
    return true;
  }

  bool refuse(const char* why) {
    fault_ = why;
    return false;
  }

  Bytes all_;
  Bytes rest_;
  std::size_t tensors_;
  const char* fault_ = "";
};

}  // namespace

std::optional<std::string> structure_fault(Bytes encoded, std::size_t tensors) {
  return Walk(encoded, tensors).fault();
}

}  // namespace ringfeed::detail

#include <array>
#include <limits>

#include <ringfeed/structure.hpp>

#include "fail.hpp"
#include "structure_check.hpp"
#include "text.hpp"

namespace ringfeed {
namespace {

using detail::Bytes;
using detail::fail;
using detail::snapshot;
using Kind = Structure::Kind;
using Count = std::uint32_t;

const char* describe(Kind kind) {
  constexpr std::array names{"none",     "a boolean", "an integer", "a real", "text",  "bytes",
                             "a tensor", "a list",    "a tuple",    "a dict", "tagged"};
  return names[static_cast<std::size_t>(kind)];
}

Bytes counted_bytes(const std::byte* body) { return {body + sizeof(Count), snapshot<Count>(body)}; }

const std::byte* skip(const std::byte* value, std::size_t values = 1) {
  for (; values > 0; --values) {
    const auto kind = static_cast<Kind>(*value++);
    switch (kind) {
      case Kind::none: break;
      case Kind::boolean: value += 1; break;
      case Kind::integer:
      case Kind::real: value += 8; break;
      case Kind::tensor: value += sizeof(Count); break;
      case Kind::tagged: ++values; [[fallthrough]];
      case Kind::text:
      case Kind::bytes: value += sizeof(Count) + snapshot<Count>(value); break;
      case Kind::list:
      case Kind::tuple:
      case Kind::dict:
        values += std::size_t{snapshot<Count>(value)} * (kind == Kind::dict ? 2 : 1);
        value += sizeof(Count);
        break;
    }
  }
  return value;
}

template <class T>
Bytes bytes_of(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

}  // namespace

Structure Structure::parse(Bytes encoded, std::size_t tensors) {
  if (const auto fault = detail::structure_fault(encoded, tensors)) {
    fail(Errc::malformed_message, "malformed structure: {}", *fault);
  }
  return Structure(encoded.data());
}

const std::byte* Structure::body(Kind wanted) const {
  const Structure value = untagged();
  const Kind found = value.kind();
  if (found != wanted && !(found == Kind::tuple && wanted == Kind::list)) {
    fail(Errc::invalid_argument, "the value is {}, not {}; check kind() first", describe(found),
         describe(wanted));
  }
  return value.start_ + 1;
}

bool Structure::boolean() const { return *body(Kind::boolean) != std::byte{0}; }
std::int64_t Structure::integer() const { return snapshot<std::int64_t>(body(Kind::integer)); }
double Structure::real() const { return snapshot<double>(body(Kind::real)); }
std::string_view Structure::text() const {
  return detail::as_text(counted_bytes(body(Kind::text)));
}
Bytes Structure::bytes() const { return counted_bytes(body(Kind::bytes)); }
std::size_t Structure::tensor() const { return snapshot<Count>(body(Kind::tensor)); }
Bytes Structure::encoded() const noexcept { return {start_, skip(start_)}; }

std::string_view Structure::tag() const noexcept {
  return kind() == Kind::tagged ? detail::as_text(counted_bytes(start_ + 1)) : std::string_view();
}

Structure Structure::untagged() const noexcept {
  Structure value = *this;
  while (value.kind() == Kind::tagged) value.start_ += 1 + sizeof(Count) + value.tag().size();
  return value;
}

std::size_t Structure::size() const {
  return snapshot<Count>(body(untagged().kind() == Kind::dict ? Kind::dict : Kind::list));
}

std::vector<Structure> Structure::children() const {
  const Structure container = untagged();
  const std::size_t count = size() * (container.kind() == Kind::dict ? 2 : 1);
  std::vector<Structure> result;
  result.reserve(count);
  for (const std::byte* child = container.start_ + 1 + sizeof(Count); result.size() < count;
       child = skip(child)) {
    result.push_back(Structure(child));
  }
  return result;
}

Structure Structure::operator[](std::size_t index) const {
  const std::byte* const list = body(Kind::list);
  if (index >= size()) fail(Errc::invalid_argument, "there is no value {} of {}", index, size());
  return Structure(skip(list + sizeof(Count), index));
}

std::optional<Structure> Structure::find(std::string_view key) const {
  const std::byte* pair = body(Kind::dict) + sizeof(Count);
  for (std::size_t left = size(); left > 0; --left, pair = skip(pair, 2)) {
    const Structure candidate = Structure(pair).untagged();
    if (candidate.kind() == Kind::text && candidate.text() == key) return Structure(skip(pair));
  }
  return std::nullopt;
}

Structure Structure::operator[](std::string_view key) const {
  if (const auto value = find(key)) return *value;
  fail(Errc::invalid_argument, "the dict has no key {}; check with find()", detail::quote(key));
}

using Builder = StructureBuilder;

Builder& Builder::none() { return put(Kind::none, {}); }
Builder& Builder::boolean(bool value) { return put(Kind::boolean, bytes_of(value)); }
Builder& Builder::integer(std::int64_t value) { return put(Kind::integer, bytes_of(value)); }
Builder& Builder::real(double value) { return put(Kind::real, bytes_of(value)); }
Builder& Builder::bytes(Bytes value) { return put_string(Kind::bytes, value); }
Builder& Builder::tensor(std::size_t index) { return put_count(Kind::tensor, index); }
Builder& Builder::list(std::size_t values) { return put_count(Kind::list, values); }
Builder& Builder::tuple(std::size_t values) { return put_count(Kind::tuple, values); }
Builder& Builder::dict(std::size_t pairs) { return put_count(Kind::dict, pairs); }

Builder& Builder::text(std::string_view value) {
  return put_string(Kind::text, detail::as_bytes(value));
}

Builder& Builder::tagged(std::string_view label) {
  return put_string(Kind::tagged, detail::as_bytes(label));
}

Builder& Builder::put(Kind kind, Bytes body) {
  encoded_.push_back(static_cast<std::byte>(kind));
  encoded_.insert(encoded_.end(), body.begin(), body.end());
  return *this;
}

Builder& Builder::put_count(Kind kind, std::size_t count) {
  if (count > std::numeric_limits<Count>::max()) {
    fail(Errc::too_large, "a structure's counts stop at 2^32 - 1, not {}; send it as a tensor",
         count);
  }
  return put(kind, bytes_of(static_cast<Count>(count)));
}

Builder& Builder::put_string(Kind kind, Bytes string) {
  put_count(kind, string.size());
  encoded_.insert(encoded_.end(), string.begin(), string.end());
  return *this;
}

}  // namespace ringfeed

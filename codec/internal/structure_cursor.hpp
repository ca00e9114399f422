#pragma once

#include <utility>

#include <ringfeed/structure.hpp>

#include "bytes.hpp"
#include "structure_check.hpp"

namespace ringfeed::detail {

/// Reads all of a checked structure in one pass, field by field as docs/wire-format.md has them.
/// Structure::children() would pass over each value once for each container that it is in.
class StructureCursor {
 public:
  explicit StructureCursor(const Structure& value) : next_(StructureAccess::start_of(value)) {}

  Structure::Kind peek() const { return static_cast<Structure::Kind>(*next_); }

  template <class Field>
  Field take() {
    Field field;
    std::memcpy(&field, next_, sizeof field);
    next_ += sizeof field;
    return field;
  }

  std::size_t take_count() { return take<std::uint32_t>(); }

  std::string_view take_string() {
    const std::size_t size = take_count();
    return as_text({std::exchange(next_, next_ + size), size});
  }

 private:
  const std::byte* next_;
};

}  // namespace ringfeed::detail

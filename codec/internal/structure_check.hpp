#pragma once

#include <optional>
#include <string>
#include <vector>

#include <ringfeed/structure.hpp>

#include "bytes.hpp"

namespace ringfeed::detail {

struct StructureAccess {
  /// `checked` has passed structure_fault().
  static Structure view(Bytes checked) noexcept { return Structure(checked.data()); }
  static const std::byte* start_of(const Structure& value) noexcept { return value.start_; }
};

/// What is wrong with `encoded` as the structure around `tensors` tensors, if anything.
std::optional<std::string> structure_fault(Bytes encoded, std::size_t tensors);

/// structure_fault() that remembers the last good structure, as most streams repeat one.
class StructureChecker {
 public:
  std::optional<std::string> fault(Bytes encoded, std::size_t tensors) {
    if (!good_.empty() && tensors == tensors_ && as_text(encoded) == as_text(good_)) return {};
    auto found = structure_fault(encoded, tensors);
    if (!found) {
      good_.assign(encoded.begin(), encoded.end());
      tensors_ = tensors;
    }
    return found;
  }

 private:
  std::vector<std::byte> good_;
  std::size_t tensors_ = 0;
};

}  // namespace ringfeed::detail

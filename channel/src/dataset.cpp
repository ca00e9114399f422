#include <ringfeed/dataset.hpp>

#include "fail.hpp"
#include "text.hpp"

namespace ringfeed::detail {

void refuse_index(std::size_t index, std::size_t tensors) {
  fail(Errc::invalid_argument, "there is no tensor {} in a dataset of {}", index, tensors);
}

std::size_t index_of_key(const std::optional<Structure>& structure, std::string_view key) {
  if (!structure) {
    fail(Errc::invalid_argument, "the dataset is a plain list, with no key {}; use an index",
         quote(key));
  }
  return (*structure)[key].tensor();
}

}  // namespace ringfeed::detail

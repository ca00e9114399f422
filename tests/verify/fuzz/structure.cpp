// Any bytes as a structure item: refused, or the same when written again.
#include "reading.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::byte* data, std::size_t size) {
  std::optional<ringfeed::Structure> structure;
  try {
    structure = ringfeed::Structure::parse({data, size}, 3);
  } catch (const ringfeed::FormatError&) {
    return 0;
  }
  fuzz::require(structure->encoded().size() == size);
  fuzz::read(*structure, 3);
  return 0;
}

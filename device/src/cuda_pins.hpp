#pragma once

#include <memory>

#include "bytes.hpp"
#include "cuda_context.hpp"

namespace ringfeed::detail {

/// Registers `pages` for every GPU, or joins those who have: the parties in one process share their
/// mapping of a block, and the driver refuses it twice. False if it cannot be pinned.
bool pin_pages(const std::shared_ptr<const CudaContext>& context, Bytes pages, bool read_only);
/// The last to call it unregisters them.
void unpin_pages(Bytes pages) noexcept;

}  // namespace ringfeed::detail

#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <new>

#include "bytes.hpp"

namespace ringfeed::detail {

struct FreeHeap {
  void operator()(void* memory) const noexcept { std::free(memory); }
};

using HeapBytes = std::unique_ptr<std::byte, FreeHeap>;

/// Memory that is not cleared, so its pages are taken only as they are written.
inline HeapBytes allocate_heap(std::size_t size, std::size_t alignment) {
  void* const memory = std::aligned_alloc(alignment, align_up(size, alignment));
  if (memory == nullptr) throw std::bad_alloc();
  return HeapBytes(static_cast<std::byte*>(memory));
}

}  // namespace ringfeed::detail

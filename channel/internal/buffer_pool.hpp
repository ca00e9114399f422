#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include <ringfeed/detail/storage.hpp>

#include "chore.hpp"

namespace ringfeed::detail {

/// Where a pool gets its memory. free() may come from any thread, and after the pool has gone.
class Allocator {
 public:
  virtual ~Allocator() = default;
  virtual void* allocate(std::size_t size) = 0;
  virtual void free(void* address, std::size_t size) noexcept = 0;
};

std::shared_ptr<Allocator> heap_allocator();

/// Buffers that are taken on one thread, dropped on any, and used again. They outlive the pool.
class BufferPool : boost::noncopyable {
 public:
  /// What becomes of buffers that have not been taken for two seconds. A pool that keeps them is
  /// one for which freeing is costly. So if it ever needs a size that it has freed, it keeps more.
  enum class Idle { kept, freed };

  explicit BufferPool(std::shared_ptr<Allocator> allocator, Idle idle = Idle::kept);
  ~BufferPool();

  StorageRef take(std::size_t size);

  /// Lets at least this much stay idle, so that the buffers of a steady stream are never freed.
  void expect(std::size_t bytes) noexcept {
    if (bytes > allowance_) [[unlikely]]
      raise_allowance(bytes);
  }

 private:
  class Buffer;
  struct Returns;

  void raise_allowance(std::size_t bytes) noexcept;
  StorageRef allocate(std::size_t size);
  void regret_freeing(std::size_t size) noexcept;
  bool free_stale() noexcept;
  void collect(Buffer* returned) noexcept;
  void free_idle_over(std::size_t bytes, std::size_t buffers) noexcept;

  std::shared_ptr<Returns> returns_;
  std::vector<Buffer*> idle_;  // The most recently used last.
  std::size_t idle_bytes_ = 0;
  std::size_t allowance_ = 0;

  Origin origin_;
  Idle idle_policy_;
  bool has_chore_ = false;  // Until then, nothing needs the mutex.
  std::mutex mutex_;
  Chore chore_{[this] { return free_stale(); }};
};

}  // namespace ringfeed::detail

#include "buffer_pool.hpp"

#include <sys/mman.h>

#include <array>
#include <atomic>
#include <bit>

#include "bytes.hpp"
#include "heap.hpp"
#include "system.hpp"

namespace ringfeed::detail {
namespace {

std::size_t bits_in(std::size_t size) { return static_cast<std::size_t>(std::bit_width(size)); }

constexpr std::size_t smallest_buffer = 256;
constexpr std::size_t least_allowance = 64 * mib;
constexpr std::size_t max_idle_buffers = 1024;

class HeapAllocator final : public Allocator {
 public:
  void* allocate(std::size_t size) override { return allocate_heap(size, 64).release(); }
  void free(void* address, std::size_t size) noexcept override {
    // malloc would keep the pages of all but the largest.
    if (void* pages = address;
        size >= 32 * kib && std::align(page_size(), 0, pages, size) != nullptr) {
      madvise(pages, size - size % page_size(), MADV_DONTNEED);
    }
    FreeHeap()(address);
  }
};

}  // namespace

std::shared_ptr<Allocator> heap_allocator() { return std::make_shared<HeapAllocator>(); }

// Dropped buffers wait in an intrusive stack, not in a queue: a destructor must neither allocate
// nor fail.
struct BufferPool::Returns {
  std::shared_ptr<Allocator> allocator;
  std::atomic<Buffer*> top{nullptr};
  std::atomic<std::size_t> bytes{0};
  std::atomic<std::size_t> allowance{0};
  std::atomic<std::size_t> allocated{0};
  std::array<std::atomic<std::size_t>, 65>
      freed{};  // How many buffers, by the bit width of their size.

  /// The top of the stack once the pool has gone.
  Buffer* closed() { return reinterpret_cast<Buffer*>(this); }
};

class BufferPool::Buffer final : public Storage {
 public:
  Buffer(std::shared_ptr<Returns> returns, std::size_t bytes)
      : Storage(returns->allocator->allocate(bytes)), size(bytes), returns_(std::move(returns)) {
    returns_->allocated.fetch_add(size, std::memory_order_relaxed);
  }
  ~Buffer() override {
    returns_->allocated.fetch_sub(size, std::memory_order_relaxed);
    returns_->freed[bits_in(size)].fetch_add(1, std::memory_order_relaxed);
    returns_->allocator->free(address(), size);
  }

  /// Small buffers are not worth the counting.
  std::size_t counted_size() const { return size >= 32 * kib ? size : 0; }

  const std::size_t size;
  Buffer* next = nullptr;
  unsigned seconds_idle = 0;

 private:
  void recycle() noexcept override {
    Returns& returns = *returns_;
    // Someone who drops many kept batches at once gets the memory back at once.
    const std::size_t counted = counted_size();
    if (counted != 0 && returns.bytes.fetch_add(counted, std::memory_order_relaxed) + counted >
                            returns.allowance.load(std::memory_order_relaxed)) {
      returns.bytes.fetch_sub(counted, std::memory_order_relaxed);
      delete this;
      return;
    }
    next = returns.top.load(std::memory_order_relaxed);
    while (next != returns.closed()) {
      // Pairs with the acquire of each exchange in the pool.
      if (returns.top.compare_exchange_weak(next, this, std::memory_order_release,
                                            std::memory_order_relaxed)) {
        return;
      }
    }
    delete this;
  }

  std::shared_ptr<Returns> returns_;
};

BufferPool::BufferPool(std::shared_ptr<Allocator> allocator, Idle idle)
    : returns_(std::make_shared<Returns>()), idle_policy_(idle) {
  returns_->allocator = std::move(allocator);
  idle_.reserve(max_idle_buffers);
  raise_allowance(least_allowance);
}

BufferPool::~BufferPool() {
  if (has_chore_ && origin_.inherited()) return;  // The chore may have been at work at the fork.
  chore_.cancel();
  collect(returns_->top.exchange(returns_->closed(), std::memory_order_acquire));
  free_idle_over(0, 0);
}

void BufferPool::raise_allowance(std::size_t bytes) noexcept {
  const std::lock_guard lock(mutex_);
  allowance_ = bytes;
  returns_->allowance.store(bytes, std::memory_order_relaxed);
}

StorageRef BufferPool::take(std::size_t size) {
  const auto lock = has_chore_ ? std::unique_lock(mutex_) : std::unique_lock<std::mutex>();
  if (returns_->top.load(std::memory_order_relaxed) != nullptr) {
    collect(returns_->top.exchange(nullptr, std::memory_order_acquire));
  }
  size = std::max(size, smallest_buffer);
  for (auto each = idle_.rbegin(); each != idle_.rend(); ++each) {
    Buffer& buffer = **each;
    if (buffer.size >= size && buffer.size <= 2 * size) {
      idle_.erase(std::next(each).base());
      idle_bytes_ -= buffer.size;
      return StorageRef(buffer);
    }
  }
  StorageRef buffer = allocate(size);
  if (idle_policy_ == Idle::kept) regret_freeing(static_cast<Buffer*>(buffer.get())->size);
  if (idle_policy_ == Idle::freed &&
      returns_->allocated.load(std::memory_order_relaxed) > always_kept_bytes) {
    has_chore_ = true;
    chore_.schedule();
  }
  return buffer;
}

void BufferPool::regret_freeing(std::size_t size) noexcept {
  std::atomic<std::size_t>& freed = returns_->freed[bits_in(size)];
  if (freed.load(std::memory_order_relaxed) == 0) return;
  freed.fetch_sub(1, std::memory_order_relaxed);
  raise_allowance(allowance_ + size);
}

// The chore.
bool BufferPool::free_stale() noexcept {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return true;
  collect(returns_->top.exchange(nullptr, std::memory_order_acquire));
  const auto is_fresh = [](Buffer* buffer) { return buffer->seconds_idle++ < 2; };
  free_idle_over(allowance_, static_cast<std::size_t>(std::ranges::count_if(idle_, is_fresh)));
  return returns_->allocated.load(std::memory_order_relaxed) > always_kept_bytes;
}

StorageRef BufferPool::allocate(std::size_t size) {
  try {
    return StorageRef(*new Buffer(returns_, size_class(size)));
  } catch (const std::exception&) {
    // Memory is short: try again with none idle and none to spare.
    free_idle_over(0, 0);
    return StorageRef(*new Buffer(returns_, size));
  }
}

void BufferPool::collect(Buffer* returned) noexcept {
  while (returned != nullptr) {
    Buffer* const buffer = std::exchange(returned, returned->next);
    if (const std::size_t counted = buffer->counted_size(); counted != 0) {
      returns_->bytes.fetch_sub(counted, std::memory_order_relaxed);
    }
    if (idle_.size() == max_idle_buffers) free_idle_over(allowance_, max_idle_buffers / 2);
    buffer->seconds_idle = 0;
    idle_.push_back(buffer);
    idle_bytes_ += buffer->size;
  }
  if (idle_bytes_ > allowance_) free_idle_over(allowance_, max_idle_buffers);
}

void BufferPool::free_idle_over(std::size_t bytes, std::size_t buffers) noexcept {
  auto kept = idle_.begin();
  for (; idle_bytes_ > bytes || static_cast<std::size_t>(idle_.end() - kept) > buffers; ++kept) {
    idle_bytes_ -= (*kept)->size;
    delete *kept;
  }
  idle_.erase(idle_.begin(), kept);
}

}  // namespace ringfeed::detail

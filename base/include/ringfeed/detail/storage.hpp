// Shared ownership of a tensor's memory. It is not for use: the public types need it inline.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <utility>

namespace ringfeed::detail {

/// Counted memory that goes back to where it came from when its last user lets go, on any thread.
/// The count is intrusive because a std::shared_ptr would allocate for each dataset.
class Storage {
 public:
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;

  /// An address in this process or, for device memory, whatever the back end allocated.
  void* address() const noexcept { return address_; }

 protected:
  explicit Storage(void* address = nullptr) : address_(address) {}
  virtual ~Storage() = default;

  void set_address(void* address) noexcept { address_ = address; }

 private:
  friend class StorageRef;
  virtual void recycle() noexcept = 0;

  void* address_;
  std::atomic<std::uint32_t> users_{0};
};

class StorageRef {
 public:
  StorageRef() = default;
  /// Becomes the first user of storage that has none.
  explicit StorageRef(Storage& unused) noexcept : storage_(&unused) {
    unused.users_.store(1, std::memory_order_relaxed);
  }
  StorageRef(const StorageRef& other) noexcept : storage_(other.storage_) {
    if (storage_ != nullptr) storage_->users_.fetch_add(1, std::memory_order_relaxed);
  }
  StorageRef(StorageRef&& other) noexcept : storage_(std::exchange(other.storage_, nullptr)) {}
  // Not one operator that takes a value: in a template, clang 14 never destroys that in `x = {}`.
  StorageRef& operator=(const StorageRef& other) noexcept {
    if (this != &other) *this = StorageRef(other);
    return *this;
  }
  StorageRef& operator=(StorageRef&& other) noexcept {
    StorageRef old(std::move(other));
    std::swap(storage_, old.storage_);
    return *this;
  }
  ~StorageRef() {
    // The decrement's release pairs with either acquire here in the last user, so that every use
    // comes before the recycling. A sole user need not pay for the decrement.
    if (storage_ != nullptr && (storage_->users_.load(std::memory_order_acquire) == 1 ||
                                storage_->users_.fetch_sub(1, std::memory_order_acq_rel) == 1)) {
      storage_->recycle();
    }
  }

  /// How many refs share the storage, which must be there. The acquire pairs with a dropped one's
  /// release, as in the destructor.
  std::size_t users() const noexcept { return storage_->users_.load(std::memory_order_acquire); }

  Storage* get() const noexcept { return storage_; }
  void* address() const noexcept { return storage_ != nullptr ? storage_->address() : nullptr; }
  std::byte* bytes() const noexcept { return static_cast<std::byte*>(address()); }
  explicit operator bool() const noexcept { return storage_ != nullptr; }

 private:
  Storage* storage_ = nullptr;
};

}  // namespace ringfeed::detail

#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

#include "bytes.hpp"
#include "descriptor.hpp"

namespace boost::interprocess {
class mapped_region;
}

namespace ringfeed::detail {

enum class Access { read_only, read_write };

/// A range of a segment in this process's memory.
class Mapping {
 public:
  Mapping(const Descriptor& file, std::size_t offset, std::size_t size, Access access);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::byte* data() const noexcept { return bytes_.data(); }
  MutableBytes bytes() const noexcept { return bytes_; }
  Access access() const noexcept { return access_; }

  /// Set once the block's pages have been freed, for whoever has registered them with a driver.
  void retire() noexcept { retired_.store(true, std::memory_order_relaxed); }
  bool retired() const noexcept { return retired_.load(std::memory_order_relaxed); }

 private:
  std::unique_ptr<boost::interprocess::mapped_region> region_;
  MutableBytes bytes_;
  Access access_;
  std::atomic<bool> retired_{false};
};

}  // namespace ringfeed::detail

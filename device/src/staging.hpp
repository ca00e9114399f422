#pragma once

#include <unordered_map>

#include <boost/interprocess/anonymous_shared_memory.hpp>

#include "buffer_pool.hpp"
#include "registrations.hpp"
#include "system.hpp"

namespace ringfeed::detail {

/// Host memory to gather bytes in on their way to a device. It never leaves the copying thread.
class StagingAllocator final : public Allocator {
 public:
  explicit StagingAllocator(Registrations& registrations)
      : registrations_(registrations), device_(registrations.device()) {}

  void* allocate(std::size_t size) override {
    Pages pages;
    try {
      pages.region = boost::interprocess::anonymous_shared_memory(align_up(size, page_size()));
    } catch (const boost::interprocess::interprocess_exception&) {
      throw std::bad_alloc();
    }
    void* const address = pages.region.get_address();
    Pages& kept = pages_[address] = std::move(pages);
    kept.pinned = registrations_.pin(kept.bytes(), false);
    return address;
  }

  void free(void* address, std::size_t /*size*/) noexcept override {
    const auto node = pages_.extract(address);
    if (node.mapped().pinned) device_.unregister_host(node.mapped().bytes());
  }

 private:
  struct Pages {
    boost::interprocess::mapped_region region;
    bool pinned = false;

    Bytes bytes() const {
      return {static_cast<const std::byte*>(region.get_address()), region.get_size()};
    }
  };

  Registrations& registrations_;
  Device& device_;
  std::unordered_map<const void*, Pages> pages_;
};

}  // namespace ringfeed::detail

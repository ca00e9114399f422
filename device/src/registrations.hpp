#pragma once

#include <memory>
#include <unordered_map>

#include <ringfeed/device.hpp>

#include "mapping.hpp"
#include "trace.hpp"

namespace ringfeed::detail {

/// The host memory that one drain, uploader or outfeed has readied for DMA. All of it is mapped
/// shared: a private page is copied when it is written after a fork, and the DMA keeps the old one.
class Registrations : boost::noncopyable {
 public:
  explicit Registrations(Device& device) : device_(device) {}
  ~Registrations() {
    for (const auto& [mapping, block] : blocks_) unregister(block);
  }

  /// Registers the block with the device, the first time.
  void ensure(const std::shared_ptr<Mapping>& block) {
    if (!blocks_.contains(block.get())) add(block);
  }

  /// For other pages, which the caller unregisters if this returns true.
  bool pin(Bytes pages, bool read_only) {
    const bool accepted = device_.register_host(pages, read_only);
    if (!accepted && device_.needs_pinning()) ++refusals_;
    return accepted;
  }

  Device& device() const { return device_; }
  std::uint64_t refusals() const { return refusals_; }

 private:
  struct Block {
    std::shared_ptr<Mapping> mapping;  // A range must be unregistered before it is unmapped.
    bool accepted = false;
  };

  void add(const std::shared_ptr<Mapping>& block) {
    const Nanoseconds start = trace::begin();
    // A sender frees blocks only to make a new one, so this is the time to unpin their pages. A
    // receiver retires the mapping of such a block, and a sender just drops it.
    for (auto each = blocks_.begin(); each != blocks_.end();) {
      const bool freed = each->first->retired() || each->second.mapping.use_count() == 1;
      if (freed) unregister(each->second);
      each = freed ? blocks_.erase(each) : std::next(each);
    }
    Block& added = blocks_[block.get()];
    added.mapping = block;
    added.accepted = pin(block->bytes(), block->access() == Access::read_only);
    trace::end("register", start);
  }

  void unregister(const Block& block) noexcept {
    if (block.accepted) device_.unregister_host(block.mapping->bytes());
  }

  Device& device_;
  std::unordered_map<const Mapping*, Block> blocks_;
  std::uint64_t refusals_ = 0;
};

}  // namespace ringfeed::detail

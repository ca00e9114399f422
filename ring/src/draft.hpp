#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "mapping.hpp"

namespace ringfeed::detail {

/// A block that a sender fills before it knows whether, or with what, it will be committed. It may
/// be destroyed on any thread, and must not be touched once it is committed or its sender has left.
class Draft {
 public:
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  // Pairs with the acquire in BlockPool::reclaim_drafts().
  ~Draft() { dropped_->store(true, std::memory_order_release); }

  std::byte* data() const noexcept { return mapping_->data(); }
  std::uint32_t index() const noexcept { return index_; }

 private:
  friend class BlockPool;
  Draft(std::uint32_t index, std::shared_ptr<Mapping> mapping)
      : index_(index), mapping_(std::move(mapping)) {}

  std::uint32_t index_;
  std::shared_ptr<Mapping> mapping_;
  std::shared_ptr<std::atomic<bool>> dropped_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace ringfeed::detail

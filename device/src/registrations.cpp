#include "registrations.hpp"

#include "trace.hpp"

namespace ringfeed::detail {

Registrations::~Registrations() {
  for (const auto& [mapping, block] : blocks_) unregister(block);
}

void Registrations::add(const std::shared_ptr<Mapping>& block) {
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
  added.accepted = device_.register_host(block->bytes(), block->access() == Access::read_only);
  trace::end("register", start);
}

void Registrations::unregister(const Block& block) noexcept {
  if (block.accepted) device_.unregister_host(block.mapping->bytes());
}

}  // namespace ringfeed::detail

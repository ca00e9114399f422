#include "window.hpp"

#include <bit>
#include <vector>

#include "fork.hpp"

namespace ringfeed::detail {
namespace {

Window* open_windows = nullptr;
Window* spare_windows = nullptr;  // So that a steady stream allocates nothing.

// Held from before a fork makes the windows private until it is over, so that none opens meanwhile.
constinit std::mutex opening;

void before_fork() {
  opening.lock();
  Window::make_all_private(nullptr);
}
void after_fork() { opening.unlock(); }

}  // namespace

StorageRef Window::open(std::shared_ptr<Segment> segment, std::shared_ptr<Mapping> mapping,
                        StorageRef lease, std::size_t offset) {
  // A segment has been opened, so this is registered after the handler that locks the tables, and
  // runs before it.
  at_fork<before_fork, after_fork, after_fork>();
  const std::lock_guard no_fork(opening);
  auto lock = lock_process_tables();
  Window& window =
      spare_windows != nullptr ? *std::exchange(spare_windows, spare_windows->next_) : *new Window;
  window.set_address(mapping->data() + offset);
  window.segment_ = std::move(segment);
  window.mapping_ = std::move(mapping);
  window.lease_ = std::move(lease);
  window.previous_ = nullptr;
  window.next_ = std::exchange(open_windows, &window);
  if (window.next_ != nullptr) window.next_->previous_ = &window;
  lock.unlock();
  return StorageRef(window);
}

void Window::recycle() noexcept {
  // These go after the lock does, as the last of each takes it too.
  StorageRef lease;
  std::shared_ptr<Segment> segment;
  std::shared_ptr<Mapping> mapping;
  const auto lock = lock_process_tables();
  lease = std::move(lease_);
  segment.swap(segment_);
  mapping.swap(mapping_);
  (previous_ != nullptr ? previous_->next_ : open_windows) = next_;
  if (next_ != nullptr) next_->previous_ = previous_;
  next_ = std::exchange(spare_windows, this);
}

std::optional<HeldBytes> Window::hold_behind(Bytes bytes) {
  const auto lock = lock_process_tables();
  for (Window* each = open_windows; each != nullptr; each = each->next_) {
    Mapping& mapping = *each->mapping_;
    const std::size_t offset =
        std::bit_cast<std::uintptr_t>(bytes.data()) - std::bit_cast<std::uintptr_t>(mapping.data());
    if (offset >= mapping.bytes().size() || bytes.size() > mapping.bytes().size() - offset)
      continue;
    if (!each->lease_ || mapping.is_private() || mapping.access() == Access::copy_on_write) break;
    const std::shared_ptr<Mapping>& twin = mapping.twin(each->segment_->file());
    return HeldBytes{twin->bytes().subspan(offset, bytes.size()), twin, each->lease_};
  }
  return std::nullopt;
}

void Window::make_private(const StorageRef& window) noexcept {
  auto& self = *static_cast<Window*>(window.get());
  std::shared_ptr<Segment> segment;
  const auto lock = lock_process_tables();
  segment.swap(self.segment_);
  if (segment) self.mapping_->make_private(segment->file());
}

template <class Chosen>
void Window::make_private_if(Chosen chosen) noexcept {
  std::vector<std::pair<std::shared_ptr<Segment>, StorageRef>> let_go;
  const auto lock = lock_process_tables();
  for (Window* each = open_windows; each != nullptr; each = each->next_) {
    if (!each->segment_ || !chosen(*each)) continue;
    each->mapping_->make_private(each->segment_->file());
    let_go.emplace_back(std::move(each->segment_), std::move(each->lease_));
  }
}

void Window::make_all_private(const Segment* only) noexcept {
  make_private_if(
      [&](const Window& each) { return only == nullptr || each.segment_.get() == only; });
}

void Window::make_leases_private(const std::function<bool(const StorageRef&)>& chosen) noexcept {
  make_private_if([&](const Window& each) { return each.lease_ && chosen(each.lease_); });
}

}  // namespace ringfeed::detail

#include "copier.hpp"

#include "loans.hpp"

namespace ringfeed::detail {

Copier::Copier(Device& device, const DrainOptions& options, Seat& seat)
    : device_(device),
      seat_(seat),
      chunk_bytes_(options.chunk),
      in_flight_(options.in_flight),
      queue_(device.make_queue(options.in_flight)) {}

Copier::~Copier() {
  queue_.reset();  // Waits for the chunks, before anything that they use is let go.
  for (const auto& [mapping, registration] : registrations_) unregister(registration);
}

void Copier::copy(const StorageRef& buffer, std::size_t offset, Bytes bytes,
                  const StorageRef& source) {
  for (std::size_t done = 0; done < bytes.size(); done += chunk_bytes_) {
    const Bytes chunk = bytes.subspan(done, std::min(chunk_bytes_, bytes.size() - done));
    if (in_flight_.full()) wait_for_oldest();
    // Listed first: a start that fails may have queued the copy all the same.
    in_flight_.push_back({buffer, source});
    queue_->start(buffer.address(), offset + done, chunk);
    count(seat_.device_bytes, chunk.size());
    count(seat_.device_copies, 1);
  }
}

void Copier::copy_block(const StorageRef& buffer, std::size_t offset, Bytes bytes,
                        const StorageRef& lease) {
  const std::shared_ptr<Mapping>& mapping = static_cast<const LentBlock*>(lease.get())->mapping();
  if (!registrations_.contains(mapping.get())) register_block(mapping);
  copy(buffer, offset, bytes, lease);
}

void Copier::poll() {
  while (!idle() && finish_oldest(false)) {
  }
}

bool Copier::finish_oldest(bool wait) {
  if (!queue_->finish_oldest(wait)) return false;
  in_flight_.pop_front();
  ++finished_;
  return true;
}

void Copier::register_block(const std::shared_ptr<Mapping>& mapping) {
  // A sender frees blocks only to make a new one, so this is the time to unpin their pages.
  for (auto each = registrations_.begin(); each != registrations_.end();) {
    const bool retired = each->first->retired();
    if (retired) unregister(each->second);
    each = retired ? registrations_.erase(each) : std::next(each);
  }
  Registration& registration = registrations_[mapping.get()];
  registration.mapping = mapping;
  registration.accepted =
      device_.register_host(mapping->bytes(), mapping->access() == Access::read_only);
}

void Copier::unregister(const Registration& registration) noexcept {
  if (registration.accepted) device_.unregister_host(registration.mapping->bytes());
}

}  // namespace ringfeed::detail

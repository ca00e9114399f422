#include "copier.hpp"

#include <cassert>

#include "trace.hpp"

namespace ringfeed::detail {

Copier::Copier(Device& device, const DrainOptions& options, DatasetReader& reader)
    : registrations_(device),
      reader_(reader),
      chunk_bytes_(options.chunk),
      in_flight_(options.in_flight),
      queue_(device.make_queue(options.in_flight)) {}

void Copier::copy(const StorageRef& buffer, std::size_t offset, Bytes bytes,
                  const StorageRef& source) {
  for (std::size_t done = 0; done < bytes.size(); done += chunk_bytes_) {
    const Bytes chunk = bytes.subspan(done, std::min(chunk_bytes_, bytes.size() - done));
    if (in_flight_.full()) wait_for_oldest();
    // Listed first: a start that fails may have queued the copy all the same.
    in_flight_.push_back({buffer, source, trace::begin()});
    queue_->start(buffer.address(), offset + done, chunk);
    reader_.count_device_copy(chunk.size());
  }
}

void Copier::copy_block(const StorageRef& buffer, std::size_t offset, Bytes bytes,
                        const StorageRef& lease) {
  registrations_.ensure(mapping_of(lease));
  copy(buffer, offset, bytes, lease);
}

void Copier::poll() {
  while (!idle() && finish_oldest(false)) {
  }
}

bool Copier::finish_oldest(bool wait) {
  assert(!idle());
  if (!queue_->finish_oldest(wait)) return false;
  if (trace::enabled) [[unlikely]] {
    // Spans of one thread must not overlap, and a chunk moves only after the one before it.
    trace::end("copy to device", std::max(in_flight_.front().started_at, last_finished_at_));
    last_finished_at_ = now();
  }
  in_flight_.pop_front();
  ++finished_;
  return true;
}

}  // namespace ringfeed::detail

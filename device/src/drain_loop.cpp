#include "drain_loop.hpp"

#include "trace.hpp"

namespace ringfeed::detail {

DrainLoop::DrainLoop(Inbox& inbox, Handoff& handoff, const std::shared_ptr<Device>& device,
                     const DrainOptions& options)
    : inbox_(inbox),
      handoff_(handoff),
      copier_(*device, options, inbox.reader().seat()),
      destination_(device, copier_, inbox.reader().seat(), options),
      unpacker_(inbox, destination_),
      pending_(options.prefetch),
      slices_stay_on_host_(inbox.reader().geometry().lanes) {}

void DrainLoop::run() {
  const ScopeExit last([&] { publish_finished(); });  // What did arrive goes before a failure.
  while (!handoff_.closed()) step();
}

// It sleeps on the channel or on the application only with no chunk in flight, as a sender may be
// waiting for that chunk's block.
void DrainLoop::step() {
  copier_.poll();
  publish_finished();
  const auto has_delivery = [&] {
    if (current_ == nullptr) current_ = handoff_.take_spare();
    return current_ != nullptr;
  };
  if (has_delivery()) {
    fill(*current_);
  } else if (!copier_.idle()) {
    copier_.wait_for_oldest();
  } else {
    handoff_.await_application(has_delivery);
  }
}

void DrainLoop::fill(Delivery& delivery) {
  const bool demanded = handoff_.asked() > issued_ && copier_.idle();
  try {
    Deadline deadline(copier_.idle() ? forever : no_wait);
    const FullEntry* record = nullptr;
    const Status status = inbox_.next(deadline, any_lane, record);
    if (status == Status::empty) {
      if (!copier_.idle()) copier_.wait_for_oldest();
    } else if (status == Status::end || unpack(*record, delivery.dataset)) {
      delivery.status = status;
      issue();
    }
    return;
  } catch (const Error& error) {
    if (error.code() == Errc::device_failed) throw;
    // Prefetching must not be the cause of running out: the application may be about to drop some.
    if (error.code() != Errc::out_of_device_memory || demanded) {
      delivery.error = std::current_exception();
    }
  }
  if (delivery.error) issue();
  // What follows an error depends on what the application does about it, like starting a successor.
  await_demand();
}

bool DrainLoop::unpack(const FullEntry& record, DeviceDataset& dataset) {
  const std::uint32_t lane = record.lane;
  const Part part = record.part;
  if (part == first_part) slices_stay_on_host_[lane] = false;
  destination_.aim(
      dataset, part == only_part ? std::nullopt : std::optional<bool>(slices_stay_on_host_[lane]));
  const Nanoseconds start = trace::begin();
  const bool complete = unpacker_.take(record, dataset) == Taken::dataset;
  trace::end("unpack", start);
  if (part == first_part) {
    // The name of a sliced dataset is its first part.
    const std::span<const Item> items = inbox_.assembly(lane).items();
    slices_stay_on_host_[lane] =
        !items.empty() && items[0].role == Role::name && stays_on_host(as_text(items[0].payload));
  }
  return complete;
}

void DrainLoop::issue() {
  pending_.push_back({std::exchange(current_, nullptr), copier_.started()});
  ++issued_;
}

void DrainLoop::publish_finished() {
  for (; !pending_.empty() && pending_.front().chunks <= copier_.finished(); pending_.pop_front()) {
    handoff_.publish(*pending_.front().delivery);
  }
}

void DrainLoop::await_demand() {
  while (!copier_.idle()) copier_.wait_for_oldest();
  publish_finished();
  handoff_.await_demand(issued_ + 1);
}

}  // namespace ringfeed::detail

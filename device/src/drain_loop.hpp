#pragma once

#include <cassert>

#include <boost/circular_buffer.hpp>

#include "device_destination.hpp"
#include "handoff.hpp"

namespace ringfeed::detail {

/// What a drain's thread does: from the reader, through the copier, to the handoff.
class DrainLoop {
 public:
  DrainLoop(DatasetReader& reader, Handoff& handoff, const std::shared_ptr<Device>& device,
            const DrainOptions& options)
      : reader_(reader),
        handoff_(handoff),
        copier_(*device, options),
        destination_(device, copier_, reader.copied_bytes(), options),
        pending_(options.prefetch) {}

  /// Returns when the handoff is closed. Throws if the device fails.
  void run() {
    const ScopeExit last([&] { publish_finished(); });  // What did arrive goes before a failure.
    while (!handoff_.closed()) step();
  }

 private:
  /// A delivery that is due once so many chunks have finished.
  struct Pending {
    Delivery* delivery;
    std::uint64_t chunks;
  };

  // It sleeps on the channel or on the application only with no chunk in flight, as a sender may be
  // waiting for that chunk's block.
  void step() {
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

  void fill(Delivery& delivery) {
    const bool demanded = handoff_.asked() > issued_ && copier_.idle();
    try {
      Deadline deadline(copier_.idle() ? forever : no_wait);
      const Status status = reader_.await(deadline);
      if (status == Status::empty) {
        if (!copier_.idle()) copier_.wait_for_oldest();
      } else if (status == Status::end || reader_.take(destination_.into(delivery.dataset)) ==
                                              DatasetReader::Taken::dataset) {
        delivery.status = status;
        issue();
      }
      return;
    } catch (const Error& error) {
      if (error.code() == Errc::device_failed) throw;
      // Prefetching must not be the cause of running out: the application may be about to drop
      // some.
      if (error.code() != Errc::out_of_device_memory || demanded) {
        delivery.error = std::current_exception();
      }
    }
    if (delivery.error) issue();
    // What follows an error depends on what the application does about it, like starting a
    // successor.
    await_demand();
  }

  void issue() {
    assert(current_ != nullptr && !pending_.full());
    pending_.push_back({std::exchange(current_, nullptr), copier_.started()});
    ++issued_;
  }

  void publish_finished() {
    reader_.set_device_totals(copier_.totals());
    for (; !pending_.empty() && pending_.front().chunks <= copier_.finished();
         pending_.pop_front()) {
      handoff_.publish(*pending_.front().delivery);
    }
  }

  void await_demand() {
    copier_.wait_for_all();
    publish_finished();
    handoff_.await_demand(issued_ + 1);
  }

  DatasetReader& reader_;
  Handoff& handoff_;
  Copier copier_;
  DeviceDestination destination_;
  boost::circular_buffer<Pending> pending_;
  Delivery* current_ = nullptr;
  std::uint64_t issued_ = 0;
};

}  // namespace ringfeed::detail

#include "handoff.hpp"

namespace ringfeed::detail {

Handoff::Handoff(std::size_t deliveries)
    : application_(deliveries), drain_(deliveries), deliveries_(deliveries) {
  for (Delivery& delivery : deliveries_) give(drain_, delivery);
}

Status Handoff::receive(DeviceDataset& dataset, Deadline& deadline) {
  // Pairs with the acquire in asked().
  asked_.store(taken_ + 1, std::memory_order_release);
  Delivery* delivery = nullptr;
  bool failed = false;
  const auto ready = [&] {
    // Pairs with the release in fail(). It is read first, so that earlier deliveries are found.
    failed = failed_.load(std::memory_order_acquire);
    delivery = application_.take();
    return delivery != nullptr || failed;
  };
  if (!ready()) {
    ringer_.ring(drain_.bell);
    if (!application_.sleeper.wait(ready, deadline)) return Status::empty;
  }
  if (delivery == nullptr) std::rethrow_exception(failure_);

  ++taken_;
  std::swap(dataset, delivery->dataset);
  const Status status = std::exchange(delivery->status, Status::ok);
  const std::exception_ptr error = std::exchange(delivery->error, nullptr);
  give(drain_, *delivery);
  if (error) std::rethrow_exception(error);
  return status;
}

void Handoff::close() noexcept {
  closed_.store(true, std::memory_order_relaxed);
  ringer_.ring(drain_.bell);
}

Delivery* Handoff::take_spare() { return drain_.take(); }

void Handoff::publish(Delivery& delivery) { give(application_, delivery); }

void Handoff::fail(std::exception_ptr error) noexcept {
  failure_ = std::move(error);
  // Pairs with the acquire in receive().
  failed_.store(true, std::memory_order_release);
  ringer_.ring(application_.bell);
}

void Handoff::give(Side& side, Delivery& delivery) {
  if (!side.queue.enqueue(side.producer, &delivery)) throw std::bad_alloc();
  ringer_.ring(side.bell);
}

}  // namespace ringfeed::detail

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
    if (!application_.sleeper.wait(ready, deadline)) {
      update_flag(false);
      return Status::empty;
    }
  }
  if (delivery == nullptr) std::rethrow_exception(failure_);

  ++taken_;
  std::swap(dataset, delivery->dataset);
  const Status status = std::exchange(delivery->status, Status::ok);
  const std::exception_ptr error = std::exchange(delivery->error, nullptr);
  give(drain_, *delivery);
  update_flag(error != nullptr);
  if (error) std::rethrow_exception(error);
  return status;
}

int Handoff::fileno() {
  if (!flag_) {
    flag_.emplace();
    // Pairs with the load in announce(). Either that sees this, or update_flag() sees its count.
    polled_.store(true, std::memory_order_seq_cst);
    update_flag(false);
  }
  return flag_->fileno();
}

// After an error the drain waits to be asked, so the application must come back.
void Handoff::update_flag(bool after_error) noexcept {
  if (!flag_) return;
  flag_->lower();
  if (after_error || announced_.load(std::memory_order_seq_cst) > taken_) flag_->raise();
}

void Handoff::announce() noexcept {
  announced_.fetch_add(1, std::memory_order_seq_cst);
  if (polled_.load(std::memory_order_seq_cst)) flag_->raise();
}

void Handoff::close() noexcept {
  closed_.store(true, std::memory_order_relaxed);
  ringer_.ring(drain_.bell);
}

Delivery* Handoff::take_spare() { return drain_.take(); }

void Handoff::publish(Delivery& delivery) {
  give(application_, delivery);
  announce();
}

void Handoff::fail(std::exception_ptr error) noexcept {
  failure_ = std::move(error);
  // Pairs with the acquire in receive().
  failed_.store(true, std::memory_order_release);
  ringer_.ring(application_.bell);
  announce();
}

void Handoff::give(Side& side, Delivery& delivery) {
  if (!side.queue.enqueue(side.producer, &delivery)) throw std::bad_alloc();
  ringer_.ring(side.bell);
}

}  // namespace ringfeed::detail

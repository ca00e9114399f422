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
      update_flag();
      return Status::empty;
    }
  }
  if (delivery == nullptr) std::rethrow_exception(failure_);

  ++taken_;
  std::swap(dataset, delivery->dataset);
  const Status status = std::exchange(delivery->status, Status::ok);
  const std::exception_ptr error = std::exchange(delivery->error, nullptr);
  give(drain_, *delivery);
  update_flag();
  if (error) std::rethrow_exception(error);
  return status;
}

int Handoff::fileno() {
  if (!flag_) {
    flag_.emplace();
    // Pairs with the load in raise_flag(). Either that sees this, or update_flag() sees its cause.
    polled_.store(true, std::memory_order_seq_cst);
    update_flag();
  }
  return flag_->fileno();
}

void Handoff::update_flag() noexcept {
  if (!flag_) return;
  flag_->lower();
  if (announced_.load(std::memory_order_seq_cst) > taken_ ||
      awaited_.load(std::memory_order_seq_cst) > asked()) {
    flag_->raise();
  }
}

void Handoff::raise_flag() noexcept {
  if (polled_.load(std::memory_order_seq_cst)) flag_->raise();
}

void Handoff::announce() noexcept {
  announced_.fetch_add(1, std::memory_order_seq_cst);
  raise_flag();
}

void Handoff::await_demand(std::uint64_t deliveries) {
  if (asked() >= deliveries) return;
  awaited_.store(deliveries, std::memory_order_seq_cst);
  raise_flag();
  await_application([&] { return asked() >= deliveries; });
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

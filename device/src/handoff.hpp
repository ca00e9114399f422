#pragma once

#include <atomic>
#include <exception>
#include <optional>
#include <vector>

#include <concurrentqueue.h>
#include <ringfeed/device_tensor.hpp>

#include "bell.hpp"
#include "ready_flag.hpp"

namespace ringfeed::detail {

/// The answer to one Drain::receive(): a dataset, the end of an epoch, or an error.
struct Delivery {
  DeviceDataset dataset;
  Status status = Status::ok;
  std::exception_ptr error;
};

/// A few deliveries that go round between a drain's thread and the application's.
class Handoff {
 public:
  explicit Handoff(std::size_t deliveries);

  // ---- The application's side ----

  /// Waits for the next delivery, and returns or throws what it holds.
  Status receive(DeviceDataset& dataset, Deadline& deadline);
  /// Readable while there is a delivery, or the drain is in await_demand().
  int fileno();
  void close() noexcept;

  // ---- The drain's side ----

  /// Null if all are out.
  Delivery* take_spare();
  void publish(Delivery& delivery);
  /// Makes every receive() throw this, after those that were published.
  void fail(std::exception_ptr error) noexcept;

  /// The number of deliveries that the application has asked for. The acquire pairs with the
  /// release in receive(), before which it dropped its last dataset.
  std::uint64_t asked() const { return asked_.load(std::memory_order_acquire); }
  bool closed() const { return closed_.load(std::memory_order_relaxed); }

  /// Waits until `ready()` or closed(). It looks whenever the application asks or takes.
  template <class Ready>
  void await_application(Ready ready) {
    Deadline never(forever);
    drain_.sleeper.wait([&] { return ready() || closed(); }, never);
  }
  /// Waits until that many have been asked for, or closed(). An event loop is woken to ask.
  void await_demand(std::uint64_t deliveries);

 private:
  /// What one side takes deliveries from, and sleeps on.
  struct Side {
    explicit Side(std::size_t deliveries) : queue(deliveries, 1, 0), producer(queue) {}

    Delivery* take() {
      Delivery* delivery = nullptr;
      queue.try_dequeue_from_producer(producer, delivery);
      return delivery;
    }

    Bell bell{};
    Party party{};
    Sleeper sleeper{bell, party};
    moodycamel::ConcurrentQueue<Delivery*> queue;
    // One token keeps the order, even if the application moves to another thread.
    moodycamel::ProducerToken producer;
  };

  void give(Side& side, Delivery& delivery);
  void announce() noexcept;
  void raise_flag() noexcept;
  void update_flag() noexcept;

  Side application_;
  Side drain_;
  Ringer ringer_;
  std::vector<Delivery> deliveries_;
  std::uint64_t taken_ = 0;
  std::atomic<std::uint64_t> asked_{0};
  std::exception_ptr failure_;
  std::atomic<bool> failed_{false};
  std::atomic<bool> closed_{false};

  std::atomic<std::uint64_t> announced_{0};  // Deliveries and failures.
  std::atomic<std::uint64_t> awaited_{0};    // By the last await_demand().
  std::atomic<bool> polled_{false};
  std::optional<ReadyFlag> flag_;
};

}  // namespace ringfeed::detail

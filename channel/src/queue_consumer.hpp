#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "queue_seat.hpp"
#include "unpacker.hpp"
#include "work_queue.hpp"

namespace ringfeed::detail {

/// One process's getting, and the items for which it owes a task_done. Thread-safe.
class QueueConsumer : public std::enable_shared_from_this<QueueConsumer> {
 public:
  using Delivery = WorkQueue::Delivery;

  explicit QueueConsumer(std::shared_ptr<QueueList> list);
  ~QueueConsumer();

  /// Returns false if no item waits. `dataset` is empty.
  bool take(Dataset& dataset, Delivery& delivery);
  /// Ends a delivery in one of these ways.
  enum class Outcome { accepted, refused, undone };
  void settle(Delivery& delivery, Outcome outcome);

  /// Finishes the oldest item that is owed here, if there is one.
  bool task_done();

 private:
  class ThreadWatch;

  std::uint64_t debtor() const;
  void unpack(const QueueItem& item, Dataset& dataset);
  void abandon_debts(std::uint64_t debtor) noexcept;

  Origin origin_;
  std::shared_ptr<QueueList> list_;
  std::mutex mutex_;
  std::optional<QueueSeat> seat_;  // Taken at the first get.
  Deliveries totals_{};
  Unpacker unpacker_;
  HostDestination destination_{totals_.copied_bytes};
  FullEntry entry_;
  std::map<std::uint64_t, std::deque<QueueItem>> debts_;  // By debtor(), the oldest first.
};

}  // namespace ringfeed::detail

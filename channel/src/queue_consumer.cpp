#include "queue_consumer.hpp"

#include "fail.hpp"

namespace ringfeed::detail {

/// Lasts as long as its thread, and then gives up the items that only that thread could finish.
class QueueConsumer::ThreadWatch {
 public:
  static ThreadWatch& here() {
    static thread_local ThreadWatch watch;
    return watch;
  }

  ~ThreadWatch() {
    for (const std::weak_ptr<QueueConsumer>& each : consumers_) {
      if (const auto consumer = each.lock()) consumer->abandon_debts(number);
    }
  }

  void add(std::weak_ptr<QueueConsumer> consumer) {
    std::erase_if(consumers_, [](const auto& each) { return each.expired(); });
    consumers_.push_back(std::move(consumer));
  }

  const std::uint64_t number = threads.fetch_add(1, std::memory_order_relaxed) + 1;

 private:
  static inline Atomic64 threads{0};
  std::vector<std::weak_ptr<QueueConsumer>> consumers_;
};

QueueConsumer::QueueConsumer(std::shared_ptr<QueueList> list)
    : list_(std::move(list)), unpacker_(0, 0, totals_) {}

QueueConsumer::~QueueConsumer() {
  while (!debts_.empty()) abandon_debts(debts_.begin()->first);
}

// Which item a task_done is for matters only if it could be delivered again.
std::uint64_t QueueConsumer::debtor() const {
  return list_->rules().deliveries > 1 ? ThreadWatch::here().number : 0;
}

bool QueueConsumer::take(Dataset& dataset, Delivery& delivery) {
  origin_.require("call");
  list_->probe();
  std::unique_lock lock(mutex_);
  if (!seat_) seat_.emplace(*list_);
  const std::optional<QueueItem> item = list_->take(seat_->index());
  if (!item) return false;
  delivery.consumer_ = this;
  delivery.ref_ = item->ref.word;
  delivery.state_ = item->state.pack();
  delivery.is_repeat_ = item->was_returned;
  try {
    unpack(*item, dataset);
  } catch (const Error& error) {
    lock.unlock();
    if (is_senders_fault(error)) delivery.refuse();
    throw;
  }
  return true;
}

void QueueConsumer::unpack(const QueueItem& item, Dataset& dataset) {
  const ScopeExit let_go([&] { entry_.drop_leases(); });
  seat_->load(item, entry_);
  unpacker_.unpack_whole(entry_, destination_.into(dataset));
}

void QueueConsumer::settle(Delivery& delivery, Outcome outcome) {
  QueueItem item{{delivery.ref_}, ItemState::unpack(delivery.state_)};
  if (origin_.inherited()) {
    // The item is the parent's.
  } else if (outcome == Outcome::undone) {
    list_->give_back(item);
  } else if (outcome == Outcome::refused) {
    list_->abandon(item);
  } else if (list_->rules().joinable == 0) {
    list_->finish(item);
  } else {
    const std::lock_guard lock(mutex_);
    const auto [found, is_new] = debts_.try_emplace(debtor());
    auto& [thread, debts] = *found;
    if (is_new && thread != 0) ThreadWatch::here().add(weak_from_this());
    // Another process may be calling task_done for these.
    while (thread == 0 && !debts.empty() && !list_->is_held(debts.front())) debts.pop_front();
    debts.push_back(item);
    if (thread == 0) list_->hold(debts.back());
  }
  delivery.consumer_ = nullptr;
}

bool QueueConsumer::task_done() {
  const std::lock_guard lock(mutex_);
  const auto found = debts_.find(debtor());
  if (found == debts_.end()) return false;
  for (std::deque<QueueItem>& debts = found->second; !debts.empty();) {
    const QueueItem item = debts.front();
    debts.pop_front();
    if (list_->finish(item)) return true;
  }
  return false;
}

void QueueConsumer::abandon_debts(std::uint64_t debtor) noexcept {
  if (origin_.inherited()) return;
  const std::lock_guard lock(mutex_);
  const auto debts = debts_.extract(debtor);
  if (!debts) return;
  try {
    for (const QueueItem& item : debts.mapped()) list_->abandon(item);
  } catch (const std::exception&) {
    // The queue is corrupt, as its other users will be told.
  }
}

WorkQueue::Delivery::~Delivery() {
  try {
    if (consumer_ != nullptr) consumer_->settle(*this, QueueConsumer::Outcome::undone);
  } catch (const std::exception&) {
    // As above.
  }
}

void WorkQueue::Delivery::accept() { consumer_->settle(*this, QueueConsumer::Outcome::accepted); }
void WorkQueue::Delivery::refuse() { consumer_->settle(*this, QueueConsumer::Outcome::refused); }

}  // namespace ringfeed::detail

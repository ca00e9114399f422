#include <ringfeed/queue.hpp>

#include "work_queue.hpp"

namespace ringfeed {

Queue::Queue(std::string_view name, const QueueOptions& options)
    : Queue(std::make_unique<detail::WorkQueue>(name, options, false)) {}
Queue::Queue(std::unique_ptr<detail::WorkQueue> queue) : queue_(std::move(queue)) {}
Queue::Queue(Queue&& other) noexcept = default;
Queue& Queue::operator=(Queue&& other) noexcept = default;
Queue::~Queue() = default;

std::string Queue::handle() const { return queue_->handle(); }
std::size_t Queue::size() const { return queue_->size(); }

void Queue::put(const detail::ViewContents& item) { static_cast<void>(put(item, forever)); }

Status Queue::put(const detail::ViewContents& item, Timeout timeout) {
  return queue_->put(item, timeout);
}

Status Queue::get(Dataset& item, Timeout timeout) {
  detail::WorkQueue::Delivery delivery;
  const Status status = queue_->take(item, delivery, timeout);
  if (status == Status::ok) delivery.accept();
  return status;
}

JoinableQueue::JoinableQueue(std::string_view name, const QueueOptions& options)
    : Queue(std::make_unique<detail::WorkQueue>(name, options, true)) {}

void JoinableQueue::task_done() { queue_->task_done(); }
bool JoinableQueue::join(Timeout timeout) { return queue_->join(timeout); }

}  // namespace ringfeed

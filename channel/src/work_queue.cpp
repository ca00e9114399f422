#include "work_queue.hpp"

#include <fcntl.h>

#include "fail.hpp"
#include "memory_budget.hpp"
#include "queue_consumer.hpp"
#include "queue_producers.hpp"
#include "shared_file.hpp"
#include "text.hpp"

namespace ringfeed::detail {
namespace {

constexpr std::uint32_t most_redeliveries = 254;

std::size_t least_queue_capacity() { return 16 * page_size(); }

void check_queue_options(const QueueOptions& options, bool joinable) {
  if (options.redeliveries > (joinable ? most_redeliveries : 0)) {
    fail(Errc::invalid_argument, "redeliveries is {}; {}", options.redeliveries,
         joinable ? "make it 0 to 254" : "they need a JoinableQueue");
  }
  if (options.capacity &&
      (*options.capacity < least_queue_capacity() || *options.capacity > 512 * gib)) {
    fail(Errc::invalid_argument, "capacity is {}; make it {} to 512 GiB",
         format_size(*options.capacity), format_size(least_queue_capacity()));
  }
}

Settings queue_settings(const QueueOptions& options, const Address& address) {
  const std::size_t room = std::min(memory_limit(), address.free_space().value_or(memory_limit()));
  const std::size_t capacity =
      options.capacity.value_or(std::clamp(room / 4, least_queue_capacity(), 8 * gib));
  // One entry may have half of a lane's capacity.
  Settings settings{.options = {.capacity = 2 * align_up(capacity, page_size())},
                    .pattern = Pattern::queue,
                    .ring_bytes = 1 * mib};
  // Under a limit the default stays, which lets the geometry have fewer.
  if (file_size_limit() >> 60U != 0) settings.options.max_senders = max_lanes;
  return settings;
}

void check_agreement(const QueueList& list, const QueueOptions& options, bool joinable) {
  const QueueRules& rules = list.rules();
  const auto require = [&](bool agrees, const std::string& found) {
    if (agrees) return;
    fail(Errc::invalid_argument, "{} was made {}; open it so, or choose another name",
         list.segment()->label(), found);
  };
  require((rules.joinable != 0) == joinable, joinable ? "as a Queue" : "as a JoinableQueue");
  require(options.maxsize == 0 || options.maxsize == rules.maxsize,
          format("with a maxsize of {}", rules.maxsize));
  require(options.redeliveries == 0 || options.redeliveries + 1 == rules.deliveries,
          format("with {} redeliveries", rules.deliveries - 1));
  require(!options.capacity || align_up(*options.capacity, page_size()) == list.capacity(),
          format("with a capacity of {}", format_size(list.capacity())));
}

// With no user left, whatever is still out has a dead consumer.
bool has_work_left(const std::shared_ptr<Segment>& segment) {
  QueueList list(segment);
  return list.size() != 0 || (list.rules().deliveries > 1 && !list.all_done());
}

}  // namespace

/// What belongs to one process.
struct WorkQueue::Local {
  explicit Local(std::shared_ptr<Segment> segment)
      : list(std::make_shared<QueueList>(std::move(segment))) {}

  Origin origin;
  std::shared_ptr<QueueList> list;
  QueueProducers producers{*list};
  std::shared_ptr<QueueConsumer> consumer = std::make_shared<QueueConsumer>(list);
  /// The parent's. Its threads may have been changing it at the fork, so it is never destroyed.
  Local* inherited = nullptr;
};

WorkQueue::WorkQueue(std::string_view name, const QueueOptions& options, bool joinable)
    : file_(std::make_unique<SharedFile>(name, Pattern::queue, true, has_work_left)) {
  check_queue_options(options, joinable);
  bool is_new = false;
  segment_ =
      file_->find_or_create([&] { return queue_settings(options, file_->address()); },
                            [&](Segment& segment) {
                              segment.pattern_header<QueueHeader>().rules = {
                                  options.maxsize, joinable ? 1U : 0U, options.redeliveries + 1};
                            },
                            is_new);
  auto local = std::make_unique<Local>(segment_);
  if (!is_new) check_agreement(*local->list, options, joinable);
  local_.store(local.release(), std::memory_order_relaxed);
}

WorkQueue::~WorkQueue() {
  Local* const local = local_.load(std::memory_order_relaxed);
  if (!local->origin.inherited()) delete local;
}

WorkQueue::Local& WorkQueue::local() {
  // Pairs with the release below.
  Local* known = local_.load(std::memory_order_acquire);
  if (!known->origin.inherited()) [[likely]]
    return *known;
  Descriptor copy(fcntl(segment_->file().get(), F_DUPFD_CLOEXEC, 0));
  if (!copy) fail_system(errno, "open " + segment_->label());
  auto fresh = std::make_unique<Local>(file_->address().open(std::move(copy)));
  fresh->inherited = known;
  const bool is_first = local_.compare_exchange_strong(
      known, fresh.get(), std::memory_order_acq_rel, std::memory_order_acquire);
  return is_first ? *fresh.release() : *known;
}

// Made afresh, as a forked child's must not depend on its parent.
std::string WorkQueue::handle() const { return file_->address().handle(segment_->file()); }

int WorkQueue::descriptor() const noexcept {
  const bool holds_name = file_->address().is_name() && !has_left_.load(std::memory_order_relaxed);
  return holds_name ? file_->descriptor() : segment_->file().get();
}

std::size_t WorkQueue::maxsize() { return local().list->rules().maxsize; }
std::size_t WorkQueue::capacity() { return local().list->capacity(); }

Status WorkQueue::put(const ViewContents& item, Timeout timeout) {
  Deadline deadline(timeout);
  if (!deadline.may_wait() && is_full()) return Status::full;
  return local().producers.put(item, deadline);
}

Status WorkQueue::take(Dataset& item, Delivery& delivery, Timeout timeout) {
  item.clear();
  Local& here = local();
  Deadline deadline(timeout);
  const auto try_take = [&] { return here.consumer->take(item, delivery); };
  return try_take() || here.list->consumers().wait(try_take, deadline) ? Status::ok : Status::empty;
}

void WorkQueue::task_done() {
  Local& here = local();
  if (here.consumer->task_done()) return;
  if (here.list->rules().deliveries > 1) {
    fail(Errc::invalid_argument,
         "task_done() called too many times; with redelivery, call it once for each item, on the "
         "thread that got it");
  }
  // It may be for an item whose consumer has since ended, which is then not lost after all.
  if (here.list->finish_any() || here.list->excuse_loss()) return;
  fail(Errc::invalid_argument, "task_done() called too many times");
}

bool WorkQueue::join(Timeout timeout) {
  Local& here = local();
  QueueList& list = *here.list;
  QueueHeader& header = list.header();
  std::uint64_t reported = header.reported.load(std::memory_order_relaxed);
  std::uint64_t lost = 0;
  const auto is_over = [&] {
    here.origin.require("call");
    list.probe();
    // A loss is counted before its item is done. Pairs with the release in QueueList::abandon().
    const bool all_done = list.all_done();
    lost = header.lost.load(std::memory_order_acquire);
    return all_done || lost > reported;
  };
  Deadline deadline(timeout);
  if (!is_over() && !list.joiners().wait(is_over, deadline)) return false;
  if (lost <= reported) return true;

  const std::uint64_t count = lost - reported;
  while (reported < lost &&
         !header.reported.compare_exchange_strong(reported, lost, std::memory_order_relaxed)) {
  }
  const ItemRef last{header.last_lost.load(std::memory_order_relaxed)};
  const std::uint32_t deliveries = list.rules().deliveries;
  throw DatasetLost(
      format("{} of {} will never be done, the last being number {}: {}. Call join again to wait "
             "for the rest",
             count == 1 ? "1 item" : format("{} items", count), segment_->label(),
             last.position() - 1,
             deliveries > 1
                 ? format("{} consumers in turn ended before task_done, or could not open it",
                          deliveries)
                 : "its consumer ended before task_done, or could not open it; redelivery would "
                   "give it to another"),
      last.lane(), last.position() - 1);
}

std::size_t WorkQueue::size() {
  QueueList& list = *local().list;
  list.probe();
  return list.size();
}

bool WorkQueue::is_full() {
  QueueList& list = *local().list;
  return list.rules().maxsize != 0 && list.linked() >= list.rules().maxsize;
}

void WorkQueue::leave() noexcept {
  if (has_left_.exchange(true, std::memory_order_relaxed)) return;
  Local* const local = local_.load(std::memory_order_acquire);
  if (!local->origin.inherited()) local->producers.leave_lanes();
  file_->leave();
}

}  // namespace ringfeed::detail

#include "host_receiver.hpp"

#include "poll_thread.hpp"
#include "refiller.hpp"
#include "trace.hpp"

namespace ringfeed::detail {

using Taken = DatasetReader::Taken;

HostReceiver::HostReceiver(std::string_view name, const ReceiverOptions& options)
    : reader_(name, options, DatasetReader::Pace::on_demand),
      destination_(reader_.copied_bytes()),
      refiller_(std::make_unique<Refiller>(reader_)) {
  // Datasets that it will never be given must not count as waiting until its first receive().
  if (reader_.is_late()) look(no_wait);
}

HostReceiver::~HostReceiver() {
  if (origin_.inherited()) {
    static_cast<void>(poll_thread_.release());  // A forked child has no such thread to join.
    return;
  }
  poll_thread_.reset();
  refiller_->end_loan();
  shown_.clear();
  if (!undelivered_.empty()) reader_.note_undelivered();
  undelivered_.clear();
  if (has_failed_ || std::uncaught_exceptions() > exceptions_at_start_)
    reader_.leave_to_successor();
}

// Runs `use` with the reader taken back from the poll thread, if there is one.
template <class Use>
auto HostReceiver::with_reader(Use use) {
  origin_.require("receiver");
  refiller_->end_loan();
  if (poll_thread_) poll_thread_->recall();
  bool failed = true;
  const ScopeExit resume([&] {
    if (poll_thread_) poll_thread_->resume(failed);
  });
  const auto result = use();
  failed = false;
  return result;
}

// Whether receive() has something to give. A record stays in the reader until it is taken, but an
// ending shows only once.
bool HostReceiver::look(Timeout timeout) noexcept {
  if (has_ending() || !undelivered_.empty()) return true;
  try {
    Deadline deadline(timeout);
    const Status status = reader_.await(deadline);
    ended_ = status == Status::end;
    return status != Status::empty;
  } catch (...) {
    error_ = std::current_exception();
    return true;
  }
}

Status HostReceiver::receive(Dataset& dataset, Timeout timeout) {
  if (!poll_thread_ && !trace::enabled && refiller_->receive_in_flood(dataset, timeout))
    return Status::ok;
  return receive(std::nullopt, dataset, timeout);
}

Status HostReceiver::receive(BorrowedDataset& dataset, Timeout timeout) {
  if (!poll_thread_ && !trace::enabled && refiller_->lend_in_flood(dataset, timeout))
    return Status::ok;
  return receive_and_show(dataset, timeout);
}

Status HostReceiver::receive_and_show(BorrowedDataset& dataset, Timeout timeout) {
  dataset.clear();
  const Status status = receive(std::nullopt, shown_, timeout);
  Refiller::show(shown_, dataset);
  return status;
}

[[gnu::flatten]] Status HostReceiver::receive(LaneChoice lane, Dataset& dataset, Timeout timeout) {
  if (lane) reader_.check_lane(*lane);
  // One that can be refilled holds no block, so it is no burden to a sender while this waits.
  if (!refiller_->can_refill(dataset)) dataset.clear();
  More result = More::none_yet;
  const ScopeExit unless_received([&] {
    if (result != More::taken) dataset.clear();
  });
  return with_reader([&] {
    if (undelivered_.empty() && !has_ending()) reader_.settle();
    result = take(lane, dataset, timeout, nullptr);
    if (result != More::left) return result == More::taken ? Status::ok : Status::empty;
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
    ended_ = false;
    return Status::end;
  });
}

HostReceiver::More HostReceiver::receive_more(Dataset& dataset, Timeout timeout,
                                              const Filter& wanted) {
  return with_reader([&] {
    try {
      return take(std::nullopt, dataset, timeout, &wanted);
    } catch (const Error&) {
      error_ = std::current_exception();
      return More::left;
    }
  });
}

HostReceiver::More HostReceiver::take(LaneChoice lane, Dataset& dataset, Timeout timeout,
                                      const Filter* wanted) {
  for (auto each = undelivered_.begin(); each != undelivered_.end(); ++each) {
    if (lane && *lane != each->lane()) continue;
    if (wanted != nullptr && !(*wanted)(*each)) return More::left;
    dataset = std::move(*each);
    undelivered_.erase(each);
    return More::taken;
  }

  Deadline deadline(timeout);
  std::optional<std::size_t> slices_in_overtime;
  while (!has_ending()) {
    const Status status = reader_.await(deadline, lane);
    if (status == Status::empty) return More::none_yet;
    ended_ = status == Status::end;
    if (ended_) break;
    const Taken taken = take_record(dataset, wanted);
    if (taken != Taken::slice) return taken == Taken::dataset ? More::taken : More::left;
    // Slices may keep coming for longer than the caller can wait. Once the time is up, only as
    // many are taken as were there already, and they are kept for the next call.
    if (deadline.remaining(now()) > Nanoseconds::zero()) continue;
    if (!slices_in_overtime) slices_in_overtime = reader_.backlog().entries;
    if ((*slices_in_overtime)-- == 0) return More::none_yet;
  }
  return More::left;
}

// `dataset` is empty, or can be refilled.
Taken HostReceiver::take_record(Dataset& dataset, const Filter* wanted) {
  const std::size_t small_bytes = refiller_->small_record_bytes();
  if (small_bytes != 0 && !dataset.empty() && !trace::enabled && refiller_->take(dataset))
    return Taken::dataset;
  if (!dataset.empty()) dataset.clear();
  std::function<bool()> accepts;
  if (wanted != nullptr) accepts = [&] { return (*wanted)(dataset); };
  const Taken taken = reader_.take(destination_.into(dataset), accepts);
  if (small_bytes != 0 && taken == Taken::dataset) refiller_->learn(dataset, small_bytes);
  return taken;
}

void HostReceiver::put_back(Dataset&& dataset) {
  with_reader([&] {
    undelivered_.push_front(std::move(dataset));
    return true;
  });
}

int HostReceiver::fileno() {
  origin_.require("receiver");
  refiller_->end_loan();
  if (!poll_thread_) {
    poll_thread_ =
        std::make_unique<PollThread>([this](bool is_on) { reader_.set_interrupted(is_on); },
                                     [this](Timeout timeout) { return look(timeout); });
  }
  return poll_thread_->fileno();
}

std::size_t HostReceiver::size() {
  return with_reader([&] { return undelivered_.size() + reader_.backlog().datasets; });
}

std::size_t HostReceiver::clear() {
  return with_reader([&] {
    return std::exchange(undelivered_, {}).size() + (has_ending() ? 0 : reader_.clear());
  });
}

}  // namespace ringfeed::detail

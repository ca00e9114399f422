#include "host_receiver.hpp"

namespace ringfeed::detail {

HostReceiver::HostReceiver(std::string_view name, const ReceiverOptions& options)
    : inbox_(name, options, Inbox::Pace::on_demand),
      destination_(inbox_.reader().seat()),
      unpacker_(inbox_, destination_),
      refiller_(inbox_.reader().seat()) {}

HostReceiver::~HostReceiver() {
  if (origin_.inherited()) {
    static_cast<void>(lookout_.release());  // A forked child has no such thread to join.
    return;
  }
  lookout_.reset();
  if (!undelivered_.empty()) inbox_.reader().seat().abandoned.store(1, std::memory_order_relaxed);
  undelivered_.clear();
  if (has_failed_ || std::uncaught_exceptions() > exceptions_at_start_) inbox_.leave_to_successor();
}

// Runs `use` with the inbox taken back from the lookout, if there is one.
template <class Use>
auto HostReceiver::with_inbox(Use use) {
  origin_.require("receiver");
  if (!lookout_) [[likely]] {
    return use();
  }
  lookout_->recall();
  bool failed = true;
  const ScopeExit resume([&] { lookout_->resume(failed); });
  const auto result = use();
  failed = false;
  return result;
}

// Whether receive() has something to give. A record stays in the inbox until it is taken, but an
// ending shows only once.
bool HostReceiver::look(Timeout timeout) noexcept {
  if (has_ending() || !undelivered_.empty()) return true;
  try {
    Deadline deadline(timeout);
    const FullEntry* record = nullptr;
    const Status status = inbox_.next(deadline, any_lane, record);
    ended_ = status == Status::end;
    return status != Status::empty;
  } catch (...) {
    error_ = std::current_exception();
    return true;
  }
}

Status HostReceiver::receive(std::uint32_t lane, Dataset& dataset, Timeout timeout) {
  // One that can be refilled holds no block, so it is no burden to a sender while this waits.
  if (!refiller_.can_refill(dataset)) dataset.clear();
  More result = More::none_yet;
  const ScopeExit unless_received([&] {
    if (result != More::taken) dataset.clear();
  });
  return with_inbox([&] {
    if (undelivered_.empty() && !has_ending()) inbox_.settle();
    result = take(lane, dataset, timeout, nullptr);
    if (result != More::left) return result == More::taken ? Status::ok : Status::empty;
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
    ended_ = false;
    return Status::end;
  });
}

HostReceiver::More HostReceiver::receive_more(Dataset& dataset, Timeout timeout,
                                              const Filter& wanted) {
  return with_inbox([&] {
    try {
      return take(any_lane, dataset, timeout, &wanted);
    } catch (const Error&) {
      error_ = std::current_exception();
      return More::left;
    }
  });
}

HostReceiver::More HostReceiver::take(std::uint32_t lane, Dataset& dataset, Timeout timeout,
                                      const Filter* wanted) {
  for (auto each = undelivered_.begin(); each != undelivered_.end(); ++each) {
    if (lane != any_lane && lane != each->lane()) continue;
    if (wanted != nullptr && !(*wanted)(*each)) return More::left;
    dataset = std::move(*each);
    undelivered_.erase(each);
    return More::taken;
  }

  Deadline deadline(timeout);
  std::optional<std::size_t> slices_in_overtime;
  while (!has_ending()) {
    const FullEntry* record = nullptr;
    const Status status = inbox_.next(deadline, lane, record);
    if (status == Status::empty) return More::none_yet;
    ended_ = status == Status::end;
    if (ended_) break;
    const Nanoseconds start = trace::begin();
    const Taken taken = unpack(*record, dataset, wanted);
    trace::end("unpack", start);
    if (taken != Taken::slice) return taken == Taken::dataset ? More::taken : More::left;
    // Slices may keep coming for longer than the caller can wait. Once the time is up, only as
    // many are taken as were there already, and they are kept for the next call.
    if (deadline.remaining(now()) > Nanoseconds::zero()) continue;
    if (!slices_in_overtime) slices_in_overtime = inbox_.waiting_entries();
    if ((*slices_in_overtime)-- == 0) return More::none_yet;
  }
  return More::left;
}

// `dataset` is empty, or can be refilled.
Taken HostReceiver::unpack(const FullEntry& record, Dataset& dataset, const Filter* wanted) {
  const bool is_small = record.part == only_part && record.blocks.empty();
  if (is_small && !dataset.empty() && refiller_.refill(dataset, record)) {
    inbox_.pop(record);
    return Taken::dataset;
  }
  dataset.clear();
  const std::size_t record_bytes = record.bytes.size();
  const Taken taken = unpacker_.take(record, dataset, wanted);
  if (is_small && taken == Taken::dataset) refiller_.note(dataset, record_bytes);
  return taken;
}

void HostReceiver::put_back(Dataset&& dataset) {
  with_inbox([&] {
    undelivered_.push_front(std::move(dataset));
    return true;
  });
}

int HostReceiver::fileno() {
  origin_.require("receiver");
  if (!lookout_) {
    lookout_ = std::make_unique<Lookout>(inbox_.reader(),
                                         [this](Timeout timeout) { return look(timeout); });
  }
  return lookout_->fileno();
}

std::size_t HostReceiver::size() {
  return with_inbox([&] { return undelivered_.size() + inbox_.size(); });
}

std::size_t HostReceiver::clear() {
  return with_inbox(
      [&] { return std::exchange(undelivered_, {}).size() + (has_ending() ? 0 : inbox_.clear()); });
}

}  // namespace ringfeed::detail

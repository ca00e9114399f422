#include <ringfeed/receiver.hpp>

#include "host_destination.hpp"
#include "lookout.hpp"
#include "refiller.hpp"
#include "trace.hpp"

namespace ringfeed {

struct Receiver::State {
  State(std::string_view name, const ReceiverOptions& options)
      : inbox(name, options, detail::Inbox::Pace::on_demand),
        destination(inbox.reader().seat()),
        unpacker(inbox, destination),
        refiller(inbox.reader().seat()) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    // A forked child has no such thread to join.
    if (origin.inherited()) static_cast<void>(lookout.release());
  }

  /// Runs `use` with the inbox taken back from the lookout, if there is one.
  template <class Use>
  auto with_inbox(Use use) {
    if (!lookout) [[likely]] {
      return use();
    }
    origin.require("receiver");
    lookout->recall();
    bool failed = true;
    const detail::ScopeExit resume([&] { lookout->resume(failed); });
    const auto result = use();
    failed = false;
    return result;
  }

  /// In a flood of datasets like the one that `dataset` holds, takes the next. Otherwise it takes
  /// nothing, but may spoil `dataset`.
  [[gnu::always_inline]] bool receive_quickly(Dataset& dataset, Timeout timeout) noexcept {
    if (lookout || detail::trace::enabled || !refiller.can_refill(dataset)) return false;
    const detail::FullEntry* const record = inbox.next_quickly(timeout);
    if (record == nullptr || !refiller.refill(dataset, *record)) return false;
    inbox.pop_quickly(*record);
    return true;
  }

  [[gnu::noinline]] Status receive(std::uint32_t lane, Dataset& dataset, Timeout timeout) {
    // One that can be refilled holds no block, so it is no burden to a sender while this waits.
    if (!refiller.can_refill(dataset)) dataset.clear();
    Status status = Status::empty;
    const detail::ScopeExit unless_received([&] {
      if (status != Status::ok) dataset.clear();
    });
    origin.require("receiver");
    status = with_inbox([&] {
      if (lookout && lookout->take_ending()) return Status::end;
      inbox.settle();
      return take(lane, dataset, timeout);
    });
    return status;
  }

  Status take(std::uint32_t lane, Dataset& dataset, Timeout timeout) {
    detail::Deadline deadline(timeout);
    std::optional<std::size_t> slices_in_overtime;
    while (true) {
      const detail::FullEntry* record = nullptr;
      const Status status = inbox.next(deadline, lane, record);
      if (status != Status::ok) return status;
      const detail::Nanoseconds start = detail::trace::begin();
      const bool complete = unpack(*record, dataset);
      detail::trace::end("unpack", start);
      if (complete) return status;
      // Slices may keep coming for longer than the caller can wait. Once the time is up, only as
      // many are taken as were there already, and they are kept for the next call.
      if (deadline.remaining(detail::now()) > detail::Nanoseconds::zero()) continue;
      if (!slices_in_overtime) slices_in_overtime = inbox.waiting_entries();
      if ((*slices_in_overtime)-- == 0) return Status::empty;
    }
  }

  /// `dataset` is empty, or can be refilled. Returns whether it is complete.
  bool unpack(const detail::FullEntry& record, Dataset& dataset) {
    const bool is_small = record.part == detail::only_part && record.blocks.empty();
    if (is_small && !dataset.empty() && refiller.refill(dataset, record)) {
      inbox.pop(record);
      return true;
    }
    dataset.clear();
    const std::size_t record_bytes = record.bytes.size();
    const bool complete = unpacker.take(record, dataset);
    if (is_small) refiller.note(dataset, record_bytes);
    return complete;
  }

  detail::Origin origin;
  detail::Inbox inbox;
  detail::HostDestination destination;
  detail::Unpacker<detail::HostDestination> unpacker;
  detail::Refiller refiller;
  std::unique_ptr<detail::Lookout> lookout;  // Made by the first fileno().
};

Receiver::Receiver(std::string_view name, const ReceiverOptions& options)
    : state_(std::make_unique<State>(name, options)) {}
Receiver::Receiver(Receiver&& other) noexcept = default;
Receiver& Receiver::operator=(Receiver&& other) noexcept = default;
Receiver::~Receiver() = default;

const std::string& Receiver::handle() const noexcept { return state_->inbox.reader().handle(); }

[[gnu::flatten]] Status Receiver::receive(Dataset& dataset, Timeout timeout) {
  if (state_->receive_quickly(dataset, timeout)) return Status::ok;

  return state_->receive(detail::any_lane, dataset, timeout);
}

Status Receiver::receive_from(std::uint32_t lane, Dataset& dataset, Timeout timeout) {
  state_->inbox.check_lane(lane);
  return state_->receive(lane, dataset, timeout);
}

int Receiver::fileno() {
  state_->origin.require("receiver");
  if (!state_->lookout) state_->lookout = std::make_unique<detail::Lookout>(state_->inbox);
  return state_->lookout->fileno();
}

std::size_t Receiver::size() {
  return state_->with_inbox([&] { return state_->inbox.size(); });
}

std::size_t Receiver::clear() {
  return state_->with_inbox([&]() -> std::size_t {
    return state_->lookout && state_->lookout->has_ending() ? 0 : state_->inbox.clear();
  });
}

void Receiver::stop() noexcept { state_->inbox.reader().stop(); }
ReceiverStats Receiver::stats() const noexcept { return state_->inbox.stats(); }

}  // namespace ringfeed

#include <ringfeed/receiver.hpp>

#include "host_destination.hpp"

namespace ringfeed {

struct Receiver::State {
  State(std::string_view name, const ReceiverOptions& options)
      : inbox(name, options), destination(inbox.reader().seat()), unpacker(inbox, destination) {}

  Status receive(std::uint32_t lane, Dataset& dataset, Timeout timeout) {
    dataset.clear();
    detail::Deadline deadline(timeout);
    std::optional<std::size_t> slices_in_overtime;
    while (true) {
      const detail::FullEntry* record = nullptr;
      const Status status = inbox.next(deadline, lane, record);
      if (status != Status::ok || unpacker.take(*record, dataset)) return status;
      // Slices may keep coming for longer than the caller can wait. Once the time is up, only as
      // many are taken as were there already, and they are kept for the next call.
      if (deadline.remaining(detail::now()) > detail::Nanoseconds::zero()) continue;
      if (!slices_in_overtime) slices_in_overtime = inbox.waiting_entries();
      if ((*slices_in_overtime)-- == 0) return Status::empty;
    }
  }

  detail::Inbox inbox;
  detail::HostDestination destination;
  detail::Unpacker<detail::HostDestination> unpacker;
};

Receiver::Receiver(std::string_view name, const ReceiverOptions& options)
    : state_(std::make_unique<State>(name, options)) {}
Receiver::Receiver(Receiver&& other) noexcept = default;
Receiver& Receiver::operator=(Receiver&& other) noexcept = default;
Receiver::~Receiver() = default;

const std::string& Receiver::handle() const noexcept { return state_->inbox.reader().handle(); }

Status Receiver::receive(Dataset& dataset, Timeout timeout) {
  return state_->receive(detail::any_lane, dataset, timeout);
}

Status Receiver::receive_from(std::uint32_t lane, Dataset& dataset, Timeout timeout) {
  state_->inbox.check_lane(lane);
  return state_->receive(lane, dataset, timeout);
}

std::size_t Receiver::size() { return state_->inbox.size(); }
std::size_t Receiver::clear() { return state_->inbox.clear(); }
void Receiver::stop() noexcept { state_->inbox.reader().stop(); }
ReceiverStats Receiver::stats() const noexcept { return state_->inbox.stats(); }

}  // namespace ringfeed

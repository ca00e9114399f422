#include <ringfeed/receiver.hpp>

#include "host_receiver.hpp"

namespace ringfeed {

Receiver::Receiver(std::string_view name, const ReceiverOptions& options)
    : state_(std::make_unique<detail::HostReceiver>(name, options)) {}
Receiver::Receiver(Receiver&& other) noexcept = default;
Receiver& Receiver::operator=(Receiver&& other) noexcept = default;
Receiver::~Receiver() = default;

const std::string& Receiver::handle() const noexcept { return state_->reader().handle(); }

[[gnu::flatten]] Status Receiver::receive(Dataset& dataset, Timeout timeout) {
  return state_->receive(dataset, timeout);
}

[[gnu::flatten]] Status Receiver::receive(BorrowedDataset& dataset, Timeout timeout) {
  return state_->receive(dataset, timeout);
}

Status Receiver::receive_from(std::uint32_t lane, Dataset& dataset, Timeout timeout) {
  return state_->receive(lane, dataset, timeout);
}

int Receiver::fileno() { return state_->fileno(); }
std::size_t Receiver::size() { return state_->size(); }
std::size_t Receiver::clear() { return state_->clear(); }
void Receiver::stop() noexcept { state_->reader().stop(); }
ReceiverStats Receiver::stats() const noexcept { return state_->reader().stats(); }

}  // namespace ringfeed

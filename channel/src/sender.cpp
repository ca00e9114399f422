#include <ringfeed/dataset.hpp>
#include <ringfeed/sender.hpp>

#include "fail.hpp"
#include "outbox.hpp"

namespace ringfeed {

using detail::Deadline;

Reservation& Reservation::operator=(Reservation&& other) noexcept {
  if (this != &other) {
    discard();
    outbox_ = std::move(other.outbox_);
  }
  return *this;
}

detail::Outbox& Reservation::open_outbox() const {
  if (!outbox_) {
    detail::fail(Errc::invalid_argument,
                 "the reservation was committed or discarded; reserve again");
  }
  return *outbox_;
}

std::size_t Reservation::size() const { return open_outbox().reserved_tensors().size(); }

const MutableTensorView& Reservation::operator[](std::size_t index) const {
  return open_outbox().reserved_tensors()[detail::checked_index(index, size())];
}

const MutableTensorView& Reservation::operator[](std::string_view key) const {
  return (*this)[detail::index_of_key(open_outbox().reserved_structure(), key)];
}

void Reservation::commit() { static_cast<void>(commit(forever)); }

Status Reservation::commit(Timeout timeout) {
  Deadline deadline(timeout);
  const Status status = open_outbox().commit(deadline);
  if (status == Status::ok) outbox_.reset();
  return status;
}

void Reservation::discard() noexcept {
  if (outbox_) std::exchange(outbox_, nullptr)->discard();
}

Sender::Sender(std::string_view channel, const SenderOptions& options)
    : outbox_(std::make_shared<detail::Outbox>(channel, options)) {}

void Sender::send(const detail::ViewContents& dataset) {
  static_cast<void>(send(dataset, forever));
}

[[gnu::flatten]] Status Sender::send(const detail::ViewContents& dataset, Timeout timeout) {
  if (outbox_->send_quickly(dataset)) return Status::ok;
  Deadline deadline(timeout);
  return outbox_->send(dataset, deadline);
}

Reservation Sender::reserve(const detail::SpecContents& dataset) {
  return *reserve(dataset, forever);
}

std::optional<Reservation> Sender::reserve(const detail::SpecContents& dataset, Timeout timeout) {
  Deadline deadline(timeout);
  if (outbox_->reserve(dataset, deadline) == Status::full) return std::nullopt;
  return Reservation(outbox_);
}

void Sender::finish() { static_cast<void>(finish(forever)); }

Status Sender::finish(Timeout timeout) {
  Deadline deadline(timeout);
  return outbox_->finish(deadline);
}

void Sender::abort(std::string_view reason) noexcept { outbox_->abort(reason); }
void Sender::stop() noexcept { outbox_->writer().stop(); }
std::uint32_t Sender::lane() const noexcept { return outbox_->writer().lane(); }
std::size_t Sender::size() const { return outbox_->writer().waiting_records(); }
std::vector<ReceiverStatus> Sender::receivers() const { return outbox_->receivers(); }

}  // namespace ringfeed

#include <ringfeed/dataset.hpp>
#include <ringfeed/sender.hpp>

#include "dataset_writer.hpp"
#include "fail.hpp"
#include "reserved_tensors.hpp"

namespace ringfeed {

using detail::Deadline;

Reservation& Reservation::operator=(Reservation&& other) noexcept {
  if (this != &other) {
    discard();
    writer_ = std::move(other.writer_);
  }
  return *this;
}

detail::DatasetWriter& Reservation::open_writer() const {
  if (!writer_) {
    detail::fail(Errc::invalid_argument,
                 "the reservation was committed or discarded; reserve again");
  }
  return *writer_;
}

std::size_t Reservation::size() const { return open_writer().reserved().tensors().size(); }

const MutableTensorView& Reservation::operator[](std::size_t index) const {
  return open_writer().reserved().tensors()[detail::checked_index(index, size())];
}

const MutableTensorView& Reservation::operator[](std::string_view key) const {
  return (*this)[detail::index_of_key(open_writer().reserved().structure(), key)];
}

void Reservation::commit() { static_cast<void>(commit(forever)); }

Status Reservation::commit(Timeout timeout) {
  Deadline deadline(timeout);
  const Status status = open_writer().commit(deadline);
  if (status == Status::ok) writer_.reset();
  return status;
}

void Reservation::discard() noexcept {
  if (writer_) std::exchange(writer_, nullptr)->discard();
}

Sender::Sender(std::string_view channel, const SenderOptions& options)
    : writer_(std::make_shared<detail::DatasetWriter>(channel, options)) {}

void Sender::send(const detail::ViewContents& dataset) {
  static_cast<void>(send(dataset, forever));
}

[[gnu::flatten]] Status Sender::send(const detail::ViewContents& dataset, Timeout timeout) {
  Deadline deadline(timeout);
  return writer_->send(dataset, deadline);
}

Reservation Sender::reserve(const detail::SpecContents& dataset) {
  return *reserve(dataset, forever);
}

std::optional<Reservation> Sender::reserve(const detail::SpecContents& dataset, Timeout timeout) {
  Deadline deadline(timeout);
  if (writer_->reserve(dataset, deadline) == Status::full) return std::nullopt;
  return Reservation(writer_);
}

void Sender::finish() { static_cast<void>(finish(forever)); }

Status Sender::finish(Timeout timeout) {
  Deadline deadline(timeout);
  return writer_->finish(deadline);
}

void Sender::abort(std::string_view reason) noexcept { writer_->abort(reason); }
void Sender::stop() noexcept { writer_->stop(); }
std::uint32_t Sender::lane() const noexcept { return writer_->lane(); }
std::size_t Sender::size() const { return writer_->size(); }
std::vector<ReceiverStatus> Sender::receivers() const { return writer_->receivers(); }

}  // namespace ringfeed

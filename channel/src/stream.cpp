#include <ringfeed/stream.hpp>

#include "dataset_writer.hpp"
#include "stream_lane.hpp"
#include "stream_reader.hpp"

namespace ringfeed {

Sender detail::DatasetWriter::for_stream(std::string_view name, const PublisherOptions& options) {
  return Sender(std::make_shared<DatasetWriter>(std::make_shared<StreamLane>(
      name, StreamRules{options.keep, options.borrow}, options.max_subscribers, options.mode)));
}

Publisher::Publisher(std::string_view name, const PublisherOptions& options)
    : sender_(detail::DatasetWriter::for_stream(name, options)) {}

void Publisher::send(const detail::ViewContents& frame) { sender_.send(frame); }
Reservation Publisher::reserve(const detail::SpecContents& frame) { return sender_.reserve(frame); }

void Publisher::close() {
  if (is_closed_) return;
  sender_.finish();
  sender_.abort({});  // For a stream, this only leaves.
  is_closed_ = true;
}

namespace detail {

SubscriberBase::SubscriberBase(std::string_view name, const SubscriberOptions& options)
    : reader_(std::make_unique<StreamReader>(name, options)) {}
SubscriberBase::SubscriberBase(SubscriberBase&& other) noexcept = default;
SubscriberBase& SubscriberBase::operator=(SubscriberBase&& other) noexcept = default;
SubscriberBase::~SubscriberBase() = default;

std::uint64_t SubscriberBase::skipped() const noexcept { return reader_->skipped(); }
bool SubscriberBase::has_frame() const noexcept { return reader_->has_frame(); }
int SubscriberBase::fileno() { return reader_->fileno(); }
void SubscriberBase::stop() noexcept { reader_->stop(); }

}  // namespace detail

Status Subscriber::latest(Dataset& frame, Timeout timeout) {
  return reader_->take(true, reader_->on_host().into(frame), timeout);
}

Status Subscriber::receive(Dataset& frame, Timeout timeout) {
  return reader_->take(false, reader_->on_host().into(frame), timeout);
}

}  // namespace ringfeed

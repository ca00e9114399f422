#include "receiving.hpp"

#include <sys/epoll.h>

namespace ringfeed::python {
namespace {

std::variant<Receiver, Drain> open_source(std::string_view name, const ReceiverOptions& options,
                                          std::optional<std::string_view> device,
                                          const DrainOptions& drain_options) {
  if (!device) return Receiver(name, options);
  return Drain(name, open_device(*device), options, drain_options);
}

}  // namespace

Receiving::Receiving(std::string_view name, const ReceiverOptions& options,
                     std::optional<std::string_view> device, const DrainOptions& drain_options)
    : source_(open_source(name, options, device, drain_options)) {}

Status Receiving::receive(std::optional<std::uint32_t> lane, Timeout timeout) {
  if (held_ != Status::empty && (held_ == Status::end || !lane || held_dataset_.lane() == *lane)) {
    const Status status = held_;
    const std::exception_ptr error = held_error_;
    std::swap(dataset, held_dataset_);
    forget_held();
    if (error) std::rethrow_exception(error);
    return status;
  }
  if (lane) return on_host("receiving from one lane").receive_from(*lane, dataset, timeout);
  if (auto* const drain = std::get_if<Drain>(&source_))
    return drain->receive(device_dataset, timeout);
  return std::get<Receiver>(source_).receive(dataset, timeout);
}

void Receiving::put_back(Status status, std::exception_ptr error) {
  held_ = status;
  held_error_ = std::move(error);
  std::swap(dataset, held_dataset_);
  if (holding_) holding_->raise();
}

void Receiving::forget_held() {
  held_ = Status::empty;
  held_error_ = nullptr;
  held_dataset_.clear();
  if (holding_) holding_->lower();
}

std::size_t Receiving::clear() {
  Receiver& receiver = on_host("clear");
  if (held_ == Status::end) return 0;
  const std::size_t held = held_ == Status::ok ? 1 : 0;
  forget_held();
  return held + receiver.clear();
}

int Receiving::fileno() {
  if (either_) return either_.get();
  detail::Descriptor either(epoll_create1(EPOLL_CLOEXEC));
  if (!either) detail::fail_system(errno, "make a descriptor to poll");
  holding_.emplace();
  if (held_ != Status::empty) holding_->raise();
  for (const int fd : {holding_->fileno(), visit([](auto& source) { return source.fileno(); })}) {
    epoll_event event{.events = EPOLLIN, .data = {}};
    if (epoll_ctl(either.get(), EPOLL_CTL_ADD, fd, &event) != 0) {
      detail::fail_system(errno, "make a descriptor to poll");
    }
  }
  either_ = std::move(either);
  return either_.get();
}

Receiver& Receiving::on_host(const char* call) {
  if (drain() != nullptr) {
    detail::fail(Errc::invalid_argument,
                 "{} does not work through a drain; make the Receiver with device=None", call);
  }
  return std::get<Receiver>(source_);
}

}  // namespace ringfeed::python

#pragma once

#include <exception>
#include <variant>

#include <ringfeed/drain.hpp>

#include "ready_flag.hpp"

namespace ringfeed::python {

/// A Receiver or a Drain, and what receive_many() has taken from it too soon.
class Receiving {
 public:
  static constexpr const char* noun = "receiver";

  /// With no `device`, there is no drain.
  Receiving(std::string_view name, const ReceiverOptions& options,
            std::optional<std::string_view> device, const DrainOptions& drain_options);

  /// Fills `dataset` or `device_dataset`. It may be called without the GIL.
  Status receive(std::optional<std::uint32_t> lane, Timeout timeout);
  /// Makes the next receive() give `dataset` again, or `end`, or throw.
  void put_back(Status status, std::exception_ptr error = nullptr);

  int fileno();
  std::size_t size() { return on_host("size").size() + (held_ == Status::ok ? 1 : 0); }
  std::size_t clear();

  Receiver& on_host(const char* call);
  const Drain* drain() const { return std::get_if<Drain>(&source_); }

  template <class Call>
  decltype(auto) visit(Call call) {
    return std::visit(call, source_);
  }

  Dataset dataset;
  DeviceDataset device_dataset;

 private:
  void forget_held();

  std::variant<Receiver, Drain> source_;
  Status held_ = Status::empty;
  Dataset held_dataset_;
  std::exception_ptr held_error_;
  // Readable while either the source's descriptor or the flag is.
  detail::Descriptor either_;
  std::optional<detail::ReadyFlag> holding_;
};

}  // namespace ringfeed::python

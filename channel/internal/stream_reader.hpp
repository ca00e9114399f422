#pragma once

#include <memory>

#include <ringfeed/stream.hpp>

#include "destination.hpp"

namespace ringfeed::detail {

class PollThread;
class StreamSeat;
struct FullEntry;

/// What a subscriber is, on the host or with a device. stream.hpp describes the calls.
class StreamReader : boost::noncopyable {
 public:
  StreamReader(std::string_view name, const SubscriberOptions& options);
  ~StreamReader();

  /// Clears the destination, and gives it the newest frame or the next. A bad frame is dropped,
  /// with an error. After any other error, it is still there.
  Status take(bool newest, Destination& destination, Timeout timeout);

  HostDestination& on_host() { return host_; }
  Atomic64& copied_bytes() noexcept;
  std::uint64_t skipped() const noexcept { return skipped_; }
  bool has_frame() const noexcept;
  int fileno();
  void stop() noexcept;

 private:
  Status await_and_take(bool newest, Destination& destination, Deadline& deadline);
  bool unpack(Destination& destination);

  Origin origin_;
  std::unique_ptr<StreamSeat> seat_;
  std::unique_ptr<Unpacker> unpacker_;
  std::unique_ptr<FullEntry> entry_;
  HostDestination host_;
  std::uint64_t expected_;  // The frame after the last one that was given.
  std::uint64_t skipped_ = 0;
  std::unique_ptr<PollThread> poll_thread_;  // Made by the first fileno().
};

}  // namespace ringfeed::detail

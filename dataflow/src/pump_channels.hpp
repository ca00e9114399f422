#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include <ringfeed/sender.hpp>

#include "fork.hpp"

namespace ringfeed::detail {

/// The senders of one name, one for each device. One run uses them at a time, and any thread may
/// close them.
class PumpChannels : boost::noncopyable {
 public:
  /// Called before each step, and ten times a second while one waits. It throws to give up.
  using Check = std::function<void()>;

  PumpChannels(std::string_view name, std::vector<std::uint32_t> devices,
               const SenderOptions& options);
  ~PumpChannels() { close("the pump was destroyed before its source ended"); }

  const std::vector<std::uint32_t>& devices() const { return devices_; }
  bool inherited() const { return origin_.inherited(); }

  /// Throws if another run has them.
  void begin_run();
  void end_run() noexcept;

  /// Opens those that are not open, as at first and after abort().
  void open(const Check& check);
  void send(const ViewContents& dataset, const Check& check);
  void finish(const Check& check);
  /// Tells every device that can be reached, and leaves the lanes.
  void abort(std::string_view reason) noexcept;

  /// For good. An epoch that is under way is aborted with `reason`, which is a literal.
  void close(const char* reason) noexcept;
  /// Throws Stopped after close().
  void require_open() const;

 private:
  template <class Step>
  void use(const Check& check, Step step);
  void leave(std::string_view reason) noexcept;
  void leave_if_closed() noexcept;

  Origin origin_;
  std::string name_;
  std::vector<std::uint32_t> devices_;
  std::vector<std::string> channels_;
  SenderOptions options_;
  std::atomic<bool> running_{false};
  std::atomic<const char*> closed_because_{nullptr};

  // Held only to change `busy_`, and to leave. While it is set, the rest belongs to the run.
  std::mutex mutex_;
  bool busy_ = false;
  std::vector<std::optional<Sender>> senders_;
  bool between_epochs_ = false;
};

/// What is registered under `name`, if anything.
std::shared_ptr<PumpChannels> find_registered(std::string_view name);

}  // namespace ringfeed::detail

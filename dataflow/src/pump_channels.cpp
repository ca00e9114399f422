#include "pump_channels.hpp"

#include <algorithm>
#include <utility>

#include <ringfeed/pump.hpp>

#include "dataset_writer.hpp"
#include "deadline.hpp"
#include "fail.hpp"
#include "scope_exit.hpp"
#include "text.hpp"

namespace ringfeed::detail {
namespace {

// Adds a check to this thread's waits, and keeps the hook that was there, as Python's for Ctrl-C.
// Sender::stop() would be quicker, but cannot be undone, and the senders may be borrowed.
class WhileWaiting : boost::noncopyable {
 public:
  explicit WhileWaiting(const PumpChannels::Check& check) noexcept : check_(check) { install(); }
  ~WhileWaiting() { remove(); }

 private:
  void install() noexcept {
    outer_ = std::exchange(innermost, this);
    hook_.emplace(&on_wake);
  }
  void remove() noexcept {
    hook_.reset();
    innermost = outer_;
  }

  static void on_wake() {
    WhileWaiting& self = *innermost;
    self.remove();
    const ScopeExit again([&] { self.install(); });
    WaitHook::call();
    self.check_();
  }

  static inline thread_local WhileWaiting* innermost = nullptr;
  const PumpChannels::Check& check_;
  WhileWaiting* outer_ = nullptr;
  std::optional<WaitHook> hook_;
};

}  // namespace

PumpChannels::PumpChannels(std::string_view name, std::vector<std::uint32_t> devices,
                           const SenderOptions& options)
    : name_(name), devices_(std::move(devices)), options_(options) {
  if (!is_channel_name(name) && (name.empty() || !devices_.empty())) {
    fail(Errc::bad_name, "a pump needs a channel's name; a handle will do only with no devices");
  }
  for (const std::uint32_t device : devices_) {
    if (std::count(devices_.begin(), devices_.end(), device) > 1) {
      fail(Errc::invalid_argument, "device {} is listed twice; name each once", device);
    }
    channels_.push_back(device_channel(name, device));
  }
  if (devices_.empty()) channels_.push_back(name_);
  senders_.resize(channels_.size());
}

void PumpChannels::begin_run() {
  origin_.require("pump");
  // Pairs with the release in end_run().
  if (running_.exchange(true, std::memory_order_acquire)) {
    fail(Errc::invalid_argument, "another run is feeding {}; wait for it to return", quote(name_));
  }
}

// Pairs with the acquire in begin_run().
void PumpChannels::end_run() noexcept { running_.store(false, std::memory_order_release); }

void PumpChannels::require_open() const {
  if (const char* const reason = closed_because_.load(std::memory_order_relaxed)) {
    fail(Errc::stopped, "{} is closed: {}", quote(name_), reason);
  }
}

template <class Step>
void PumpChannels::use(const Check& check, Step step) {
  {
    const std::lock_guard lock(mutex_);
    check();
    require_open();
    busy_ = true;
  }
  const ScopeExit done([&] {
    const std::lock_guard lock(mutex_);
    busy_ = false;
    leave_if_closed();
  });
  const Check check_both = [&] {
    check();
    require_open();
  };
  const WhileWaiting checking(check_both);
  step();
}

void PumpChannels::open(const Check& check) {
  use(check, [&] {
    Deadline deadline(options_.timeout);  // For them all.
    SenderOptions options = options_;
    for (std::size_t index = 0; index < senders_.size(); ++index) {
      options.timeout = deadline.remaining(now());
      if (!senders_[index]) senders_[index].emplace(channels_[index], options);
    }
  });
}

void PumpChannels::send(const ViewContents& dataset, const Check& check) {
  use(check, [&] {
    between_epochs_ = false;
    for (std::optional<Sender>& sender : senders_) sender->send(dataset);
  });
}

void PumpChannels::finish(const Check& check) {
  use(check, [&] {
    between_epochs_ = false;
    for (std::optional<Sender>& sender : senders_) sender->finish();
    between_epochs_ = true;
  });
}

void PumpChannels::abort(std::string_view reason) noexcept {
  const std::lock_guard lock(mutex_);
  if (closed_because_.load(std::memory_order_relaxed) != nullptr) return;
  for (std::size_t index = 0; index < senders_.size(); ++index) {
    try {
      // The failure may have come before this device was opened, and it waits all the same.
      if (!senders_[index]) {
        senders_[index].emplace(channels_[index], SenderOptions{options_.lane, no_wait});
      }
    } catch (const std::exception&) {
      // It cannot be reached.
    }
  }
  between_epochs_ = false;
  leave(reason);
}

void PumpChannels::close(const char* reason) noexcept {
  if (origin_.inherited()) return;
  const std::lock_guard lock(mutex_);
  if (closed_because_.load(std::memory_order_relaxed) == nullptr) {
    closed_because_.store(reason, std::memory_order_relaxed);
  }
  if (!busy_) leave_if_closed();
}

void PumpChannels::leave_if_closed() noexcept {
  if (const char* const reason = closed_because_.load(std::memory_order_relaxed)) leave(reason);
}

void PumpChannels::leave(std::string_view reason) noexcept {
  for (std::optional<Sender>& sender : senders_) {
    if (sender && !between_epochs_) sender->abort(reason);
    sender.reset();
  }
}

}  // namespace ringfeed::detail

#pragma once

#include <atomic>
#include <csignal>

#include "words.hpp"

namespace ringfeed::tools {

/// A Sender, Receiver or Drain that Ctrl-C stops, so that the other side is told and nothing is
/// left behind. A second Ctrl-C kills the process.
template <class End>
class Interruptible : boost::noncopyable {
 public:
  template <class... Arguments>
  explicit Interruptible(const Arguments&... arguments)
      : end_((catch_signals(), End(arguments...))) {
    current = &end_;
    if (interrupted) end_.stop();
  }
  ~Interruptible() { current = nullptr; }

  End* operator->() { return &end_; }
  End& operator*() { return end_; }

  static void throw_if_interrupted() {
    if (interrupted) fail(Errc::stopped, "interrupted by a signal");
  }

 private:
  static void catch_signals() {
    struct sigaction action {};
    action.sa_flags = static_cast<int>(SA_RESETHAND);
    action.sa_handler = [](int /*signal*/) {
      interrupted = true;
      if (End* const end = current) end->stop();
    };
    for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
      // As under nohup.
      struct sigaction before {};
      if (sigaction(signal, nullptr, &before) == 0 && before.sa_handler != SIG_IGN) {
        sigaction(signal, &action, nullptr);
      }
    }
  }

  static inline std::atomic<End*> current{nullptr};
  static inline std::atomic<bool> interrupted{false};
  End end_;
};

}  // namespace ringfeed::tools

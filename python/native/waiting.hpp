#pragma once

#include <optional>

#include "deadline.hpp"
#include "python.hpp"

namespace ringfeed::python {

/// Python's way to give a timeout: seconds, or None for no limit.
using Seconds = std::optional<double>;

Timeout timeout_of(Seconds seconds);
/// What is left of a deadline that several calls share.
Timeout time_left(detail::Deadline& deadline);
/// Whether a signal's handler raised it, so that what was being opened is not at fault.
bool is_interruption(const nb::python_error& error);
[[noreturn]] void raise_timeout(const char* message);
[[noreturn]] inline void raise_full() { raise_timeout("the lane stayed full; nothing was sent"); }

/// Lets other Python threads run while it lasts. A wait within it answers Ctrl-C, and throws
/// Stopped once `closed` is true; that flag is only used under the GIL.
class WithoutGil : boost::noncopyable {
 public:
  explicit WithoutGil(const bool* closed = nullptr);
  ~WithoutGil();

  /// Takes the GIL back for a while, within the innermost of these.
  class Interlude : boost::noncopyable {
   public:
    Interlude() { innermost->take_gil(); }
    ~Interlude() { PyEval_SaveThread(); }

   private:
    detail::WaitHook no_hook_{nullptr};
  };

 private:
  static void look_up();
  void take_gil() const noexcept;

  static thread_local WithoutGil* innermost;
  WithoutGil* outer_;
  const bool* closed_;
  detail::WaitHook hook_;
  PyThreadState* thread_;
};

}  // namespace ringfeed::python

#include "waiting.hpp"

#include <unistd.h>

#include <cmath>

namespace ringfeed::python {

Timeout timeout_of(Seconds seconds) {
  if (!seconds) return forever;
  if (std::isnan(*seconds) || *seconds < 0) {
    fail(Errc::invalid_argument, "timeout is {}; give seconds, or None to wait for ever", *seconds);
  }
  return std::chrono::duration<double>(*seconds);
}

Timeout time_left(detail::Deadline& deadline) { return deadline.remaining(detail::now()); }

bool is_interruption(const nb::python_error& error) {
  try {
    return nb::module_::import_("ringfeed._errors")
        .attr("is_interruption")(error.value())
        .is(Py_True);
  } catch (const nb::python_error&) {
    // A second signal. Its exception gives way to the first.
    return true;
  }
}

void raise_timeout(const char* message) {
  PyErr_SetString(PyExc_TimeoutError, message);
  throw nb::python_error();
}

thread_local WithoutGil* WithoutGil::innermost = nullptr;

WithoutGil::WithoutGil(const bool* closed)
    : outer_(std::exchange(innermost, this)),
      closed_(closed),
      hook_(look_up),
      thread_(PyEval_SaveThread()) {}

WithoutGil::~WithoutGil() {
  take_gil();
  innermost = outer_;
}

void WithoutGil::take_gil() const noexcept {
  // Before 3.14, Python ends a daemon thread that asks for the GIL during shutdown by unwinding its
  // stack, which would abort the process. Such a thread stays here instead.
  try {
    PyEval_RestoreThread(thread_);
  } catch (...) {
    while (true) pause();
  }
}

void WithoutGil::look_up() {
  const WithoutGil& self = *innermost;
  const Interlude with_gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  if (self.closed_ != nullptr && *self.closed_)
    fail(Errc::stopped, "it was closed during the call");
}

}  // namespace ringfeed::python

#pragma once

#include <optional>
#include <string>

#include "endpoint.hpp"

namespace ringfeed::python {

/// How a Sender and an Outfeed leave their lanes: the native half of ringfeed._sender.Leaving.
/// `State` has abort(reason).
template <class State>
class SendingEnd {
  // An abort is put off until the calls that are under way have ended.
  struct Abortable : State {
    using State::State;
    Abortable(const Abortable&) = delete;
    Abortable& operator=(const Abortable&) = delete;
    ~Abortable() {
      if (reason) State::abort(*reason);
    }

    std::optional<std::string> reason;
  };

 public:
  template <class Class>
  static Class bind_leaving(Class type) {
    return type
        .def("close", &SendingEnd::close,
             "Leaves the lane. That is an abort unless it has finished.")
        .def_prop_ro("closed", &SendingEnd::closed)
        .def("_abort", &SendingEnd::abort, "reason"_a)
        .def_prop_ro("_finished", &SendingEnd::finished);
  }

 protected:
  using Turn = typename Endpoint<Abortable>::Turn;

  template <class... Arguments>
  explicit SendingEnd(std::string_view channel, const Arguments&... arguments)
      : endpoint_(channel, arguments...) {}

  Endpoint<Abortable> endpoint_;
  bool finished_ = false;

 private:
  void abort(const nb::bytes& reason) {
    if (Abortable* const state = endpoint_.peek())
      state->reason.emplace(reason.c_str(), reason.size());
    close();
  }

  void close() { endpoint_.close(); }
  bool closed() const { return endpoint_.peek() == nullptr; }
  bool finished() const { return finished_; }
};

}  // namespace ringfeed::python

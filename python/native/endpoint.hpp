#pragma once

#include <boost/smart_ptr/local_shared_ptr.hpp>

#include "fork.hpp"
#include "gil_lock.hpp"

namespace ringfeed::python {

/// One end of a channel as Python sees it: threads take turns at it, and any may close it at any
/// time. A call that is under way keeps it alive.
template <class State>
class Endpoint {
  struct Shared {
    template <class... Arguments>
    explicit Shared(Arguments&&... arguments) : state(std::forward<Arguments>(arguments)...) {}

    State state;
    detail::Origin origin;
    GilLock lock;
    bool closed = false;
  };
  // Counted under the GIL, with no atomic operation, for the reason that GilLock gives.
  using Pointer = boost::local_shared_ptr<Shared>;

 public:
  class Turn : boost::noncopyable {
   public:
    Turn(const Endpoint& endpoint, detail::Deadline& deadline) : shared_(endpoint.open()) {
      shared_->origin.require(State::noun);
      shared_->lock.take(deadline, &shared_->closed, State::noun);
    }
    ~Turn() { shared_->lock.give_up(); }

    State* operator->() const { return &shared_->state; }
    State& operator*() const { return shared_->state; }

    template <class Call>
    auto without_gil(Call call) const {
      const WithoutGil waiting(&shared_->closed);
      return call();
    }

   private:
    Pointer shared_;
  };

  template <class... Arguments>
  explicit Endpoint(Arguments&&... arguments) {
    const WithoutGil waiting;
    shared_ = Pointer(new Shared(std::forward<Arguments>(arguments)...));
  }

  /// For what is safe without a turn. Null once it is closed.
  State* peek() const { return shared_ ? &shared_->state : nullptr; }
  State& any_thread() const { return open()->state; }
  bool is_usable() const { return shared_ && !shared_->origin.inherited(); }
  bool is_free() const { return is_usable() && shared_.local_use_count() == 1; }

  void close() {
    if (shared_) std::exchange(shared_, nullptr)->closed = true;
  }

 private:
  const Pointer& open() const {
    if (!shared_) fail(Errc::invalid_argument, "the {} is closed; make a new one", State::noun);
    return shared_;
  }

  Pointer shared_;
};

}  // namespace ringfeed::python

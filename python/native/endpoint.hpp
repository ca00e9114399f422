#pragma once

#include <chrono>
#include <memory>
#include <mutex>

#include "origin.hpp"
#include "waiting.hpp"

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
    std::timed_mutex mutex;
    PyThreadState* user = nullptr;
    bool closed = false;
  };

 public:
  class Turn {
   public:
    Turn(const Endpoint& endpoint, detail::Deadline& deadline) : shared_(endpoint.open()) {
      shared_->origin.require(State::noun);
      if (!shared_->mutex.try_lock()) await(deadline);
      shared_->user = PyThreadState_Get();
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() {
      shared_->user = nullptr;
      shared_->mutex.unlock();
    }

    State* operator->() const { return &shared_->state; }
    State& operator*() const { return shared_->state; }

    template <class Call>
    auto without_gil(Call call) const {
      const WithoutGil waiting(&shared_->closed);
      return call();
    }

   private:
    void await(detail::Deadline& deadline) {
      if (shared_->user == PyThreadState_Get()) {
        fail(Errc::invalid_argument,
             "the {} is in the middle of a call on this thread; a signal handler may only stop or "
             "close it",
             State::noun);
      }
      if (!lock_within(deadline)) raise_timeout("another thread was using it until the timeout");
    }

    bool lock_within(detail::Deadline& deadline) {
      constexpr detail::Nanoseconds a_while = std::chrono::milliseconds(100);
      const WithoutGil waiting(&shared_->closed);
      while (!shared_->mutex.try_lock_for(std::min(time_left(deadline).duration(), a_while))) {
        if (time_left(deadline) == no_wait) return false;
        detail::WaitHook::call();
      }
      return true;
    }

    std::shared_ptr<Shared> shared_;
  };

  template <class... Arguments>
  explicit Endpoint(Arguments&&... arguments) {
    const WithoutGil waiting;
    shared_ = std::make_shared<Shared>(std::forward<Arguments>(arguments)...);
  }

  /// For what is safe without a turn. Null once it is closed.
  State* peek() const { return shared_ ? &shared_->state : nullptr; }
  State& any_thread() const { return open()->state; }
  bool is_free() const {
    return shared_ && shared_.use_count() == 1 && !shared_->origin.inherited();
  }

  void close() {
    if (shared_) std::exchange(shared_, nullptr)->closed = true;
  }

 private:
  const std::shared_ptr<Shared>& open() const {
    if (!shared_) fail(Errc::invalid_argument, "the {} is closed; make a new one", State::noun);
    return shared_;
  }

  std::shared_ptr<Shared> shared_;
};

}  // namespace ringfeed::python

#include "lookout.hpp"

#include "signals.hpp"

namespace ringfeed::detail {

Lookout::Lookout(Inbox& inbox) : inbox_(inbox), thread_([this] { run(); }) { resume(false); }

Lookout::~Lookout() {
  recall();
  {
    const std::lock_guard lock(mutex_);
    duty_ = Duty::quit;
  }
  changed_.notify_all();
  thread_.join();
}

void Lookout::recall() {
  std::unique_lock lock(mutex_);
  if (duty_ != Duty::watch) return;
  inbox_.reader().interrupt();
  changed_.wait(lock, [&] { return duty_ != Duty::watch; });
  inbox_.reader().clear_interrupt();
}

bool Lookout::take_ending() {
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  return std::exchange(ended_, false);
}

void Lookout::resume(bool after_error) noexcept {
  if (after_error || look(no_wait)) {
    if (!std::exchange(raised_, true)) flag_.raise();
    return;
  }
  if (std::exchange(raised_, false)) flag_.lower();
  {
    const std::lock_guard lock(mutex_);
    duty_ = Duty::watch;
  }
  changed_.notify_all();
}

// A record stays in the inbox until it is taken. An ending shows only once, so it is kept here.
bool Lookout::look(Timeout timeout) noexcept {
  if (has_ending()) return true;
  try {
    Deadline deadline(timeout);
    const FullEntry* record = nullptr;
    const Status status = inbox_.next(deadline, any_lane, record);
    ended_ = status == Status::end;
    return status != Status::empty;
  } catch (...) {
    error_ = std::current_exception();
    return true;
  }
}

void Lookout::run() noexcept {
  block_signals();
  pthread_setname_np(pthread_self(), "ringfeed-poll");
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return duty_ != Duty::idle; });
    if (duty_ == Duty::quit) return;
    lock.unlock();
    raised_ = look(forever);
    if (raised_) flag_.raise();
    lock.lock();
    duty_ = Duty::idle;
    changed_.notify_all();
  }
}

}  // namespace ringfeed::detail

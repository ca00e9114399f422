#include "lookout.hpp"

#include "signals.hpp"

namespace ringfeed::detail {

Lookout::Lookout(SeatReader& reader, std::function<bool(Timeout)> look)
    : reader_(reader), look_(std::move(look)), thread_([this] { run(); }) {
  resume(false);
}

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
  reader_.interrupt();
  changed_.wait(lock, [&] { return duty_ != Duty::watch; });
  reader_.clear_interrupt();
}

void Lookout::resume(bool after_error) noexcept {
  if (after_error || look_(no_wait)) {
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

void Lookout::run() noexcept {
  block_signals();
  pthread_setname_np(pthread_self(), "ringfeed-poll");
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return duty_ != Duty::idle; });
    if (duty_ == Duty::quit) return;
    lock.unlock();
    raised_ = look_(forever);
    if (raised_) flag_.raise();
    lock.lock();
    duty_ = Duty::idle;
    changed_.notify_all();
  }
}

}  // namespace ringfeed::detail

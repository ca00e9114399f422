#include "poll_thread.hpp"

#include "signals.hpp"

namespace ringfeed::detail {

PollThread::PollThread(DatasetReader& reader, std::function<bool(Timeout)> look)
    : reader_(reader), look_(std::move(look)), thread_([this] { run(); }) {
  resume(false);
}

PollThread::~PollThread() {
  recall();
  {
    const std::lock_guard lock(mutex_);
    duty_ = Duty::quit;
  }
  changed_.notify_all();
  thread_.join();
}

void PollThread::recall() {
  std::unique_lock lock(mutex_);
  if (duty_ != Duty::watch) return;
  reader_.set_interrupted(true);
  changed_.wait(lock, [&] { return duty_ != Duty::watch; });
  reader_.set_interrupted(false);
}

void PollThread::resume(bool after_error) noexcept {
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

void PollThread::run() noexcept {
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

#include "chore.hpp"

#include <thread>

#include "fork.hpp"
#include "system.hpp"

namespace ringfeed::detail {
namespace {

Chore* first_chore = nullptr;
bool has_chore_thread = false;

void forget_chores() {
  first_chore = nullptr;
  has_chore_thread = false;
}

}  // namespace

void Chore::schedule() noexcept {
  at_fork<nullptr, nullptr, forget_chores>();
  const auto lock = lock_process_tables();
  wanted_ = true;
  if (!std::exchange(listed_, true)) next_ = std::exchange(first_chore, this);
  if (has_chore_thread) return;
  try {
    std::thread(run_all).detach();
    has_chore_thread = true;
  } catch (const std::exception&) {
    // The memory stays a while longer.
  }
}

void Chore::cancel() noexcept {
  if (origin_.inherited()) return;
  auto lock = lock_process_tables();
  while (running_) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    lock.lock();
  }
  if (!std::exchange(listed_, false)) return;
  Chore** link = &first_chore;
  while (*link != this) link = &(*link)->next_;
  *link = next_;
}

void Chore::run_all() noexcept {
  enter_own_thread("ringfeed-tidy");
  for (bool again = true; again;) {
    std::this_thread::sleep_for(std::chrono::seconds(1));
    auto lock = lock_process_tables();
    for (Chore* each = first_chore; each != nullptr; each = each->next_) {
      if (!std::exchange(each->wanted_, false)) continue;
      each->running_ = true;
      lock.unlock();
      const bool unfinished = each->work_();
      lock.lock();
      each->running_ = false;
      each->wanted_ |= unfinished;
    }
    again = false;
    for (const Chore* each = first_chore; each != nullptr; each = each->next_)
      again |= each->wanted_;
    has_chore_thread = again;
  }
}

}  // namespace ringfeed::detail

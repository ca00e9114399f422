#pragma once

#include <pthread.h>

#include <csignal>
#include <initializer_list>

namespace ringfeed::detail {

/// For our own threads: signals are for the application's. Faults are raised whatever the mask.
inline void block_signals() noexcept {
  sigset_t signals;
  sigfillset(&signals);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGSYS}) sigdelset(&signals, fault);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

}  // namespace ringfeed::detail

#include "process_lock.hpp"

#include <pthread.h>

namespace ringfeed::detail {
namespace {

constinit std::mutex tables_mutex;

}  // namespace

std::unique_lock<std::mutex> lock_process_tables() {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] {
    constexpr auto unlock = [] { tables_mutex.unlock(); };
    pthread_atfork([] { tables_mutex.lock(); }, unlock, unlock);
  });
  return std::unique_lock(tables_mutex);
}

}  // namespace ringfeed::detail

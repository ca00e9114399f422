#include "origin.hpp"

#include <pthread.h>

#include "fail.hpp"

namespace ringfeed::detail {

Origin::Origin() : made_at_(forks.load(std::memory_order_relaxed)) {
  // Unlike a function's static, pthread_once survives a fork in the middle of its first call.
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] {
    pthread_atfork(nullptr, nullptr, [] { forks.fetch_add(1, std::memory_order_relaxed); });
  });
}

void Origin::refuse(const char* what) {
  fail(Errc::invalid_argument,
       "this {} was inherited through fork and belongs to the parent; make a new one in the child",
       what);
}

}  // namespace ringfeed::detail

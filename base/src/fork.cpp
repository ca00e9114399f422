#include "fork.hpp"

#include "fail.hpp"

namespace ringfeed::detail {
namespace {

constinit std::mutex tables_mutex;
void lock_tables() { tables_mutex.lock(); }
void unlock_tables() { tables_mutex.unlock(); }

}  // namespace

std::unique_lock<std::mutex> lock_process_tables() {
  at_fork<lock_tables, unlock_tables, unlock_tables>();
  return std::unique_lock(tables_mutex);
}

void Origin::refuse(const char* what) {
  fail(Errc::invalid_argument,
       "this {} was inherited through fork and belongs to the parent; make a new one in the child",
       what);
}

}  // namespace ringfeed::detail

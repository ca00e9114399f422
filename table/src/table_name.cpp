#include "table_name.hpp"

#include <sys/file.h>

#include <cerrno>
#include <thread>

#include "deadline.hpp"
#include "fail.hpp"
#include "text.hpp"

namespace ringfeed::detail {
namespace {

// Removing a name takes microseconds. One that takes this long has been stopped.
constexpr std::chrono::seconds longest_removal(1);

bool try_lock(const Descriptor& file, int how) {
  if (flock(file.get(), how | LOCK_NB) == 0) return true;
  if (errno != EWOULDBLOCK) fail_system(errno, "lock a table, as is needed to count its users");
  return false;
}

void remove_name(const Location& location, const Descriptor& file) {
  if (!has_table_magic(file)) {
    fail(Errc::not_a_segment, "{} is not a ringfeed table; remove it or choose another name",
         location.label());
  }
  if (location.leads_to(file) && unlink(location.path().c_str()) != 0 && errno != ENOENT) {
    fail_system(errno, "remove the stale " + location.label());
  }
}

bool remove_if_unused(const Location& location, const Descriptor& file) {
  if (!try_lock(file, LOCK_EX)) return false;
  remove_name(location, file);
  return true;
}

}  // namespace

bool become_user(const Descriptor& file) { return try_lock(file, LOCK_SH); }

Descriptor join_name(const Location& location) {
  Descriptor file = location.find();
  if (!file) return {};
  // Python's values may be pickles, and opening one runs its author's code.
  if (file.status().st_uid != geteuid()) {
    fail(Errc::bad_name, "{} is another user's; choose another name", location.label());
  }
  for (Deadline deadline(longest_removal); location.leads_to(file);) {
    if (remove_if_unused(location, file)) break;
    if (become_user(file)) return location.leads_to(file) ? std::move(file) : Descriptor();
    if (deadline.remaining(now()) <= Nanoseconds::zero()) remove_name(location, file);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return {};
}

void leave_name(const Location& location) noexcept {
  try {
    // Joining sees any other's removal through. But two that leave may each take the other for a
    // user, so the last try is made with no lock held.
    if (!join_name(location)) return;
    if (const Descriptor file = location.find()) remove_if_unused(location, file);
  } catch (const std::exception&) {
    // The next to open the name removes it.
  }
}

bool remove_unused_table(const std::string& name) {
  const Location location(name, table_naming);
  const Descriptor file = location.is_name() ? location.find() : Descriptor();
  if (!file) fail(Errc::no_channel, "there is no table named {} to remove", quote(name));
  return remove_if_unused(location, file);
}

}  // namespace ringfeed::detail

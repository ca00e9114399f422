#include "address.hpp"

#include <cerrno>

#include "fail.hpp"
#include "scope_exit.hpp"

namespace ringfeed::detail {

std::shared_ptr<Segment> Address::open(Descriptor file) const {
  auto segment = Segment::open(std::move(file), label(), directory());
  if (const Pattern found = segment->geometry().pattern; found != pattern_) {
    fail(Errc::not_a_segment, "{} is in fact a {}; open it as one", label(), naming_of(found).noun);
  }
  return segment;
}

std::shared_ptr<Segment> Address::create(const Settings& settings,
                                         const std::function<void(Segment&)>& prepare) const {
  const Geometry geometry = plan_geometry(settings, free_space());
  std::shared_ptr<Segment> segment;
  const bool is_ours = Location::create(settings.options.mode, [&](Descriptor file) {
    segment = Segment::create(std::move(file), geometry, label(), directory());
    prepare(*segment);
  });
  return is_ours ? segment : nullptr;
}

void Address::remove(const Descriptor& file, ByteLocks& locks) const {
  // Without the lock, the slower of two could remove the segment that the faster has put there.
  if (!locks.try_hold(name_byte)) return;
  const ScopeExit release([&] { locks.release(name_byte); });
  if (leads_to(file) && !locks.held_by_another(0, max_seats) && unlink(path().c_str()) != 0 &&
      errno != ENOENT) {
    fail_system(errno, "remove the stale " + label());
  }
}

void Address::leave(const Segment& segment, ByteLocks& locks) const noexcept {
  if (!is_name() || locks.held_by_another(0, party_bytes)) return;
  try {
    remove(segment.file(), locks);
  } catch (const std::exception&) {
    // Another user's name stays until its owner reopens it.
  }
}

}  // namespace ringfeed::detail

#include "seat_claim.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <thread>

#include "deadline.hpp"
#include "fail.hpp"
#include "scope_exit.hpp"
#include "seat_reuse.hpp"

namespace ringfeed::detail {
namespace {

bool try_take(Segment& segment, ByteLocks& locks, std::uint32_t seat) {
  const auto bit = static_cast<std::uint16_t>(1U << seat);
  const auto is_taken = [&] { return (segment.header().flags().taken & bit) != 0; };
  if (is_taken() || !locks.try_hold(held_seat_byte(seat))) return false;
  // Another receiver may have come and gone in between.
  if (is_taken() || !locks.try_hold(open_seat_byte(seat))) {
    locks.release(held_seat_byte(seat));
    return false;
  }
  segment.header().raise({.taken = bit, .closed = 0, .dead = 0, .stopped = 0});
  return true;
}

// Its owner decides who may send, and so who may run code in a receiver that unpickles.
void check_owner(const Address& address, const Descriptor& file, const Settings& settings) {
  const struct stat status = file.status();
  if (settings.must_own && status.st_nlink != 0 && status.st_uid != geteuid()) {
    fail(Errc::invalid_argument,
         "{} belongs to another user (uid {}), whose pickles could run any code here; leave out "
         "allow_pickle, or give trust_owner=True if you trust that user",
         address.label(), status.st_uid);
  }
}

// Nothing, if a seat is vacant but cannot be had just now.
std::optional<SeatClaim> join(std::shared_ptr<Segment> segment, const Settings& settings,
                              Deadline& deadline) {
  const std::uint32_t seats = segment->geometry().seats;
  auto locks = std::make_shared<ByteLocks>(segment->file());
  // The senders wait for an unused seat, so those go first.
  for (std::uint32_t seat = 0; seat < seats; ++seat) {
    if (try_take(*segment, *locks, seat))
      return SeatClaim{std::move(segment), std::move(locks), seat};
  }
  bool any_vacant = false;
  for (std::uint32_t seat = 0; seat < seats; ++seat) {
    if (locks->held_by_another(open_seat_byte(seat))) continue;
    any_vacant = true;
    if ((segment->header().flags().taken >> seat & 1U) == 0) continue;
    if (auto claim = retake_seat(segment, seat, settings, deadline)) return claim;
  }
  if (any_vacant) return std::nullopt;
  fail(Errc::seat_taken,
       "every seat of {} is taken, the first by process {}; close that receiver or choose another "
       "name",
       segment->label(), segment->header().seats[0].party.pid.load(std::memory_order_relaxed));
}

Bookmark rewind_lane(const Lane& lane, bool staged_counts) {
  Cursor& cursor = lane.control->cursors[0];
  const std::uint64_t staged = cursor.staged.load(std::memory_order_relaxed);
  // Pairs with the acquire in CursorSnapshot.
  if (staged_counts && staged != 0) cursor.bookmark.store(staged, std::memory_order_release);
  // Keeps the two in order for a successor, whose acquire is the taking of the seat's lock.
  cursor.staged.store(0, std::memory_order_release);
  const Bookmark bookmark = lane.bookmark(0);
  // Its receiver died between marking a record as lost and moving the bookmark past it.
  if (cursor.lost_from.load(std::memory_order_relaxed) > bookmark.records) {
    cursor.lost_from.store(0, std::memory_order_relaxed);
  }
  cursor.tail.store(bookmark.entry, std::memory_order_relaxed);

  for (BlockSlot& block : std::span(lane.blocks, blocks_per_lane)) {
    // The sender leaves a held block alone, so its entry cannot change in between. The acquire
    // pairs with the release in BlockPool::hand_over(), and the release with holders_of().
    if (block.holders.load(std::memory_order_acquire) != 0 &&
        block.entry.load(std::memory_order_relaxed) < bookmark.entry) {
      block.holders.store(0, std::memory_order_release);
    }
  }
  return bookmark;
}

// Whether `segment`, which has no receiver, had one that died and left bookmarks.
bool can_be_taken_over(const Segment& segment) {
  const SeatFlags flags = segment.header().flags();
  return segment.geometry().seats == 1 && flags.any_attending() && flags.stopped == 0 &&
         segment.header().seats[0].succession.load(std::memory_order_relaxed) != Succession::none;
}

// Puts each lane's cursor back to its bookmark, and frees what was lent before that. It may be
// killed at any instruction, and run again.
std::vector<Bookmark> rewind_to_bookmarks(Segment& segment) {
  Atomic32& staged_counts = segment.header().seats[0].staged_counts;
  std::vector<Bookmark> bookmarks(segment.geometry().lanes);
  for (std::uint32_t index = 0; index < bookmarks.size(); ++index) {
    if (!segment.lane_in_use(index)) continue;
    try {
      bookmarks[index] = rewind_lane(segment.map_lane(index, Pages::expect),
                                     staged_counts.load(std::memory_order_relaxed) != 0);
    } catch (const Error& error) {
      if (error.code() != Errc::corrupt_segment) throw;  // Reading the lane will report that.
    }
  }
  // After all of the above, for a successor, whose acquire is the taking of the seat's lock.
  staged_counts.store(0, std::memory_order_release);
  return bookmarks;
}

// Null unless `file` is what a receiver left when it died, and is fit to go on with.
std::shared_ptr<Segment> open_leftover(const Address& address, const Descriptor& file) {
  try {
    Descriptor copy(fcntl(file.get(), F_DUPFD_CLOEXEC, 0));
    if (!copy) fail_system(errno, "open " + address.label());
    auto segment = address.open(std::move(copy));
    return can_be_taken_over(*segment) ? segment : nullptr;
  } catch (const Error& error) {
    if (error.code() != Errc::wrong_version && error.code() != Errc::corrupt_segment) throw;
    return nullptr;
  }
}

// Nothing, if another party is removing the name or has taken over first.
std::optional<SeatClaim> take_over(const Address& address, std::shared_ptr<Segment> segment,
                                   const Settings& settings) {
  const Geometry wanted = plan_geometry(settings, std::nullopt);
  const Geometry& found = segment->geometry();
  if (found.fixed_senders != wanted.fixed_senders || found.ordered != wanted.ordered ||
      (found.fixed_senders != 0 && found.lanes != wanted.lanes)) {
    fail(Errc::invalid_argument,
         "{} was made with other values of senders or ordered; give the same, or start afresh "
         "without take_over",
         segment->label());
  }
  const auto locks = std::make_shared<ByteLocks>(segment->file());
  if (!locks->try_hold(name_byte)) return std::nullopt;
  const ScopeExit release([&] { locks->release(name_byte); });
  if (!address.leads_to(segment->file()) || !locks->try_hold(held_seat_byte(0)) ||
      !can_be_taken_over(*segment) || !locks->try_hold(open_seat_byte(0))) {
    return std::nullopt;
  }
  segment->header().seats[0].succession.store(Succession::expected, std::memory_order_relaxed);
  std::vector<Bookmark> bookmarks = rewind_to_bookmarks(*segment);
  return SeatClaim{std::move(segment), locks, 0, std::move(bookmarks)};
}

}  // namespace

SeatClaim claim_seat(const Address& address, const Settings& settings) {
  using namespace std::chrono_literals;
  const bool takes_over = settings.succession == Succession::expected;
  if (takes_over && (!address.is_name() || settings.options.receivers != 1)) {
    fail(Errc::invalid_argument,
         "take_over is for a named channel with one receiver; give a name, or leave it out");
  }
  // Each turn is lost only to another receiver that is coming or going at this very moment.
  for (Deadline deadline(5s); deadline.remaining(now()) > 0s;) {
    Descriptor file = address.is_name() || address.is_handle() ? address.find() : Descriptor();
    const bool is_blank = file && address.is_handle() && file.status().st_size == 0;
    if (file && !is_blank) {
      ByteLocks visitor(file);
      if (visitor.held_by_another(0, max_seats) || !has_segment_magic(file)) {
        check_owner(address, file, settings);
        if (auto claim = join(address.open(std::move(file)), settings, deadline))
          return std::move(*claim);
        std::this_thread::sleep_for(1ms);
        continue;
      }
      if (auto leftover = takes_over ? open_leftover(address, file) : nullptr) {
        check_owner(address, file, settings);
        if (auto claim = take_over(address, std::move(leftover), settings))
          return std::move(*claim);
        std::this_thread::sleep_for(1ms);
        continue;
      }
      if (address.is_name()) address.remove(file, visitor);
    }
    if (address.is_handle() && !is_blank) {
      fail(Errc::receiver_gone, "the receivers of {} are gone; create a new one", address.label());
    }

    SeatClaim claim;
    claim.segment = address.create(settings, [&](Segment& segment) {
      claim.locks = std::make_shared<ByteLocks>(segment.file());
      try_take(segment, *claim.locks, claim.seat);
      Seat& seat = segment.header().seats[0];
      seat.party.pid.store(static_cast<std::uint64_t>(getpid()), std::memory_order_relaxed);
      if (address.is_name() && settings.options.receivers == 1) {
        seat.succession.store(settings.succession, std::memory_order_relaxed);
      }
    });
    if (claim.segment) return claim;
    std::this_thread::sleep_for(1ms);
  }
  fail(Errc::seat_taken,
       "a process has stalled while replacing {}, or in one of its seats; resume or end it",
       address.label());
}

}  // namespace ringfeed::detail

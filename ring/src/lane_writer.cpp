#include "lane_writer.hpp"

#include <limits>

#include "fail.hpp"
#include "lane_claim.hpp"
#include "text.hpp"

namespace ringfeed::detail {
namespace {

// A sender with this many entries waiting is in no hurry: it looks at the cursors less often, and
// sleeps until half are gone. Otherwise it would cost its receiver a cache miss or a system call
// for each.
constexpr std::uint64_t long_backlog = 32;
constexpr Nanoseconds backlog_pause = std::chrono::microseconds(3);

// Large blocks go round at the speed of the cores' shared cache only while there are few of them.
// So a sender that is two entries ahead gives a quick receiver the time to free one. A slower
// receiver gains nothing from the cache, and the sender then goes on to the usual limit.
constexpr std::size_t least_cache_filling = 2 * mib;
constexpr std::uint64_t lead_in_cache = 2;
constexpr Nanoseconds quick_receivers_turn = std::chrono::milliseconds(1);

}  // namespace

LaneWriter::LaneWriter(std::string_view channel, const SenderOptions& options)
    : LaneWriter(channel, options, Deadline(options.timeout)) {}

LaneWriter::LaneWriter(std::string_view channel, const SenderOptions& options, Deadline deadline)
    : address_(channel),
      segment_(await_channel(address_, deadline)),
      geometry_(segment_->geometry()),
      header_(segment_->header()),
      membership_(std::in_place, address_, *segment_, options.await_restart),
      lane_(claim_lane(*segment_, membership_->locks(), options.lane)),
      pool_(*segment_, lane_),
      sleeper_(*lane_.sender_bell, lane_.control->party),
      page_(page_size()),
      inline_limit_(inline_limit(geometry_)),
      record_room_(geometry_.ring_bytes - farewell_room - marker_room),
      seats_(header_.seats.data(), geometry_.seats) {
  refs_.reserve(max_entry_blocks);
  resume();
  if (await_room(Kind::joined, 0, only_part, deadline) == nullptr) {
    fail(Errc::no_channel,
         "lane {} of {} is full of what earlier senders left; let the receiver catch up",
         lane_.index, segment_->label());
  }
  publish();
  pool_.watch();
}

LaneWriter::LaneWriter(std::shared_ptr<LaneHost> host)
    : address_(""),
      segment_(host->segment),
      geometry_(segment_->geometry()),
      header_(segment_->header()),
      host_(std::move(host)),
      lane_(host_->lane),
      pool_(*segment_, lane_),
      sleeper_(*lane_.sender_bell, lane_.control->party),
      page_(page_size()),
      inline_limit_(std::min(host_->most_inline, inline_limit(geometry_))),
      record_room_(geometry_.ring_bytes),
      most_blocks_(host_->most_blocks),
      most_bytes_(std::min(host_->most_bytes, entry_limit(geometry_))) {
  refs_.reserve(max_entry_blocks);
  resume();
  pool_.watch();
}

// Takes up the counts where the lane's last sender left them, at whatever instruction that was.
void LaneWriter::resume() {
  LaneControl& control = *lane_.control;
  head_ = lane_.head();
  records_ = control.records.load(std::memory_order_relaxed);
  if (head_ != 0) {
    const Slot& slot = lane_.slot(head_ - 1);
    const SlotBody last = slot.read();
    position_ = static_cast<std::uint32_t>(align_up(last.position, record_alignment) +
                                           footprint(last.record_bytes, last.blocks));
    records_ = widen(slot.sequence.load(std::memory_order_relaxed), 32, records_);
    if (last.ends_record()) ++records_;
  }
  // Or a second death in a row would leave it two behind. Pairs with the acquire in Lane::head().
  control.head.store(head_, std::memory_order_release);
}

std::byte* LaneWriter::reserve(std::size_t bytes, std::span<const BlockRef> blocks, Part part,
                               Deadline& deadline) {
  require_idle();
  if (bytes > inline_limit_ && bytes > entry_limit(geometry_)) {
    fail(Errc::too_large, "a record of {} is over half the capacity of {}, {}; raise the capacity",
         format_size(bytes), segment_->label(), format_size(geometry_.capacity));
  }
  const bool in_block = bytes > inline_limit_;
  const std::size_t in_ring = in_block ? 0 : bytes;
  refs_.assign(blocks.begin(), blocks.end());
  if (in_block) refs_.push_back({.index = no_block, .label = BlockRef::the_record, .bytes = bytes});

  std::byte* const place = await_room(Kind::record, in_ring, part, deadline);
  return place != nullptr && in_block ? block(refs_.size() - 1)->data() : place;
}

StorageRef LaneWriter::draft(std::size_t bytes) {
  require_idle();
  return pool_.draft(bytes, cursors());
}

void LaneWriter::await_reuse(std::size_t bytes, std::size_t entries) {
  require_idle();
  const auto may_go_on = [&] {
    check_peers();
    return !pool_.would_grow_early(bytes, entries, cursors());
  };
  if (may_go_on()) return;
  lane_.sender_bell->ring_at.store(0, std::memory_order_relaxed);
  Deadline never(forever);
  sleeper_.wait(may_go_on, never);
}

bool LaneWriter::mark(Bytes marker, Deadline& deadline) {
  require_idle();
  if (host_) {
    host_->finish();
    return true;
  }
  refs_.clear();
  std::byte* const place = await_room(Kind::marker, marker.size(), only_part, deadline);
  if (place == nullptr) return false;
  copy_bytes(place, marker);
  publish();
  return true;
}

// Opens an entry with the blocks in `refs_`, once there is room for it.
std::byte* LaneWriter::await_room(Kind kind, std::size_t record_bytes, Part part,
                                  Deadline& deadline) {
  const std::size_t size = footprint(record_bytes, refs_.size());
  const std::uint32_t place = place_for(size);
  const bool paced = !host_ && (geometry_.depth == 0 || part != only_part);

  const auto has_room = [&] {
    check_peers();
    const CursorSnapshot cursors = look_at_cursors();

    if (kind != Kind::record) return fits_marker(place, size);
    return fits_record(place, size) && (refs_.empty() || pool_.take(refs_, cursors, paced));
  };
  // The last look won little room. Another at once would win as little.
  if (refs_.empty() && backlog_ >= long_backlog && head_ - head_at_look_ < backlog_ / 4 &&
      deadline.may_wait()) {
    sleeper_.stand_back(backlog_pause);
  }
  if (paced && !refs_.empty() && deadline.may_wait()) keep_lead_short(deadline);
  if (!has_room()) {
    if (geometry_.pattern == Pattern::stream) {
      fail(Errc::corrupt_segment, "{} is full, which only a stray write can cause; restart it",
           segment_->label());
    }
    const bool unhurried = backlog_ >= long_backlog;
    lane_.sender_bell->ring_at.store(unhurried ? head_ - backlog_ / 2 : 0,
                                     std::memory_order_relaxed);
    if (!sleeper_.wait(has_room, deadline, unhurried ? backlog_pause : Nanoseconds::zero()))
      return nullptr;
  }
  return open({place, static_cast<std::uint32_t>(record_bytes),
               static_cast<std::uint32_t>(refs_.size()), kind, part});
}

void LaneWriter::keep_lead_short(Deadline& deadline) {
  std::size_t bytes = 0;
  for (const BlockRef& ref : refs_) bytes += ref.index == no_block ? ref.bytes : 0;
  const auto is_short = [&] { return head_ - cursors().slowest() < lead_in_cache; };
  if (bytes < least_cache_filling || is_short()) return;
  lane_.sender_bell->ring_at.store(0, std::memory_order_relaxed);
  Deadline briefly(std::min(quick_receivers_turn, deadline.remaining(now())));
  sleeper_.wait(is_short, briefly);
}

CursorSnapshot LaneWriter::look_at_cursors() {
  const CursorSnapshot cursors = this->cursors();
  const std::uint64_t oldest = cursors.oldest();
  const std::uint32_t position = oldest == head_ ? position_ : lane_.slot(oldest).read().position;
  if ((oldest != head_ && !lane_.committed(oldest)) ||
      position_ - position > geometry_.ring_bytes) {
    fail(Errc::corrupt_segment, "lane {} of {} is corrupt; restart its receiver", lane_.index,
         segment_->label());
  }
  if (seats_.size() > 1) lane_.control->oldest.store(oldest, std::memory_order_relaxed);
  oldest_position_ = position;
  head_limit_ = oldest + geometry_.slots - marker_slots;
  records_limit_ = geometry_.depth != 0
                       ? records_ - records_after(cursors.slowest()) + geometry_.depth
                       : std::numeric_limits<std::uint64_t>::max();
  reading_seats_ = cursors.reading();
  head_at_look_ = head_;
  backlog_ = head_ - cursors.slowest();
  return cursors;
}

void LaneWriter::hand_over_blocks() noexcept {
  const SlotBody body = SlotBody::unpack(body_);
  std::byte* const entry = lane_.ring + (body.position & lane_.ring_mask);
  copy_bytes(entry + refs_offset(body.record_bytes), std::as_bytes(std::span(refs_)));
  pool_.hand_over(refs_, head_, reading_seats_);
  for (const BlockRef& ref : refs_) count(lane_.control->bytes, ref.bytes);
}

void LaneWriter::ring_each_seat() noexcept {
  if (host_) return host_->committed(head_);
  for (Seat& seat : seats_) ringer_.ring(seat.bell);
  if (head_ % 256 == 0) sleeper_.note_progress();
}

void LaneWriter::discard() noexcept {
  if (state_ != State::reserved || origin_.inherited()) return;
  state_ = State::idle;
  if (SlotBody::unpack(body_).blocks != 0) pool_.give_back(refs_);
  lane_.control->reserved_since_ns.store(0, std::memory_order_relaxed);
}

void LaneWriter::close(Bytes farewell) noexcept {
  if (state_ == State::closed || origin_.inherited()) return;
  discard();
  if (host_) {
    state_ = State::closed;
    pool_.leave();
    return host_.reset();
  }
  // Every other entry has left room for this one.
  const auto bytes = static_cast<std::uint32_t>(farewell.size());
  copy_bytes(open({place_for(footprint(bytes, 0)), bytes, 0, Kind::left, only_part}), farewell);
  publish();
  state_ = State::closed;

  pool_.leave();
  // A batch that someone keeps would keep the whole file with it.
  if (!header_.flags().any_attending()) pool_.trim();
  membership_->leave();
}

void LaneWriter::check_peers() {
  origin_.require("sender");
  if (stopped_.load(std::memory_order_relaxed)) fail(Errc::stopped, "the sender was stopped");
  if (!membership_) {
    if (!probe_timer_.is_due()) return;
    if (host_) host_->probe();
    return probe_timer_.restart();
  }
  if (probe_timer_.is_due() || membership_->gave_up()) probe_seats();

  const SeatFlags flags = header_.flags();
  if (flags.stopped != 0) fail(Errc::stopped, "{} was stopped by its receiver", segment_->label());
  if (!flags.any_attending() || membership_->gave_up()) {
    known_flags_ = 0;  // So that no fast path is taken.
    fail(Errc::receiver_gone, "the receiver of {} {}; nothing more can be sent", segment_->label(),
         flags.closed == flags.taken ? "has closed" : "died");
  }
  known_flags_ = std::bit_cast<std::uint64_t>(flags);
}

void LaneWriter::probe_seats() {
  const SeatFlags flags = header_.flags();
  bool vacant = false;
  for (std::uint32_t seat = 0; seat < geometry_.seats; ++seat) {
    const auto bit = static_cast<std::uint16_t>(1U << seat);
    if (lane_.control->cursors[seat].refused.load(std::memory_order_relaxed) != 0) {
      fail(Errc::corrupt_segment, "the receiver found lane {} of {} corrupt; use another lane",
           lane_.index, segment_->label());
    }
    if ((flags.taken & ~flags.dead & bit) == 0 ||
        membership_->locks().held_by_another(held_seat_byte(seat))) {
      continue;
    }
    vacant = membership_->succession() != Succession::none;
    if (vacant) break;
    // An only receiver gives up its lock when it closes, though its leases live on.
    const bool may_hold_leases = geometry_.seats == 1 && header_.flags().closed != 0;
    if (may_hold_leases) continue;
    // A newcomer may have taken the seat since its lock was found free.
    header_.change_flags([&](SeatFlags& latest) {
      latest.dead |= bit;
      return latest.retakings == flags.retakings;
    });
  }
  membership_->note_vacancy(vacant);
  if (std::cmp_less(std::popcount(flags.taken), geometry_.seats) &&
      header_.flags().any_attending() && address_.was_removed(*segment_)) {
    segment_->fail_name_removed("the receivers that it awaits cannot find it");
  }
  probe_timer_.restart();
}

bool LaneWriter::closed_after_all_read() const {
  const SeatFlags flags = header_.flags();
  if (flags.closed != flags.taken || flags.stopped != 0) return false;
  for (std::uint32_t seat = 0; seat < geometry_.seats; ++seat) {
    if (header_.seats[seat].abandoned.load(std::memory_order_relaxed) != 0 ||
        records_after(lane_.control->cursors[seat].tail.load(std::memory_order_relaxed)) != 0) {
      return false;
    }
  }
  return true;
}

std::vector<LaneWriter::SeatState> LaneWriter::seat_states() const {
  std::vector<SeatState> states;
  const ByteLocks visitor(segment_->file());
  for (std::uint32_t seat = 0; seat < geometry_.seats; ++seat) {
    // A receiver locks before it says that it is there, and says that it has closed before it
    // unlocks.
    SeatFlags before{};
    SeatFlags after{};
    bool alive = false;
    do {
      before = header_.flags();
      alive = visitor.held_by_another(open_seat_byte(seat));
      after = header_.flags();
    } while (before.retakings != after.retakings);
    const bool taken = (before.taken >> seat & 1U) != 0;
    const bool closed = (after.closed >> seat & 1U) != 0;
    const auto pid = static_cast<int>(seats_[seat].party.pid.load(std::memory_order_relaxed));
    states.push_back({taken, closed, alive, pid});
  }
  return states;
}

std::size_t LaneWriter::waiting_records() const { return records_after(cursors().slowest()); }

std::size_t LaneWriter::records_after(std::uint64_t entry) const {
  if (entry >= head_) return 0;
  return static_cast<std::uint32_t>(records_) -
         lane_.slot(entry).sequence.load(std::memory_order_relaxed);
}

void LaneWriter::stop() noexcept {
  if (origin_.inherited()) return;
  stopped_.store(true, std::memory_order_relaxed);
  ringer_.ring(*lane_.sender_bell);
}

void LaneWriter::require_idle() const {
  origin_.require("sender");
  if (state_ == State::closed)
    fail(Errc::invalid_argument, "the sender has left its lane; make a new one");
  if (state_ == State::reserved)
    fail(Errc::invalid_argument, "a reservation is open; commit or discard it first");
}

void LaneWriter::refuse_commit() const {
  origin_.require("sender");
  fail(Errc::invalid_argument, "there is nothing to commit; reserve first");
}

}  // namespace ringfeed::detail

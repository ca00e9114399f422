#include "inbox.hpp"

#include <algorithm>
#include <bit>

#include <ringfeed/codec.hpp>

#include "fail.hpp"
#include "item_writer.hpp"
#include "text.hpp"

namespace ringfeed::detail {
namespace {

using Kind = ring::Entry::Kind;

// Seat::turn has a lane in its low half. Its high half is zero, or this bit and the low bits of the
// sequence number of the dataset that had the turn there.
constexpr std::uint32_t has_sequence = 0x8000;

std::uint32_t turn_word(std::uint32_t lane, std::optional<std::uint64_t> sequence) {
  return lane | (sequence ? static_cast<std::uint32_t>(*sequence) | has_sequence : 0) << 16U;
}

Succession succession_of(const ReceiverOptions& options, Inbox::Pace pace) {
  if (pace == Inbox::Pace::on_demand) {
    return options.take_over ? Succession::expected : Succession::possible;
  }
  if (options.take_over) {
    fail(Errc::invalid_argument,
         "take_over does not go with a device, as a drain consumes datasets before they are asked "
         "for; receive on the host, or leave it out");
  }
  return Succession::none;
}

Settings settings_of(const ReceiverOptions& options, Inbox::Pace pace) {
  return {.options = {.senders = options.senders,
                      .max_senders = options.max_senders,
                      .receivers = options.receivers,
                      .depth = options.depth,
                      .capacity = options.capacity,
                      .mode = options.mode},
          .ordered = options.ordered,
          .max_dataset = options.max_dataset,
          .succession = succession_of(options, pace),
          .must_own = !options.trust_owner};
}

std::string reason_in(Bytes farewell) {
  const std::vector<std::byte> copy(farewell.begin(), farewell.end());
  try {
    return std::string(decode(copy).reason);
  } catch (const FormatError& error) {
    return error.what();
  }
}

// Without this, one flipped bit could turn a dataset into a clean end. A ring::Writer's is empty.
bool is_end_marker(Bytes marker) {
  std::array<std::byte, sizeof(ItemInfo)> room{};
  return marker.empty() || as_text(marker) == as_text(write_marker(ItemKind::end, {}, room));
}

}  // namespace

Inbox::Inbox(std::string_view name, const ReceiverOptions& options, Pace pace)
    : reader_(name, settings_of(options, pace)),
      fixed_senders_(reader_.geometry().fixed_senders != 0),
      ordered_(reader_.geometry().ordered != 0),
      lanes_(reader_.geometry().lanes, LaneState(reader_.geometry().max_dataset)) {
  if (reader_.keeps_bookmarks()) ledger_.emplace(reader_, static_cast<Source&>(*this));
  if (!reader_.inherited().empty()) inherit(reader_.inherited());
}

Ledger::Notes Inbox::notes_on(std::uint32_t index) const noexcept {
  const LaneState& lane = lanes_[index];
  const bool died = lane.failure && lane.failure->code == Errc::sender_died;
  const bool aborted = lane.failure && lane.failure->code == Errc::sender_aborted;
  return {.midway = lane.midway,
          .veteran = lane.veteran,
          .died = died,
          .aborted = aborted,
          .spoils_epoch = (died || aborted) && lane.standing == Standing::failed};
}

void Inbox::note_turn(std::uint32_t lane, std::optional<std::uint64_t> sequence) noexcept {
  reader_.seat().turn.store(turn_word(lane, sequence), std::memory_order_relaxed);
}

void Inbox::inherit(const std::vector<Bookmark>& bookmarks) {
  may_owe_ = true;
  const std::uint32_t turn = reader_.seat().turn.load(std::memory_order_relaxed);
  for (std::uint32_t index = 0; index < lanes_.size(); ++index) {
    const auto notes = std::bit_cast<Ledger::Notes>(bookmarks[index].notes);
    LaneState& lane = lanes_[index];
    lane.midway = notes.midway;
    lane.veteran = notes.veteran;
    lane.headless = true;
    if (notes.died) lane.failure = {Errc::sender_died, {}};
    if (notes.aborted) lane.failure = {Errc::sender_aborted, "an earlier receiver was told why"};
    if (lane.failure && notes.spoils_epoch) set_standing(index, Standing::failed);
    has_old_failures_ |= fixed_senders_ && lane.failure && !notes.spoils_epoch;

    if (turn == turn_word(index, bookmarks[index].records)) turn_ = index;
    if (turn == turn_word(index, bookmarks[index].records - 1)) turn_ = lane_after(index);
  }
}

void Inbox::report_owed(std::uint32_t only) {
  find_lanes();
  for (std::uint32_t index = 0; index < lanes_.size(); ++index) {
    if (only != any_lane && only != index) continue;
    if (const auto sequence = ledger_->take_lost(index)) report_lost(index, *sequence);
  }
  may_owe_ = only != any_lane;
}

// The slices are dropped as they come. Only the last tells that their sender did not give up.
void Inbox::check_head(const FullEntry& record) {
  if (record.part == middle_part) return;
  lanes_[record.lane].headless = false;
  if (record.part != last_part) return;
  pop(record);
  report_lost(record.lane, record.sequence);
}

void Inbox::report_lost(std::uint32_t lane, std::uint64_t sequence) const {
  throw DatasetLost(format("dataset {} of lane {} of {} was consumed by a receiver that died; send "
                           "it again if that one had not used it",
                           sequence, lane, reader_.label()),
                    lane, sequence);
}

void Inbox::check_lane(std::uint32_t lane) const {
  if (lane >= lanes_.size()) {
    fail(Errc::invalid_argument, "{} has no lane {}; choose one below {}", reader_.label(), lane,
         lanes_.size());
  }
}

Status Inbox::next(Deadline& deadline, std::uint32_t only, const FullEntry*& record) {
  if (may_owe_) report_owed(only);
  while (true) {
    const FullEntry* const entry =
        has_old_failures_ ? choose_after_failure(deadline, only) : choose(deadline, only);
    if (entry == nullptr) {
      if (epoch_is_settled()) return end_epoch();
      const Standing standing =
          only != any_lane && fixed_senders_ ? lanes_[only].standing : Standing::awaited;
      if (standing == Standing::failed) report(only, false);
      return standing == Standing::finished ? Status::end : Status::empty;
    }
    if (entry->kind == Kind::record) {
      lanes_[entry->lane].midway |= (entry->part & last_part) != 0;
      if (lanes_[entry->lane].headless) check_head(*entry);
      record = entry;
      return Status::ok;
    }
    if (ledger_ && entry->kind == Kind::marker && only != any_lane && !fixed_senders_) {
      ledger_->hold(only);
    }
    const bool lane_finished = note_event(*entry);
    if (lane_finished && only != any_lane && !fixed_senders_) return Status::end;
  }
}

// Null if the time ran out, or if all that was asked for has settled and has no successor.
const FullEntry* Inbox::choose(Deadline& deadline, std::uint32_t only) {
  // All that a settled lane can give is a successor's joining, which keeps the epoch open.
  if (epoch_is_settled()) return peek_now(any_lane);
  if (only != any_lane && is_settled(only)) return peek_now(only);

  const FullEntry* entry =
      ordered_ && only == any_lane ? peek_in_turn(deadline) : peek(deadline, only);
  if (entry != nullptr || !reader_.stopped()) return entry;
  // The lane whose turn it is will send no more, so the others need not wait for it.
  entry = peek_now(only);
  if (entry == nullptr) reader_.fail_stopped();
  return entry;
}

// A lane that failed in an earlier epoch is awaited like any other, as each epoch may have new
// senders. But if an old one carries on, they do not, and waiting for that lane would be a hang.
const FullEntry* Inbox::choose_after_failure(Deadline& deadline, std::uint32_t only) {
  while (true) {
    bool carried_on = false;
    for (std::uint32_t index = 0; index < lanes_.size(); ++index) carried_on |= carries_on(index);
    has_old_failures_ = false;
    for (std::uint32_t index = 0; index < lanes_.size(); ++index) {
      if (!lanes_[index].failure || is_settled(index)) continue;
      if (carried_on) set_standing(index, Standing::failed);
      has_old_failures_ = !carried_on;
    }
    const Nanoseconds remaining = deadline.remaining(now());
    if (!has_old_failures_ || remaining <= longest_sleep) return choose(deadline, only);

    Deadline a_while(longest_sleep);
    const FullEntry* const entry = choose(a_while, only);
    if (entry != nullptr || reader_.interrupted() || (only != any_lane && is_settled(only)))
      return entry;
  }
}

bool Inbox::carries_on(std::uint32_t index) {
  const LaneState& lane = lanes_[index];
  if (!lane.veteran || lane.midway || lane.standing == Standing::finished) return lane.veteran;
  const FullEntry* const entry = peek_now(index);
  return entry != nullptr && (entry->kind == Kind::record || entry->kind == Kind::marker);
}

const FullEntry* Inbox::peek_in_turn(Deadline& deadline) {
  for (; is_settled(turn_); turn_ = lane_after(turn_)) {
    if (const FullEntry* const successor = peek_now(turn_)) return successor;
  }
  return peek(deadline, turn_);
}

// Takes an entry that is not a record. Returns whether it was the end of its lane's epoch.
bool Inbox::note_event(const FullEntry& entry) {
  const std::uint32_t index = entry.lane;
  const Kind kind = entry.kind;
  LaneState& lane = lanes_[index];
  std::optional<Failure> failure = failure_in(entry);
  lane.midway = kind == Kind::joined;
  lane.assembly.reset();

  if (kind != Kind::marker) {
    lane.veteran = false;
  } else if (!is_end_marker(entry.bytes)) {
    note_corruption(reader_.lane(index)->refuse("a marker is not the end marker"));
  } else if (fixed_senders_) {
    reader_.lane(index)->set_paused(true);
    set_standing(index, Standing::finished);
    return true;
  }
  if (kind == Kind::joined) {
    lane.failure.reset();
    set_standing(index, Standing::awaited);
  }
  reader_.pop();
  if (failure) note_failure(index, std::move(*failure));
  if (ledger_) ledger_->pass_event(index);
  return kind == Kind::marker;
}

std::optional<Inbox::Failure> Inbox::failure_in(const FullEntry& entry) const {
  if (entry.kind == Kind::died) return Failure{Errc::sender_died, {}};
  if (entry.kind != Kind::left) return std::nullopt;
  if (!entry.bytes.empty()) return Failure{Errc::sender_aborted, reason_in(entry.bytes)};
  if (!lanes_[entry.lane].midway || reader_.stopped()) return std::nullopt;
  return Failure{Errc::sender_aborted, "the sender left without an end marker"};
}

void Inbox::set_standing(std::uint32_t lane, Standing standing) {
  if (!fixed_senders_) return;
  if (is_settled(lane)) --settled_;
  lanes_[lane].standing = standing;
  if (is_settled(lane)) ++settled_;
}

void Inbox::note_failure(std::uint32_t lane, Failure failure) {
  set_standing(lane, Standing::failed);
  lanes_[lane].failure = std::move(failure);
  lanes_[lane].assembly.reset();
  if (ledger_) ledger_->hold(lane);
  report(lane, false);
}

void Inbox::report(std::uint32_t lane, bool ends_epoch) const {
  const Failure& failure = *lanes_[lane].failure;
  const std::string prefix = ends_epoch ? "the epoch is incomplete: " : "";
  const std::string sender = format("{}the sender in lane {} of {}", prefix, lane, reader_.label());
  if (failure.code == Errc::sender_died) {
    throw SenderDied(sender + " died; see how its process ended, and start another in that lane",
                     lane, ends_epoch);
  }
  if (failure.code == Errc::sender_aborted) {
    throw SenderAborted(sender + " aborted: " + printable(failure.detail), lane, ends_epoch,
                        failure.detail);
  }
  throw LaneError(failure.code, prefix + failure.detail, lane, ends_epoch);
}

Status Inbox::end_epoch() {
  std::optional<std::uint32_t> failed;
  const auto is_corrupt = [](const LaneState& lane) {
    return lane.failure && lane.failure->code == Errc::corrupt_segment;
  };
  if (reader_.stopped() && std::all_of(lanes_.begin(), lanes_.end(), is_corrupt))
    reader_.fail_stopped();

  // A lookout can come upon one empty epoch after another, and the lanes cannot hold them all.
  if (end_is_held_) settle();
  end_is_held_ = true;
  note_turn(0, std::nullopt);
  for (std::uint32_t index = 0; index < lanes_.size(); ++index) {
    LaneState& lane = lanes_[index];
    lane.veteran = lane.standing == Standing::finished;
    if (lane.veteran) {
      reader_.lane(index)->set_paused(false);
      reader_.lane(index)->pop();
    } else if (!failed) {
      failed = index;
    }
    // A corrupt lane can have no successor.
    if (!is_corrupt(lane)) set_standing(index, Standing::awaited);
    if (ledger_) ledger_->hold(index);
  }
  turn_ = 0;
  has_old_failures_ = failed.has_value();
  if (failed) report(*failed, true);
  return Status::end;
}

const std::vector<LaneReader*>& Inbox::find_lanes() {
  try {
    return reader_.find_lanes();
  } catch (const LaneError& corruption) {
    note_corruption(corruption);
  }
}

std::size_t Inbox::size() {
  std::size_t datasets = 0;
  for (const LaneReader* lane : find_lanes()) datasets += lane->waiting_records();
  return datasets;
}

std::size_t Inbox::waiting_entries() {
  std::size_t entries = 0;
  for (const LaneReader* lane : find_lanes()) entries += lane->waiting_entries();
  return entries;
}

std::size_t Inbox::clear() {
  std::size_t dropped = 0;
  find_lanes();
  settle();
  for (std::uint32_t index = 0; index < lanes_.size(); ++index) {
    if (reader_.lane(index) == nullptr) continue;
    // Counted beforehand, which leaves alone a dataset whose slices are still coming.
    for (const std::size_t goal = dropped + reader_.lane(index)->waiting_records();
         dropped < goal;) {
      const FullEntry* const entry = peek_now(index);
      if (entry == nullptr || failure_in(*entry)) break;
      if (entry->kind != Kind::record) {
        note_event(*entry);
        continue;
      }
      if ((entry->part & last_part) != 0) ++dropped;
      lanes_[index].midway = true;
      lanes_[index].assembly.reset();
      lanes_[index].headless = false;
      consume(*entry);
      settle();
    }
  }
  return dropped;
}

ReceiverStats Inbox::stats() const noexcept {
  const Seat& seat = reader_.seat();
  return {.datasets = seat.datasets.load(std::memory_order_relaxed),
          .ring_bytes = seat.payload_bytes.load(std::memory_order_relaxed),
          .copied_bytes = seat.copied_bytes.load(std::memory_order_relaxed)};
}

}  // namespace ringfeed::detail

#include "inbox.hpp"

#include <ringfeed/codec.hpp>

#include "fail.hpp"
#include "text.hpp"

namespace ringfeed::detail {
namespace {

using Kind = ring::Entry::Kind;

Settings settings_of(const ReceiverOptions& options) {
  return {.options = {.senders = options.senders,
                      .max_senders = options.max_senders,
                      .depth = options.depth,
                      .capacity = options.capacity,
                      .mode = options.mode},
          .ordered = options.ordered,
          .max_dataset = options.max_dataset};
}

std::string reason_in(Bytes farewell) {
  const std::vector<std::byte> copy(farewell.begin(), farewell.end());
  try {
    return std::string(decode(copy).reason);
  } catch (const FormatError& error) {
    return error.what();
  }
}

}  // namespace

Inbox::Inbox(std::string_view name, const ReceiverOptions& options)
    : reader_(name, settings_of(options)),
      fixed_senders_(reader_.geometry().fixed_senders != 0),
      ordered_(reader_.geometry().ordered != 0),
      lanes_(reader_.geometry().lanes, LaneState(reader_.geometry().max_dataset)) {}

Status Inbox::next(Deadline& deadline, std::optional<std::uint32_t> only,
                   const FullEntry*& record) {
  if (only && *only >= lanes_.size()) {
    fail(Errc::invalid_argument, "{} has no lane {}; choose one below {}", reader_.label(), *only,
         lanes_.size());
  }
  while (true) {
    const FullEntry* const entry = choose(deadline, only);
    if (entry == nullptr) {
      if (epoch_is_settled()) return end_epoch();
      if (only && fixed_senders_ && lanes_[*only].failure) report(*only, false);
      return only && lanes_[*only].finished ? Status::end : Status::empty;
    }
    if (entry->kind == Kind::record) {
      lanes_[entry->lane].midway = true;
      record = entry;
      return Status::ok;
    }
    const bool lane_finished = note_event(*entry);
    if (lane_finished && only && !fixed_senders_) return Status::end;
  }
}

// Null if the time ran out, or if all that was asked for has settled and has no successor.
const FullEntry* Inbox::choose(Deadline& deadline, std::optional<std::uint32_t> only) {
  if (settled_ != 0 && fixed_senders_) {
    Deadline at_once(no_wait);
    // All that a settled lane can give is a successor's joining, which keeps the epoch open.
    if (epoch_is_settled()) return peek(at_once, std::nullopt);
    if (only && lanes_[*only].settled()) return peek(at_once, only);
  }
  const FullEntry* const entry = ordered_ && !only ? peek_in_turn(deadline) : peek(deadline, only);
  if (entry != nullptr || !reader_.stopped()) return entry;
  return peek_after_stop(only);
}

const FullEntry* Inbox::peek_after_stop(std::optional<std::uint32_t> only) {
  // The lane whose turn it is will send no more, so the others need not wait for it.
  Deadline at_once(no_wait);
  if (const FullEntry* const entry = peek(at_once, only)) return entry;
  reader_.fail_stopped();
}

const FullEntry* Inbox::peek_in_turn(Deadline& deadline) {
  for (Deadline at_once(no_wait); lanes_[turn_].settled(); turn_ = lane_after(turn_)) {
    if (const FullEntry* const successor = peek(at_once, turn_)) return successor;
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

  if (kind == Kind::marker && fixed_senders_) {
    reader_.lane(index)->set_paused(true);
    lane.finished = true;
    ++settled_;
    return true;
  }
  if (kind == Kind::joined && lane.failure) {
    lane.failure.reset();
    --settled_;
  }
  reader_.pop();
  if (failure) note_failure(index, std::move(*failure));
  return kind == Kind::marker;
}

std::optional<Inbox::Failure> Inbox::failure_in(const FullEntry& entry) const {
  if (entry.kind == Kind::died) return Failure{Errc::sender_died, {}};
  if (entry.kind != Kind::left) return std::nullopt;
  if (!entry.bytes.empty()) return Failure{Errc::sender_aborted, reason_in(entry.bytes)};
  if (!lanes_[entry.lane].midway || reader_.stopped()) return std::nullopt;
  return Failure{Errc::sender_aborted, "the sender left without an end marker"};
}

void Inbox::note_failure(std::uint32_t lane, Failure failure) {
  if (!lanes_[lane].settled()) ++settled_;
  lanes_[lane].failure = std::move(failure);
  lanes_[lane].assembly.reset();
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
  for (std::uint32_t index = 0; index < lanes_.size(); ++index) {
    if (std::exchange(lanes_[index].finished, false)) {
      reader_.lane(index)->set_paused(false);
      reader_.lane(index)->pop();
      --settled_;
    } else if (!failed) {
      failed = index;
    }
  }
  turn_ = 0;
  if (failed) report(*failed, true);
  return Status::end;
}

std::size_t Inbox::size() {
  std::size_t datasets = 0;
  for (const LaneReader* lane : reader_.find_lanes()) datasets += lane->waiting_records();
  return datasets;
}

std::size_t Inbox::waiting_entries() {
  std::size_t entries = 0;
  for (const LaneReader* lane : reader_.find_lanes()) entries += lane->waiting_entries();
  return entries;
}

std::size_t Inbox::clear() {
  std::size_t dropped = 0;
  Deadline at_once(no_wait);
  reader_.find_lanes();
  for (std::uint32_t index = 0; index < lanes_.size(); ++index) {
    if (reader_.lane(index) == nullptr) continue;
    lanes_[index].assembly.reset();
    // Counted beforehand, or a fast sender could keep this going for ever.
    for (std::size_t left = reader_.lane(index)->waiting_entries(); left > 0; --left) {
      const FullEntry* const entry = peek(at_once, index);
      if (entry == nullptr || failure_in(*entry)) break;
      if (entry->kind != Kind::record) {
        note_event(*entry);
        continue;
      }
      if ((entry->part & last_part) != 0) ++dropped;
      lanes_[index].midway = true;
      reader_.pop();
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

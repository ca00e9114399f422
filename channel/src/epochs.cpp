#include "epochs.hpp"

#include "fail.hpp"
#include "item_reader.hpp"
#include "text.hpp"

namespace ringfeed::detail {

Epochs::Epochs(const SeatReader& seat)
    : seat_(seat), exist_(seat.geometry().fixed_senders != 0), lanes_(seat.geometry().lanes) {
  for (std::uint32_t index = 0; index < seat.inherited().size(); ++index) {
    const auto notes = std::bit_cast<EpochNotes>(seat.inherited()[index].notes);
    LaneState& lane = lanes_[index];
    lane.has_begun = notes.has_begun;
    lane.finished_last_epoch = notes.finished_last_epoch;
    if (notes.died) lane.failure = {Errc::sender_died, {}};
    if (notes.aborted) lane.failure = {Errc::sender_aborted, "an earlier receiver was told why"};
    if (lane.failure && notes.spoils_epoch) set_progress(index, Progress::failed);
    awaits_replacements_ |= exist_ && lane.failure && !notes.spoils_epoch;
  }
}

void Epochs::note_event(std::uint32_t lane, ring::Entry::Kind kind) {
  using enum ring::Entry::Kind;
  lanes_[lane].has_begun = kind == joined;
  lanes_[lane].finished_last_epoch &= kind == marker;
  if (kind != joined) return;
  lanes_[lane].failure.reset();
  set_progress(lane, Progress::awaited);
}

void Epochs::note_failure(std::uint32_t lane, Failure failure) {
  set_progress(lane, Progress::failed);
  lanes_[lane].failure = std::move(failure);
}

std::optional<Epochs::Failure> Epochs::failure_in(const FullEntry& entry) const {
  if (entry.kind == ring::Entry::Kind::died) return Failure{Errc::sender_died, {}};
  if (entry.kind != ring::Entry::Kind::left) return std::nullopt;
  if (!entry.bytes.empty()) return Failure{Errc::sender_aborted, abort_reason(entry.bytes)};
  if (!lanes_[entry.lane].has_begun || seat_.stopped()) return std::nullopt;
  return Failure{Errc::sender_aborted, "the sender left without an end marker"};
}

void Epochs::report_failure(std::uint32_t lane, bool ends_epoch) const {
  assert(lanes_[lane].failure);
  const Failure& failure = *lanes_[lane].failure;
  const std::string prefix = ends_epoch ? "the epoch is incomplete: " : "";
  const std::string sender = format("{}the sender in lane {} of {}", prefix, lane, seat_.label());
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

std::optional<std::uint32_t> Epochs::begin_next() {
  assert(exist_ && all_settled());
  std::optional<std::uint32_t> failed;
  for (std::uint32_t lane = 0; lane < lanes(); ++lane) {
    lanes_[lane].finished_last_epoch = has_finished(lane);
    if (!has_finished(lane) && !failed) failed = lane;
    // A corrupt lane can have no successor.
    if (!lanes_[lane].is_corrupt()) set_progress(lane, Progress::awaited);
  }
  awaits_replacements_ = failed.has_value();
  return failed;
}

void Epochs::review_replacements(bool give_up) {
  awaits_replacements_ = false;
  for (std::uint32_t lane = 0; lane < lanes(); ++lane) {
    if (!lanes_[lane].failure || is_settled(lane)) continue;
    if (give_up) set_progress(lane, Progress::failed);
    awaits_replacements_ = !give_up;
  }
}

void Epochs::set_progress(std::uint32_t lane, Progress progress) {
  if (!exist_) return;
  if (is_settled(lane)) --settled_;
  lanes_[lane].progress = progress;
  if (is_settled(lane)) ++settled_;
}

}  // namespace ringfeed::detail

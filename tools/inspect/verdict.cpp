// Why a channel goes no faster. The rules are tried in turn, the gravest first.
//
// They rest on what waits in the lanes and on whether the receiver waits. Senders that never wait
// prove little: a loader's workers are held back elsewhere, by the indices that they are given.
#include <algorithm>

#include "report.hpp"

namespace ringfeed::tools {
namespace {

// Shares of the time.
constexpr double noticeably = 0.1;
constexpr double seldom = 0.25;
constexpr double mostly = 0.6;

using Lanes = std::vector<std::uint32_t>;

/// "lane 3", "lanes 0, 2", "lanes 0, 1, 2, 3 and 12 more".
std::string list_lanes(const Lanes& lanes) {
  constexpr std::size_t most = 4;
  std::vector<std::string> numbers;
  for (const std::uint32_t lane : lanes) {
    if (numbers.size() < most) numbers.push_back(std::to_string(lane));
  }
  return format("lane{} {}{}", lanes.size() == 1 ? "" : "s", join(numbers, ", "),
                lanes.size() > most ? format(" and {} more", lanes.size() - most) : "");
}

Verdict verdict_of(const char* code, std::string headline, std::string evidence, std::string advice,
                   Lanes lanes = {}) {
  return {code, std::move(headline), std::move(evidence), std::move(advice), std::move(lanes)};
}

Verdict as_fault(Verdict verdict) {
  verdict.fault = true;
  return verdict;
}

class Judge {
 public:
  explicit Judge(const Report& report)
      : report_(report),
        seat_(report.slowest_seat()),
        fixed_(report.geometry.fixed_senders != 0),
        moved_(report.quiet_for < report.interval),
        receiver_waits_(seat_.wait_share >= noticeably),
        attached_(lanes_where([](const LaneReport& lane) { return lane.sender.present; })) {
    for (const LaneReport& lane : report.lanes) waiting_datasets_ += lane.waiting_datasets;
  }

  Verdict verdict() const {
    for (const auto rule :
         {&Judge::corruption, &Judge::no_receiver, &Judge::failed_sender, &Judge::held_by_a_seat,
          &Judge::held_by_a_lane, &Judge::no_sender, &Judge::copying}) {
      if (std::optional<Verdict> verdict = (this->*rule)()) return *verdict;
    }
    return pace();
  }

  /// A receiver with nothing to do, whose senders may come and go, waits for no one in particular.
  bool is_blocked() const {
    const bool starved = receiver_waits_ && (fixed_ || !attached_.empty());
    return !moved_ && seat_.receiver.present && !report_.stopped &&
           (starved || report_.backlog_share > 0);
  }

  std::vector<std::string> notes(const Verdict& verdict) const {
    std::vector<std::string> notes;
    const Lanes slicing = lanes_where([](const LaneReport& lane) { return lane.slicing; });
    if (!slicing.empty()) {
      notes.push_back(
          format("Datasets in {} are over half the capacity, so they go in slices and "
                 "are copied. Raise the capacity.",
                 list_lanes(slicing)));
    }
    if (const Lanes failed = failed_lanes(); !failed.empty() && !verdict.fault) {
      notes.push_back(
          format("The last sender in {} failed; the others go on.", list_lanes(failed)));
    }
    for (const SeatReport& seat : report_.seats) {
      if (seat.receiver.state != State::dead || !seat_.receiver.present) continue;
      notes.push_back(
          format("The receiver in process {} is dead; the others go on.", seat.receiver.pid));
    }
    return notes;
  }

 private:
  template <class Test>
  Lanes lanes_where(Test test) const {
    Lanes lanes;
    for (const LaneReport& lane : report_.lanes) {
      if (test(lane)) lanes.push_back(lane.index);
    }
    return lanes;
  }

  Lanes lanes_in(State state) const {
    return lanes_where([&](const LaneReport& lane) { return lane.sender.state == state; });
  }

  Lanes failed_lanes() const {
    return lanes_where([](const LaneReport& lane) {
      return lane.sender.state == State::dead || lane.sender.state == State::aborted;
    });
  }

  /// The lanes that this epoch awaits, and that have no sender.
  Lanes missing_lanes() const {
    Lanes lanes;
    for (std::uint32_t index = 0; fixed_ && index < report_.geometry.lanes; ++index) {
      const LaneReport* const lane = find(index);
      if (lane == nullptr || (!lane->sender.present && lane->head == lane->tail)) {
        lanes.push_back(index);
      }
    }
    return lanes;
  }

  const LaneReport* find(std::uint32_t index) const {
    const auto lane = std::ranges::find(report_.lanes, index, &LaneReport::index);
    return lane != report_.lanes.end() ? &*lane : nullptr;
  }

  const SeatReport* seat_in(State state) const {
    const auto seat = std::ranges::find(report_.seats, state,
                                        [](const SeatReport& each) { return each.receiver.state; });
    return seat != report_.seats.end() ? &*seat : nullptr;
  }

  std::string the_receiver() const {
    if (report_.seats.size() == 1) return "the receiver";
    return format("the receiver in process {}", seat_.receiver.pid);
  }

  std::string receiver_waiting() const {
    if (!receiver_waits_) return "The receiver takes each dataset as it comes";
    return format("The receiver waits {} of the time", format_percent(seat_.wait_share));
  }

  std::string backlog() const {
    return format("{} wait{}", counted(waiting_datasets_, "dataset"),
                  waiting_datasets_ == 1 ? "s" : "");
  }

  std::optional<Verdict> corruption() const {
    const Lanes lanes = lanes_in(State::corrupt);
    if (lanes.empty()) return std::nullopt;
    return as_fault(verdict_of("corrupt", format("lane {} is corrupt", lanes[0]),
                               format("In lane {}, {}.", lanes[0], find(lanes[0])->reason),
                               "Look for a stray write in its sender, and restart the receiver.",
                               lanes));
  }

  std::optional<Verdict> no_receiver() const {
    if (seat_.receiver.present) {
      if (!report_.stopped) return std::nullopt;
      return verdict_of("channel_stopped", "the channel was stopped", "A receiver called stop().",
                        "Make a new channel to send more.");
    }
    const SeatReport* const dead = seat_in(State::dead);
    if (dead == nullptr) {
      return verdict_of("receiver_closed", "the receiver has closed",
                        format("It left {} unread.", counted(waiting_datasets_, "dataset")),
                        "The channel goes with the last process that has it open.");
    }
    std::string evidence = format("Process {} ended without closing, and left {} unread.",
                                  dead->receiver.pid, counted(waiting_datasets_, "dataset"));
    if (attached_.empty()) evidence += " No process is attached; a copy of a segment looks so too.";
    return as_fault(verdict_of(
        "receiver_dead", "the receiver is dead", evidence,
        format(
            "See how it ended (its log; `dmesg` for a lack of memory) and start it again.{}",
            report_.name && attached_.empty() ? " `inspect-ring --clean` frees the memory." : "")));
  }

  std::optional<Verdict> failed_sender() const {
    const Lanes lanes = failed_lanes();
    if (lanes.empty() || (!fixed_ && !attached_.empty())) return std::nullopt;
    const LaneReport& lane = *find(lanes[0]);
    if (lane.sender.state == State::aborted) {
      return as_fault(verdict_of("sender_aborted",
                                 format("the sender in lane {} aborted", lane.index),
                                 format("Process {} said {}.", lane.sender.pid, quote(lane.reason)),
                                 "Mend that, and start another sender in its lane.", lanes));
    }
    return as_fault(verdict_of(
        "sender_dead", format("the sender in lane {} is dead", lane.index),
        format("Process {} ended without leaving its lane.", lane.sender.pid),
        "See how it ended (its log; `dmesg` for a lack of memory) and start another in its lane.",
        lanes));
  }

  static Verdict stopped(const char* code, const std::string& who, pid_t pid, Lanes lanes = {}) {
    return verdict_of(
        code, who + " is stopped", format("A signal or a debugger has suspended process {}.", pid),
        format("Resume it with `kill -CONT {}`, or detach the debugger.", pid), std::move(lanes));
  }

  std::optional<Verdict> held_by_a_seat() const {
    if (seat_.receiver.state == State::stopped) {
      return stopped("receiver_stopped", the_receiver(), seat_.receiver.pid);
    }
    if (seat_in(State::vacant) == nullptr) return std::nullopt;
    return verdict_of("receiver_missing", "a receiver has yet to join",
                      format("Every dataset waits for all {} receivers.", report_.seats.size()),
                      "Start the rest, or create the channel with fewer receivers.");
  }

  // A receiver that waits though some lanes have plenty is taking them in an order.
  std::optional<Verdict> held_by_a_lane() const {
    if (!receiver_waits_) return std::nullopt;
    // One dataset in a lane may be chance, unless it is so at every turn or all has come to a halt.
    const bool halted = !moved_ && report_.geometry.ordered != 0;
    const Lanes ahead = lanes_where([&](const LaneReport& lane) {
      // A loader takes early batches out of their lanes, but their workers then have nothing to do.
      if (lane.idle_share) return *lane.idle_share >= mostly && lane.sender.state == State::alive;
      const bool takes_turns = lane.datasets_per_second > 0;
      return lane.ahead_share >= mostly || ((halted || takes_turns) && lane.empty_share <= seldom);
    });
    Lanes behind = lanes_where([&](const LaneReport& lane) {
      return lane.sender.present && !lane.epoch_finished && lane.empty_share >= mostly &&
             std::ranges::find(ahead, lane.index) == ahead.end();
    });
    for (const std::uint32_t lane : missing_lanes()) behind.push_back(lane);

    for (const std::uint32_t index : behind) {
      const LaneReport* const lane = find(index);
      if (lane == nullptr || lane->sender.state != State::stopped) continue;
      if (ahead.empty() && moved_) continue;
      return stopped("sender_stopped",
                     format("the sender in lane {}{}", index,
                            ahead.empty() ? "" : ", which holds up the others,"),
                     lane->sender.pid, {index});
    }
    // If most are behind, they are simply slow.
    if (ahead.empty() || behind.empty() || (behind.size() > ahead.size() && !halted)) {
      return std::nullopt;
    }
    const LaneReport* const first = find(behind[0]);
    const bool has_sender = first != nullptr && first->sender.present;
    return verdict_of(
        "lane_holds_up",
        format("{} hold{} up an ordered channel", list_lanes(behind),
               behind.size() == 1 ? "s" : ""),
        format("{}, though {} in {}.{}", receiver_waiting(),
               find(ahead[0])->idle_share ? "workers are idle" : "datasets are ready",
               list_lanes(ahead), reservation()),
        has_sender ? format("See what process {} is doing, spread the work more evenly, or take "
                            "datasets as they come.",
                            first->sender.pid)
                   : format("Start a sender in lane {}.", behind[0]),
        behind);
  }

  std::optional<Verdict> no_sender() const {
    const Lanes missing = missing_lanes();
    const bool none_at_work = std::ranges::none_of(report_.lanes, [](const LaneReport& lane) {
      return lane.takeable_records != 0 || (lane.sender.present && !lane.epoch_finished);
    });
    if (moved_ || !none_at_work || (fixed_ && missing.empty())) return std::nullopt;
    return verdict_of("no_sender", "the receiver has no sender",
                      fixed_ ? format("This epoch awaits a sender in {}.", list_lanes(missing))
                             : "None is attached.",
                      "Start one with the same channel name and RINGFEED_DIR.", missing);
  }

  std::optional<Verdict> copying() const {
    std::size_t kept = 0;
    const auto copies = [&](const LaneReport& lane) {
      if (!lane.lends_no_more) return false;
      return std::ranges::any_of(report_.seats, [&](const SeatReport& seat) {
        const double copied = moved_ ? seat.copied_bytes_per_second * report_.interval
                                     : static_cast<double>(seat.copied_bytes);
        return 2 * copied >= static_cast<double>(lane.latest_block_bytes);
      });
    };
    const Lanes lanes = lanes_where(copies);
    if (lanes.empty() || (!moved_ && receiver_waits_)) return std::nullopt;
    for (const std::uint32_t lane : lanes) kept += find(lane)->kept_bytes;
    return verdict_of(
        "receiver_copies", "the receiver keeps so many batches that it now copies",
        format("It holds {} of {}, all that may be lent.", format_bytes(kept), list_lanes(lanes)),
        "Drop batches when done with them, copy the parts worth keeping, or raise the "
        "capacity.",
        lanes);
  }

  /// A sentence on the oldest open reservation, if it is older than the measurement.
  std::string reservation() const {
    const auto age = [](const LaneReport& lane) { return lane.reserved_for.value_or(0); };
    const auto oldest = std::ranges::max_element(report_.lanes, {}, age);
    if (oldest == report_.lanes.end() || age(*oldest) <= report_.interval) return "";
    return format(" Lane {} has been filling one dataset for {}.", oldest->index,
                  format_seconds(age(*oldest)));
  }

  Verdict pace() const {
    const Lanes blocked =
        lanes_where([](const LaneReport& lane) { return lane.wait_share >= 2 * noticeably; });
    if (receiver_waits_ && moved_ && !blocked.empty() && blocked == attached_) {
      return verdict_of("uneven", "both sides wait in turn",
                        receiver_waiting() + ", and every sender waits too.",
                        "Raise the depth to smooth bursts, or give each side a CPU of its own.");
    }
    if (receiver_waits_ || (moved_ && report_.backlog_share < noticeably)) {
      return verdict_of(
          "senders_slow", "the senders are too slow",
          format("{}.{}", receiver_waiting(), reservation()),
          "Add senders, or profile one. For a loader, follow the loader's own verdict.");
    }
    if (report_.backlog_share >= mostly) {
      return verdict_of("receiver_slow", the_receiver() + " is too slow",
                        format("{} in the lanes, and the receiver hardly waits.", backlog()),
                        "If that is the model at work, all is well: more senders will not help. If "
                        "the device is idle, profile the receiver.");
    }
    if (moved_) {
      return verdict_of("balanced", "both sides keep up",
                        "The receiver hardly waits, and little waits for it.",
                        "Nothing to mend. A faster receiver would need more senders.");
    }
    return verdict_of("idle", "the channel is idle",
                      "Nothing is sent, and the receiver asks for nothing." + reservation(),
                      "Both sides are busy elsewhere. For slow work, raise --interval.");
  }

  const Report& report_;
  const SeatReport& seat_;
  bool fixed_;
  bool moved_;
  bool receiver_waits_;
  Lanes attached_;
  std::size_t waiting_datasets_ = 0;
};

}  // namespace

void judge(Report& report, double stall_after) {
  const Judge judge(report);
  Verdict verdict = judge.verdict();
  verdict.blocked = judge.is_blocked();
  verdict.stalled = verdict.blocked && report.quiet_for >= stall_after;
  if (verdict.blocked) {
    verdict.evidence +=
        format(" Nothing has been received for at least {}.", format_seconds(report.quiet_for));
  }
  report.notes = judge.notes(verdict);
  report.verdict = std::move(verdict);
}

}  // namespace ringfeed::tools

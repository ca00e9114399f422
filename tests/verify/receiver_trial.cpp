// The victim is the receiver of an ordered channel with two senders, and has a successor.
#include <atomic>
#include <thread>

#include "bell.hpp"
#include "verify/trial.hpp"

namespace test {
namespace {

constexpr std::array<std::string_view, 12> receiver_operations{
    "create",      "replace",    "receive", "receive-sliced", "receive-large", "release",
    "receive-end", "next-epoch", "refill",  "wait",           "close",         "take-over"};

/// One thing that the application is to be given.
struct Turn {
  std::string_view operation;
  const Sizes* sizes;  // Null for the end of an epoch.
  std::uint32_t lane;
  std::uint64_t sequence;

  std::uint64_t seed() const { return sequence * 2 + lane; }
};

const std::array<Turn, 7> turns{{{"receive", &small_dataset, 0, 0},
                                 {"receive-sliced", &sliced_dataset, 1, 0},
                                 {"receive-large", &large_dataset, 0, 1},
                                 {"receive-end", nullptr, 0, 0},
                                 {"next-epoch", &small_dataset, 0, 2},
                                 {"refill", &small_dataset, 1, 1},
                                 {"", nullptr, 0, 0}}};

const ReceiverOptions swept_options{
    .senders = 2, .capacity = swept_capacity, .ordered = true, .take_over = true};

bool is_turn(const Turn& turn, Status status, const Dataset& dataset) {
  if (turn.sizes == nullptr) return status == Status::end;
  return status == Status::ok && dataset.lane() == turn.lane &&
         dataset.sequence() == turn.sequence && Parcel(*turn.sizes, turn.seed()).matches(dataset);
}

/// How many turns the application has asked for, and been given.
struct ReceiverLog {
  std::atomic<std::size_t> asked, given;
};

class ReceiverTrial {
 public:
  explicit ReceiverTrial(const Trial& trial) : trial_(trial) {}

  void run() {
    if (trial_.operation == "create" || trial_.operation == "replace") return run_creation();
    const bool second_life = trial_.operation == "take-over";
    Trial first_life = trial_;
    if (second_life) first_life.operation = "next-epoch";

    Tracee first([&] { be_the_victim(first_life); });
    Tracee second([this] { be_the_second_victim(); });
    first.run_to_cue();
    send_every_turn();
    first.run_to_cue();
    if (second_life) {
      // It dies as an epoch's end is half written down, which leaves its successor most to do.
      while (segment_->header().seats[0].staged_counts == 0) expect(first.step(), "it is staged");
      first.kill();
      second.run_to_cue();
    }
    Tracee& victim = second_life ? second : first;
    trial_.approach(victim);
    if (trial_.fate == Fate::killed) {
      victim.kill();
      sender_learns_of_it(Clock::now());
      successor_goes_on();
    } else {
      victim.stop();
      if (!second_life && trial_.operation != "close") expect(can_send(), "it is not dead");
      expect(victim.resume_and_join() == 0, "the stopped receiver resumes unharmed");
    }
  }

 private:
  void run_creation() {
    ReceiverOptions afresh = swept_options;
    afresh.take_over = false;
    Tracee victim([&] {
      make_time_repeatable();
      std::optional<Receiver> receiver;
      trial_.perform(trial_.operation, [&] { receiver.emplace(swept_channel, afresh); });
      pass_one_dataset(*receiver);
    });
    if (trial_.operation == "replace") {
      Child([] {
        const Receiver stale(swept_channel, swept_options);
        raise(SIGKILL);
      }).join();
    }
    victim.run_to_cue();
    trial_.approach(victim);
    if (trial_.fate == Fate::killed) {
      victim.kill();
      Receiver receiver(swept_channel, trial_.operation == "create" ? swept_options : afresh);
      pass_one_dataset(receiver);
    } else {
      victim.stop();
      expect(victim.resume_and_join() == 0, "the stopped receiver resumes unharmed");
    }
  }

  static void pass_one_dataset(Receiver& receiver) {
    Sender sender(swept_channel);
    const Parcel parcel(large_dataset, 5);
    sender.send(parcel.views());
    expect(parcel.matches(receive(receiver)), "the name can be used");
  }

  void be_the_victim(const Trial& trial) {
    make_time_repeatable();
    std::optional<Receiver> receiver(std::in_place, swept_channel, swept_options);
    Tracee::cue();
    Dataset kept;
    Dataset dataset;
    for (const Turn& turn : turns) {
      Status status = Status::empty;
      ++log_.asked;
      trial.perform(turn.operation, [&] { status = receiver->receive(dataset); });
      ++log_.given;
      expect(is_turn(turn, status, dataset), "each turn comes in order");
      if (turn.sizes == &large_dataset) kept = std::exchange(dataset, {});
      if (turn.operation == "next-epoch") trial.perform("release", [&] { kept.clear(); });
    }
    ++log_.asked;
    trial.perform("wait", [&] { expect(status_of(*receiver, 70ms) == Status::empty, "no more"); });
    trial.perform("close", [&] { receiver.reset(); });
  }

  void be_the_second_victim() {
    make_time_repeatable();
    std::optional<Receiver> receiver;
    trial_.perform("take-over", [&] { receiver.emplace(swept_channel, swept_options); });
    take_the_rest(*receiver);
  }

  void send_every_turn() {
    segment_ = segment_named(swept_channel);
    senders_.emplace_back(swept_channel, SenderOptions{.lane = 0, .await_restart = forever});
    senders_.emplace_back(swept_channel, SenderOptions{.lane = 1});
    for (const Turn& turn : turns) {
      if (turn.sizes != nullptr) {
        senders_[turn.lane].send(Parcel(*turn.sizes, turn.seed()).views());
      } else {
        for (Sender& sender : senders_) sender.finish();
      }
    }
    // As if the senders were asleep, so that the victim goes on to wake them.
    for (const std::uint32_t lane : {0U, 1U}) {
      segment_->sender_bell(lane).state = detail::bell_drowsy | detail::bell_asleep;
    }
  }

  bool can_send() {
    try {
      return senders_[1].reserve({bytes_spec(8)}, no_wait).has_value();
    } catch (const ReceiverGone&) {
      return false;
    }
  }

  void sender_learns_of_it(Clock::time_point exit) {
    for (; can_send(); std::this_thread::sleep_for(20ms)) {
      expect(Clock::now() - exit < trial_.notice, "the death is told in time");
    }
    if (trial_.operation == "close") return;
    // The other waits for a successor, and scribbles on whatever room it is given.
    if (const auto room = senders_[0].reserve({bytes_spec(large_dataset[0])}, no_wait)) {
      fill((*room)[0].bytes(), 13);
    }
  }

  void successor_goes_on() {
    Receiver successor(swept_channel, swept_options);
    take_the_rest(successor);
    if (segment_named(swept_channel) != segment_) {
      expect(trial_.operation == "close", "only a channel that was closing starts afresh");
      return pass_one_dataset(successor);
    }
    // Each of these takes half the capacity, so a block that was never given back would stall it.
    std::vector<Dataset> kept(2);
    for (std::uint64_t seed = 0; seed < 4; ++seed) {
      const Parcel parcel({swept_capacity / 2}, seed);
      expect(senders_[seed % 2].send(parcel.views(), no_wait) == Status::ok, "no block is lost");
      kept.push_back(receive(successor));
      expect(parcel.matches(kept.back()), "the senders go on");
    }
  }

  void take_the_rest(Receiver& successor) {
    // The last turn that was given must come again, unless the application had asked for more.
    std::size_t next = log_.given - std::min<std::size_t>(log_.given, 1);
    bool may_skip = log_.given != 0 && log_.asked > log_.given;
    while (true) {
      Dataset dataset;
      std::function<bool(const Turn&)> is_it;
      try {
        const Status status = successor.receive(dataset, no_wait);
        if (status == Status::empty) break;
        is_it = [&, status](const Turn& turn) { return is_turn(turn, status, dataset); };
      } catch (const DatasetLost& lost) {
        is_it = [lost](const Turn& turn) {
          return turn.sizes == &sliced_dataset && lost.lane() == turn.lane &&
                 lost.sequence() == turn.sequence;
        };
      }
      if (std::exchange(may_skip, false) && !is_it(turns[next])) ++next;
      expect(next < turns.size() && is_it(turns[next++]), "the successor misses no turn");
    }
    expect(next + (may_skip ? 1 : 0) == turns.size(), "the successor gets every turn");
  }

  const Trial& trial_;
  ReceiverLog& log_ = make_shared_with_children<ReceiverLog>();
  std::shared_ptr<detail::Segment> segment_;
  std::vector<Sender> senders_;
};

}  // namespace

const Role receiver_role{"receiver", receiver_operations, false,
                         [](const Trial& trial) { ReceiverTrial(trial).run(); }};

}  // namespace test

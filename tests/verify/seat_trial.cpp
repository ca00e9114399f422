// A seat of an ordered broadcast is taken again. The victim is the newcomer, or the receiver whose
// place it would copy, or a sender that has dropped the seat from its view.
#include <future>

#include "verify/trial.hpp"

namespace test {
namespace {

constexpr std::array<std::string_view, 5> seat_operations{
    "retake-dead", "retake-closed", "send-unaware", "guide-end", "guide-close"};

// Dataset n goes in lane n % 2. There are two epochs.
constexpr std::uint64_t first_epoch = 4;
constexpr std::uint64_t both_epochs = 20;

/// A receiver, and the dataset that it must be given next.
class Follower {
 public:
  explicit Follower(const ReceiverOptions& options)
      : receiver_(swept_channel, options),
        next_(receiver_.stats().missed),
        awaits_end_(next_ <= first_epoch) {}

  std::uint64_t next() const { return next_; }

  void read_up_to(std::uint64_t end) {
    for (; next_ < end; ++next_) {
      if (next_ == first_epoch) read_first_end();
      Dataset dataset;
      expect(take(dataset) == Status::ok && Parcel(large_dataset, next_).matches(dataset),
             "each dataset comes whole and in turn");
      if (kept_.empty()) std::tie(kept_, kept_number_) = std::pair(dataset, next_);
    }
  }
  void read_first_end() {
    Dataset dataset;
    if (std::exchange(awaits_end_, false)) expect(take(dataset) == Status::end, "the epoch ends");
  }
  void read_the_rest() {
    read_up_to(both_epochs);
    Dataset dataset;
    expect(take(dataset) == Status::end, "the last epoch ends");
    expect(Parcel(large_dataset, kept_number_).matches(kept_), "a kept batch stays as it was");
    kept_.clear();
  }
  const Dataset& kept() const { return kept_; }

 private:
  Status take(Dataset& dataset) {
    try {
      return receiver_.receive(dataset);
    } catch (const SenderDied& death) {
      expect(!death.ends_epoch(), "a successor finishes the epoch");
      return receiver_.receive(dataset);
    }
  }

  Receiver receiver_;
  std::uint64_t next_;
  bool awaits_end_;
  Dataset kept_;
  std::uint64_t kept_number_ = 0;
};

class SeatTrial {
 public:
  explicit SeatTrial(const Trial& trial) : trial_(trial) {}

  void run() {
    if (trial_.operation.starts_with("retake")) return sweep_newcomer();
    trial_.operation == "send-unaware" ? sweep_sender() : sweep_guide();
  }

 private:
  void sweep_newcomer() {
    Tracee victim([this] {
      make_time_repeatable();
      std::optional<Follower> newcomer;
      trial_.perform(trial_.operation, [&] { newcomer.emplace(options_); });
      follow(*newcomer, 3, 4);
    });
    open({0, 1});
    send_up_to(3);
    vacate_a_seat(trial_.operation == "retake-dead");
    meet_fate(trial_, victim);
    send_up_to(4);
    steady_->read_up_to(4);
    if (trial_.fate == Fate::killed) {
      Follower newcomer(options_);
      return go_on_beside([&] { follow(newcomer, 4, 4); });
    }
    go_on_beside([&] { expect(victim.resume_and_join() == 0, "the newcomer resumes unharmed"); });
  }

  void sweep_sender() {
    Tracee victim([this] {
      make_time_repeatable();
      Sender sender(swept_channel, {.lane = 1});
      sender.send(Parcel(large_dataset, 1).views());
      Tracee::cue();
      const Parcel parcel(large_dataset, 3);
      trial_.perform(trial_.operation, [&] { sender.send(parcel.views()); });
      _exit(0);
    });
    open({0});
    for (const std::uint64_t number : {0U, 2U}) send(number);
    victim.run_to_cue();
    vacate_a_seat(false);
    meet_fate(trial_, victim);
    Follower newcomer(options_);
    if (trial_.fate == Fate::stopped) expect(victim.resume_and_join() == 0, "the sender resumes");
    // The lane's next sender finds a block that only the newcomer still needs.
    const detail::Lane lane = segment_named(swept_channel)->map_lane(1, detail::Pages::expect);
    sent_ = lane.head() == 3 ? 4 : 3;
    steady_->read_up_to(sent_);
    senders_[1].emplace(swept_channel, SenderOptions{.lane = 1});
    if (const auto room = senders_[1]->reserve({bytes_spec(large_dataset[0])}, no_wait))
      fill((*room)[0].bytes(), 13);
    go_on_beside([&] { follow(newcomer, 3, sent_before_); });
  }

  void sweep_guide() {
    options_.receivers = 3;
    Tracee victim([this] {
      make_time_repeatable();
      std::optional<Follower> guide(std::in_place, options_);
      Tracee::cue();
      guide->read_up_to(first_epoch);
      trial_.perform("guide-end", [&] { guide->read_first_end(); });
      trial_.perform("guide-close", [&] { guide.reset(); });
    });
    victim.run_to_cue();
    open({0, 1});
    send_up_to(first_epoch + 1);
    vacate_a_seat(false);
    meet_fate(trial_, victim);
    Follower newcomer(options_);
    if (trial_.fate == Fate::stopped) expect(victim.resume_and_join() == 0, "the guide resumes");
    steady_->read_up_to(sent_);
    go_on_beside([&] { follow(newcomer, first_epoch + 1, first_epoch + 1); });
  }

  void open(std::initializer_list<std::uint32_t> lanes) {
    steady_.emplace(options_);
    for (const std::uint32_t lane : lanes)
      senders_.at(lane).emplace(swept_channel, SenderOptions{.lane = lane});
  }

  // Its receiver leaves with one batch kept, and others unread.
  void vacate_a_seat(bool by_death) {
    const auto keep_one = [&] {
      Follower leaver(options_);
      leaver.read_up_to(1);
      if (by_death) raise(SIGKILL);
      left_over_ = leaver.kept();
    };
    by_death ? expect(Child(keep_one).join() == -SIGKILL, "it is killed") : keep_one();
    steady_->read_up_to(1);
  }

  void send(std::uint64_t number) {
    expect(senders_.at(number % 2)->send(Parcel(large_dataset, number).views(), patience) ==
               Status::ok,
           "the senders go on");
  }
  void finish() {
    for (std::optional<Sender>& sender : senders_) sender->finish();
  }
  void send_up_to(std::uint64_t end) {
    for (; sent_ < end; send(sent_++)) {
      if (sent_ == first_epoch) finish();
    }
  }

  // The newcomer must start at a dataset from `earliest` to `latest`.
  void follow(Follower& newcomer, std::uint64_t earliest, std::uint64_t latest) {
    joined_.open();
    expect(newcomer.next() >= earliest && newcomer.next() <= latest, "it starts with the next");
    newcomer.read_the_rest();
    if (options_.receivers != 2) return;  // Its seat may then be either of two.
    for (const std::uint32_t index : {0U, 1U}) {
      const detail::Lane lane =
          segment_named(swept_channel)->map_lane(index, detail::Pages::expect);
      for (const detail::BlockSlot& block : std::span(lane.blocks, detail::blocks_per_lane))
        expect((block.holders & 2U) == 0, "the seat holds no block in the end");
    }
  }

  void go_on_beside(const std::function<void()>& newcomer) {
    sent_before_ = sent_;
    auto feeding = std::async(std::launch::async, [&] {
      joined_.wait();
      while (sent_ < both_epochs) {
        send_up_to(sent_ + 1);
        steady_->read_up_to(sent_);
      }
      finish();
      steady_->read_the_rest();
    });
    newcomer();
    feeding.get();
    expect(left_over_.empty() || Parcel(large_dataset, 0).matches(left_over_),
           "a batch that outlives its receiver stays as it was");
  }

  const Trial& trial_;
  ReceiverOptions options_{
      .senders = 2, .capacity = 4 * swept_capacity, .ordered = true, .receivers = 2};
  Gate joined_;
  std::optional<Follower> steady_;
  std::array<std::optional<Sender>, 2> senders_;
  std::uint64_t sent_ = 0;
  std::uint64_t sent_before_ = 0;
  Dataset left_over_;
};

}  // namespace

const Role seat_role{"seat", seat_operations, false,
                     [](const Trial& trial) { SeatTrial(trial).run(); }, 1};

}  // namespace test

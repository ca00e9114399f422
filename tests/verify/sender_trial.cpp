// The victim is the sender in lane 0. The receiver keeps a batch from that lane's last sender, and
// has a bystander in lane 1.
#include <sys/stat.h>

#include <atomic>
#include <variant>

#include "bell.hpp"
#include "verify/trial.hpp"

namespace test {
namespace {

constexpr std::array<std::string_view, 12> sender_operations{
    "attach", "send",   "repeat", "reserve", "commit", "discard",
    "growth", "sliced", "finish", "abort",   "leave",  "wait"};

/// How far the victim is known to have got.
struct SenderLog {
  std::atomic<bool> attached, finishing, finished, leaving;
  std::atomic<std::uint64_t> begun, committed;
};

/// What follows a lane's datasets: a status, or an error's code.
using Ending = std::variant<Status, Errc>;

class SenderTrial {
 public:
  explicit SenderTrial(const Trial& trial) : trial_(trial) {}

  void run() {
    Tracee victim([this] { be_the_victim(); });
    prepare();
    victim.run_to_cue();
    trial_.approach(victim);
    if (trial_.fate == Fate::killed) {
      victim.kill();
      receive_until_death(Clock::now());
    } else {
      victim.stop();
      bystander_keeps_its_pace();
      expect(victim.resume_and_join() == 0, "the stopped sender resumes unharmed");
      receive_the_rest();
    }
    successor_uses_the_lane();
    nothing_is_left();
  }

 private:
  static constexpr std::uint64_t earlier_datasets = 2;
  static constexpr std::uint32_t depth = 4;

  std::vector<Sizes> plan() const {
    if (trial_.operation == "wait") return {depth, small_dataset};
    if (trial_.operation == "repeat") return {3, small_dataset};
    if (trial_.operation == "growth") return {small_dataset, {60 * kib}};
    return {small_dataset, trial_.operation == "sliced" ? sliced_dataset : large_dataset};
  }

  void be_the_victim() {
    make_time_repeatable();
    std::optional<Sender> sender;
    trial_.perform("attach", [&] { sender.emplace(swept_channel, SenderOptions{.lane = 0}); });
    log_.attached = true;
    for (const Sizes& sizes : plan()) {
      const Parcel parcel(sizes, log_.begun++);
      if (sizes == large_dataset) {
        reserve_and_commit(*sender, parcel);
      } else {
        const char* const large = sizes == sliced_dataset ? "sliced" : "growth";
        const char* const small = log_.begun < 3 ? "send" : "repeat";
        trial_.perform(sizes == small_dataset ? small : large,
                       [&] { sender->send(parcel.views()); });
      }
      ++log_.committed;
    }
    if (trial_.operation == "wait") {
      const Parcel extra(small_dataset, 0);
      trial_.perform("wait",
                     [&] { expect(sender->send(extra.views(), 70ms) == Status::full, "full"); });
    }
    if (trial_.operation != "abort") {
      log_.finishing = true;
      trial_.perform("finish", [&] { sender->finish(); });
      log_.finished = true;
    }
    log_.leaving = true;
    if (trial_.operation == "abort") trial_.perform("abort", [&] { sender->abort("enough"); });
    trial_.perform("leave", [&] { sender.reset(); });
  }

  void reserve_and_commit(Sender& sender, const Parcel& parcel) {
    const std::array specs{bytes_spec(large_dataset[0]), bytes_spec(large_dataset[1])};
    std::optional<Reservation> batch;
    trial_.perform("reserve", [&] { batch = sender.reserve(specs); });
    trial_.perform("discard", [&] { batch.reset(); });
    batch = sender.reserve(specs);
    for (std::size_t index = 0; index < specs.size(); ++index) {
      std::ranges::copy(parcel.views()[index].bytes(), (*batch)[index].bytes().begin());
    }
    trial_.perform("commit", [&] { batch->commit(); });
  }

  // Leaves lane 0 with a block that is kept and one that is idle, so that growing must free.
  void prepare() {
    receiver_.emplace(swept_channel,
                      ReceiverOptions{.senders = 2, .depth = depth, .capacity = swept_capacity});
    segment_ = segment_named(swept_channel);
    bystander_.emplace(swept_channel, SenderOptions{.lane = 1});
    {
      Sender earlier(swept_channel, {.lane = 0});
      earlier.send(kept_parcel_.views());
      kept_ = receive(*receiver_);
      earlier.send(Parcel(large_dataset, 0).views());
      receive(*receiver_);
      earlier.finish();
    }
    end_epoch();
    expect(status_of(*receiver_, no_wait) == Status::empty, "the lanes are empty");
    // As if the receiver were asleep, so that the victim goes on to wake it.
    segment_->header().seats[0].bell.state = detail::bell_drowsy | detail::bell_asleep;
  }

  void end_epoch() {
    bystander_->finish();
    expect(status_of(*receiver_) == Status::end, "the epoch ends cleanly");
  }

  Ending take_datasets(Timeout timeout) {
    try {
      for (Dataset dataset;; ++received_) {
        const Status status = receiver_->receive_from(0, dataset, timeout);
        if (status != Status::ok) return status;
        expect(received_ < log_.begun && dataset.sequence() == earlier_datasets + received_ &&
                   Parcel(plan()[received_], received_).matches(dataset),
               "each dataset arrives whole, once and in order");
      }
    } catch (const LaneError& error) {
      return error.code();
    }
  }

  void receive_until_death(Clock::time_point exit) {
    // One that had yet to join, or was leaving, may have no death to tell.
    const bool must_be_told = log_.attached && !log_.leaving;
    const Timeout timeout = must_be_told ? patience : no_wait;
    auto ending = take_datasets(timeout);
    expect(received_ >= log_.committed, "all that was committed arrives");
    if (ending == Ending(Status::end)) {
      expect(log_.finishing, "a death is never a clean end");
      end_epoch();
      ending = take_datasets(timeout);
    } else {
      expect(!log_.finished, "an end that was committed arrives");
    }
    const bool aborted = ending == Ending(Errc::sender_aborted) && trial_.operation == "abort";
    death_may_follow_ = ending == Ending(Status::empty) && !must_be_told;
    expect(ending == Ending(Errc::sender_died) || aborted || death_may_follow_, "a death is told");
    expect(!must_be_told || Clock::now() - exit < trial_.notice, "the death is told in time");
  }

  // No call here may wait, so none can be waiting for the victim.
  void bystander_keeps_its_pace() {
    Dataset dataset;
    for (std::uint64_t seed = 0; seed < 12; ++seed) {
      const Parcel parcel(seed % 2 == 0 ? small_dataset : Sizes{(32 + seed) * kib}, seed);
      expect(bystander_->send(parcel.views(), no_wait) == Status::ok &&
                 receiver_->receive_from(1, dataset, no_wait) == Status::ok &&
                 parcel.matches(dataset),
             "another sender is not held up");
      dataset.clear();
    }
    if (trial_.operation == "wait") return;  // The victim is to find its lane full.
    const Ending ending = take_datasets(no_wait);
    const bool aborted = ending == Ending(Errc::sender_aborted);
    expect(std::holds_alternative<Status>(ending) || (aborted && log_.leaving),
           "a stopped sender is not dead");
  }

  void receive_the_rest() {
    const bool aborts = trial_.operation == "abort";
    const Ending ending = take_datasets(no_wait);
    expect(received_ == plan().size(), "all that it sent arrives");
    expect(ending == (aborts ? Ending(Errc::sender_aborted) : Ending(Status::end)), "it ends well");
    if (!aborts) end_epoch();
  }

  void successor_uses_the_lane() {
    Sender successor(swept_channel, {.lane = 0});
    if (death_may_follow_) {
      const Ending ending = take_datasets(no_wait);
      expect(ending == Ending(Status::empty) || ending == Ending(Errc::sender_died),
             "it only died");
    }
    for (const Sizes& sizes : {small_dataset, large_dataset, sliced_dataset}) {
      const Parcel parcel(sizes, 99);
      expect(status_of(*receiver_, no_wait) == Status::empty, "nothing more of the victim shows");
      expect(successor.send(parcel.views(), patience) == Status::ok, "the lane has room again");
      const Dataset dataset = receive(*receiver_);
      expect(parcel.matches(dataset) && dataset.sequence() == earlier_datasets + received_++,
             "a successor's datasets follow on");
    }
    successor.finish();
    end_epoch();
    expect(kept_parcel_.matches(kept_), "a kept batch is untouched");
  }

  void nothing_is_left() {
    kept_.clear();
    bystander_.reset();
    receiver_.reset();
    const detail::Geometry& geometry = segment_->geometry();
    const auto pages = [](std::size_t bytes) {
      return detail::align_up(bytes, detail::page_size());
    };
    struct stat status {};
    fstat(segment_->file().get(), &status);
    expect(static_cast<std::size_t>(status.st_blocks) * 512 <=
               pages(header_bytes(geometry)) + 2 * pages(lane_bytes(geometry)),
           "no block is left behind");
  }

  const Trial& trial_;
  SenderLog& log_ = make_shared_with_children<SenderLog>();
  const Parcel kept_parcel_{{40 * kib}, 77};
  std::optional<Receiver> receiver_;
  std::optional<Sender> bystander_;
  std::shared_ptr<detail::Segment> segment_;
  Dataset kept_;
  std::uint64_t received_ = 0;
  bool death_may_follow_ = false;
};

}  // namespace

const Role sender_role{"sender", sender_operations, true,
                       [](const Trial& trial) { SenderTrial(trial).run(); }};

}  // namespace test

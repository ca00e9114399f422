// One trial of the sweep: a victim is brought to some instruction of one operation, and is killed
// or stopped there, and the other parties check what they then see.
#pragma once

#include <span>

#include "verify/shared.hpp"
#include "verify/tracee.hpp"

namespace test {

inline constexpr const char* swept_channel = "swept";

/// The smallest with which a dataset can be sliced and never wait, so that each run is the same.
inline constexpr std::size_t swept_capacity = 128 * kib;

enum class Fate { killed, stopped };

struct Trial {
  std::string_view operation;
  Fate fate;
  /// Moves the victim from the start of the operation to the chosen instruction.
  std::function<void(Tracee&)> approach;
  /// How soon a survivor must learn of a death.
  Clock::duration notice;

  /// For the victim: does `action`, between two cues if it is the chosen operation.
  template <class Action>
  void perform(std::string_view name, Action action) const {
    if (name == operation) Tracee::cue();
    action();
    if (name == operation) Tracee::cue();
  }
};

struct Role {
  const char* name;
  std::span<const std::string_view> operations;
  /// If not, it is stopped only near system calls and changes of control words.
  bool stop_everywhere;
  /// Throws if a guarantee is broken.
  void (*run)(const Trial&);
  /// A sample of every role takes only the first so many, as listing an operation takes a second.
  std::size_t sampled = ~std::size_t{0};
};

extern const Role sender_role;
extern const Role receiver_role;
extern const Role seat_role;
extern const Role table_role;
extern const Role builder_role;
extern const Role producer_role;
extern const Role consumer_role;
extern const Role leaver_role;
extern const Role publisher_role;
extern const Role subscriber_role;
extern const Role namer_role;

inline void meet_fate(const Trial& trial, Tracee& victim) {
  victim.run_to_cue();
  trial.approach(victim);
  trial.fate == Fate::killed ? victim.kill() : victim.stop();
}

/// From here on, this process's clocks advance by a fixed step each time that they are read, so
/// that it takes the same path whether or not it is being single-stepped.
void make_time_repeatable();

/// The sizes of the tensors of a dataset.
using Sizes = std::vector<std::size_t>;
inline const Sizes small_dataset{100};
inline const Sizes large_dataset{32 * kib, 100};
inline const Sizes sliced_dataset{40 * kib, 14 * kib, 14 * kib};

/// A dataset whose bytes follow from a seed.
class Parcel {
 public:
  Parcel(const Sizes& sizes, std::uint64_t seed) {
    for (const std::size_t size : sizes) bytes_.push_back(pattern(size, seed * 8 + bytes_.size()));
    for (const Buffer& bytes : bytes_) views_.push_back(bytes_view(bytes));
  }
  Parcel(const Parcel&) = delete;
  Parcel& operator=(const Parcel&) = delete;

  const std::vector<TensorView>& views() const { return views_; }
  bool matches(const Dataset& dataset) const {
    return std::equal(
        bytes_.begin(), bytes_.end(), dataset.begin(), dataset.end(),
        [](const Buffer& ours, const Tensor& got) { return same(ours, got.bytes()); });
  }

 private:
  std::vector<Buffer> bytes_;
  std::vector<TensorView> views_;
};

}  // namespace test

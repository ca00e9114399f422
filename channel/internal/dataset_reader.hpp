#pragma once

#include <functional>

#include <ringfeed/receiver.hpp>

#include "deadline.hpp"
#include "destination.hpp"

namespace ringfeed::detail {

class Epochs;
class LanePicker;
class SeatReader;
class Takeover;
struct FullEntry;

inline constexpr std::size_t max_receivers = 16;

/// What has been copied from a seat to a device.
struct DeviceTotals {
  std::uint64_t bytes = 0;
  std::uint64_t copies = 0;
  std::uint64_t refused_pins = 0;
};

/// Nothing stands for any lane.
using LaneChoice = std::optional<std::uint32_t>;

/// The one owner of a seat's stream of datasets: whose turn it is, how each epoch ends, and what a
/// successor would be given again. Receiver, Drain and Python's receiver are thin over it:
///
///     while (reader.await(deadline) == Status::ok) {
///       if (reader.take(destination.into(dataset)) == Taken::dataset) return dataset;
///     }
class DatasetReader {
 public:
  /// Only a user that takes each dataset as the application asks, and calls settle() when it asks
  /// again, can be taken over from: one that prefetches has consumed what no one has seen.
  enum class Pace { prefetching, on_demand };
  enum class Taken { slice, dataset, refused };

  DatasetReader(std::string_view name, const ReceiverOptions& options,
                Pace pace = Pace::prefetching);
  ~DatasetReader();

  /// Throws unless there is such a lane.
  void check_lane(std::uint32_t lane) const;
  /// Returns `ok` once a record is there to take, or `empty` or `end`. Throws as
  /// Receiver::receive() does. An ending shows only once, and a record until it is taken.
  Status await(Deadline& deadline, LaneChoice lane = {});
  /// Takes that record, which is a dataset or a slice of one. A bad one is dropped, with an error.
  /// After any other error, or if `wanted` refuses the dataset, it is still there.
  Taken take(Destination& destination, const std::function<bool()>& wanted = {});
  /// The application is done with all that it was given, so a successor need not repeat it.
  void settle() noexcept;

  /// As for a Receiver.
  std::size_t clear();
  void stop() noexcept;
  const std::string& handle() const noexcept;
  ReceiverStats stats() const noexcept;

  struct Backlog {
    std::size_t datasets = 0;
    std::size_t entries = 0;
  };
  Backlog backlog();
  bool is_broadcast() const noexcept;
  /// Whether it took a seat that another receiver had left. await() passes over what came before.
  bool is_late() const noexcept;
  /// While this is set, await() does not wait. Any thread may set it.
  void set_interrupted(bool interrupted) noexcept;

  /// Tells the senders that some dataset was consumed and never reached the application.
  void note_undelivered() noexcept;
  /// Makes its destruction look like this process's death, if the channel can have a successor.
  void leave_to_successor() noexcept;
  void close() noexcept;

  // For stats() and inspect-ring.
  Atomic64& copied_bytes() noexcept;
  void set_device_totals(const DeviceTotals& totals) noexcept;
  DeviceTotals device_totals() const noexcept;
  void describe_drain(std::string_view device, std::optional<int> cpu) noexcept;

 private:
  friend class Refiller;

  template <class Look>
  decltype(auto) reporting_corruption(Look look);
  [[gnu::noinline]] Status status_with_no_entry(std::uint32_t only);
  [[gnu::noinline]] bool take_event(const FullEntry& entry);
  Status end_epoch();
  [[gnu::noinline]] bool missed_whole_epoch() const;
  void pop(const FullEntry& record) noexcept;
  [[noreturn, gnu::noinline]] void fail_lane(std::uint32_t lane, Errc code, std::string detail);

  std::unique_ptr<SeatReader> seat_;
  std::unique_ptr<Epochs> epochs_;
  std::unique_ptr<LanePicker> picker_;
  std::unique_ptr<Unpacker> unpacker_;
  std::unique_ptr<Takeover> takeover_;
};

}  // namespace ringfeed::detail

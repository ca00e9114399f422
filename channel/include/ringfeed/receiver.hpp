// The receiving end of a channel, for tensors that stay on the host.
//
//     Receiver train("train", {.senders = 4});
//     while (train.receive(batch) == Status::ok) use(batch["image"]);
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <ringfeed/dataset.hpp>
#include <ringfeed/error.hpp>
#include <ringfeed/timeout.hpp>

namespace ringfeed {

namespace detail {
class HostReceiver;
}

/// Fixed when the channel is created. Limits are for each lane.
struct ReceiverOptions {
  /// An epoch ends when this many senders have finished. Unset: up to `max_senders` come and go,
  /// and it never ends.
  std::optional<std::uint32_t> senders{};
  /// The most datasets that may wait. Unset: four; more if they are small, and two if huge.
  std::optional<std::uint32_t> depth{};
  /// The most bytes in blocks: half may wait and half be lent. Unset: a share of the memory.
  std::optional<std::size_t> capacity{};
  /// Takes the lanes strictly in turn, not as their datasets come. It needs `senders`.
  bool ordered = false;
  /// The largest dataset that may be sliced and put together again.
  std::size_t max_dataset = std::size_t{16} << 30U;
  std::uint32_t max_senders = 256;
  /// The permissions of the segment's file.
  unsigned mode = 0600;
  /// Above 1, that many Receivers open the channel, and each gets every dataset. When one has
  /// closed or died, another may take its seat, and gets what is sent from then on.
  std::uint32_t receivers = 1;
  /// If the receiver of this name died, goes on with its channel and senders, from the last dataset
  /// that it was given. Otherwise, or without this, the channel starts afresh.
  bool take_over = false;
  /// If false, it refuses to join or take over a named channel that another user owns.
  bool trust_owner = true;
};

/// Totals since the channel was created, or since this receiver took a seat that another had left.
struct ReceiverStats {
  std::uint64_t datasets = 0;
  std::uint64_t ring_bytes = 0;    ///< Of their tensors.
  std::uint64_t copied_bytes = 0;  ///< Of those, copied on the host: small, sliced or over-kept.
  /// Datasets begun before it took such a seat, even one whose sender never finished it. Unless
  /// this is zero, its first epoch may be partial.
  std::uint64_t missed = 0;
};

/// The receiving end of a channel. Use it on one thread at a time; only stop() and stats() may be
/// called from any. One that an exception destroys leaves a named channel to a successor.
class Receiver {
 public:
  /// Creates the channel `name`, or an unnamed one if that is empty.
  explicit Receiver(std::string_view name, const ReceiverOptions& options = {});
  Receiver(Receiver&& other) noexcept;
  Receiver& operator=(Receiver&& other) noexcept;
  ~Receiver();

  /// What a Sender in any process opens this channel by.
  const std::string& handle() const noexcept;

  /// Clears `dataset`, then fills it and returns `ok`; or returns `empty` or `end`. Reusing one
  /// Dataset avoids all allocation.
  ///
  /// Throws SenderAborted, SenderDied, DatasetLost or FormatError, after which receiving goes on;
  /// and Stopped.
  [[nodiscard]] Status receive(Dataset& dataset, Timeout timeout = forever);
  /// The same, for a dataset that will not be kept. It may count as waiting, for its sender, until
  /// the next call.
  [[nodiscard]] Status receive(BorrowedDataset& dataset, Timeout timeout = forever);
  /// As the first, from one lane. `end` then says that this lane has finished its epoch.
  [[nodiscard]] Status receive_from(std::uint32_t lane, Dataset& dataset,
                                    Timeout timeout = forever);

  /// A descriptor for poll() or an event loop, owned by the Receiver. It is readable while
  /// receive() has something to give, and may also be after an error or between slices.
  int fileno();

  /// The datasets that wait in all lanes.
  std::size_t size();
  /// Drops the datasets that wait, and returns how many. It stops in each lane at an end of epoch
  /// or a failure, which receive() still reports.
  std::size_t clear();

  /// Makes every sender throw Stopped, and receive() too once it has given all that was committed.
  /// Safe in a signal handler.
  void stop() noexcept;

  ReceiverStats stats() const noexcept;

 private:
  std::unique_ptr<detail::HostReceiver> state_;
};

}  // namespace ringfeed

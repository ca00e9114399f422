// The receiving end of a channel, for tensors that go to a device.
//
//     Drain train("train", open_device("cuda:0"), {.senders = 4});
//     for (DeviceDataset next; train.receive(next) == Status::ok;) use(next["image"]);
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <ringfeed/device.hpp>
#include <ringfeed/device_tensor.hpp>
#include <ringfeed/receiver.hpp>

namespace ringfeed {

/// Where a Drain's thread runs, and how much it may hold.
struct DrainOptions {
  bool pin = true;
  /// The CPU to pin to. Unset: one near the device, that this thread may use and no drain has.
  std::optional<int> cpu{};
  /// Datasets that may be on the device, or on their way there, before they are asked for.
  std::size_t prefetch = 3;
  /// The most bytes in one copy, and the most copies in flight.
  std::size_t chunk = std::size_t{16} << 20U;
  std::size_t in_flight = 4;
  /// The most device memory that it may hold: prefetched, kept or pooled. Unset: all there is.
  std::optional<std::size_t> device_memory{};
};

/// Totals since the drain started, prefetched datasets included.
struct DrainStats : ReceiverStats {
  std::uint64_t device_bytes = 0;
  std::uint64_t device_copies = 0;
  /// How often the driver would not pin host memory. Copies from such memory are not by DMA.
  std::uint64_t refused_pins = 0;
};

/// The receiving end of a channel, with a thread that moves its datasets to a device. Use it on one
/// thread at a time; only stop() and stats() may be called from any.
class Drain {
 public:
  /// Creates the channel `name`, or an unnamed one if that is empty.
  Drain(std::string_view name, std::shared_ptr<Device> device, const ReceiverOptions& channel = {},
        const DrainOptions& options = {});
  Drain(Drain&& other) noexcept;
  Drain& operator=(Drain&& other) noexcept;
  ~Drain();

  /// What a Sender in any process opens this channel by.
  const std::string& handle() const noexcept;

  /// As Receiver::receive(). The copies have finished by the time it returns.
  ///
  /// After Errc::out_of_device_memory, drop some tensors and call again: the dataset is still
  /// there. Errc::device_failed is final, and closes the channel.
  [[nodiscard]] Status receive(DeviceDataset& dataset, Timeout timeout = forever);

  /// As Receiver::fileno(). It is also readable when prefetching has run out of device memory.
  int fileno();

  /// As Receiver::stop().
  void stop() noexcept;

  Device& device() const noexcept;
  /// The CPU that the thread is pinned to.
  std::optional<int> cpu() const noexcept;
  DrainStats stats() const noexcept;

 private:
  class State;
  struct Close {
    void operator()(State* state) const noexcept;
  };
  std::unique_ptr<State, Close> state_;
};

/// A drain for each device, all on one channel: each gets every dataset from the one host copy, and
/// the slowest sets the pace. Set `channel.receivers` higher to leave seats for other processes.
std::vector<Drain> broadcast(std::string_view name,
                             const std::vector<std::shared_ptr<Device>>& devices,
                             ReceiverOptions channel = {}, const DrainOptions& options = {});

}  // namespace ringfeed

// The arguments of a kernel's launch, sent in the same stream as its tensors.
//
//     LaunchParameters(image.bytes(), /*tiling_key=*/1, /*block_dim=*/8, 0, 0).send(sender);
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include <ringfeed/dataset.hpp>
#include <ringfeed/device_tensor.hpp>
#include <ringfeed/sender.hpp>

namespace ringfeed {

/// What a tiling function worked out for one kernel launch. It travels as a dataset of four
/// tensors, which a drain leaves on the host. It is a view: the tiling data stays its owner's.
class LaunchParameters {
 public:
  /// Throws if the condition or the stream id is negative.
  LaunchParameters(std::span<const std::byte> tiling_data, std::uint64_t tiling_key,
                   std::uint32_t block_dim, std::int32_t condition, std::int64_t stream_id);
  /// Views a received dataset, which must outlast it. Throws unless that is launch parameters.
  explicit LaunchParameters(const Dataset& dataset);
  explicit LaunchParameters(const DeviceDataset& dataset);
  explicit LaunchParameters(const Dataset&& dataset) = delete;
  explicit LaunchParameters(const DeviceDataset&& dataset) = delete;
  explicit LaunchParameters(const DatasetView& dataset);

  /// Whether a dataset of this name says that it is launch parameters.
  static bool named_by(std::string_view dataset_name) noexcept;

  std::span<const std::byte> tiling_data() const noexcept { return tiling_data_; }
  std::uint64_t tiling_key() const noexcept { return tiling_key_; }
  std::uint32_t block_dim() const noexcept { return block_dim_; }
  /// Selects the kernel.
  std::int32_t condition() const noexcept { return condition_; }
  std::int64_t stream_id() const noexcept { return stream_id_; }

  /// As a dataset: the name holds the stream id, and the scalars point into this object.
  std::string name() const;
  std::array<TensorView, 4> tensors() const&;
  std::array<TensorView, 4> tensors() const&& = delete;

  /// As Sender::send().
  void send(Sender& sender) const;
  [[nodiscard]] Status send(Sender& sender, Timeout timeout) const;

 private:
  std::span<const std::byte> tiling_data_;
  std::uint64_t tiling_key_;
  std::uint32_t block_dim_;
  std::int32_t condition_;
  std::int64_t stream_id_;
};

}  // namespace ringfeed

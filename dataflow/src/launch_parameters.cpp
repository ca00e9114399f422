#include <charconv>
#include <limits>

#include <ringfeed/launch_parameters.hpp>

#include "bytes.hpp"
#include "fail.hpp"
#include "host_datasets.hpp"
#include "text.hpp"

namespace ringfeed {
namespace {

using detail::fail;

constexpr std::string_view launch_prefix = "ringfeed.host.launch.";
static_assert(detail::stays_on_host(launch_prefix));

TensorView host_view(const TensorView& tensor) { return tensor; }

TensorView host_view(const DeviceTensor& tensor) {
  if (tensor.on_device()) {
    fail(Errc::malformed_message,
         "launch parameters were named only after their slices had gone to "
         "the device; look at their sender");
  }
  return {detail::Checked{},
          tensor.dtype(),
          tensor.shape(),
          {static_cast<const std::byte*>(tensor.data()), tensor.size_bytes()}};
}

detail::Bytes part_of(const TensorView& tensor, const char* part, DType dtype, std::size_t rank) {
  if (tensor.dtype() != dtype || tensor.shape().size() != rank) {
    fail(Errc::malformed_message,
         "the {} of launch parameters is {} of rank {}, not {} of rank {}; look at their sender",
         part, dtype_name(tensor.dtype()), tensor.shape().size(), dtype_name(dtype), rank);
  }
  return tensor.bytes();
}

template <class T>
T scalar_of(const TensorView& tensor, const char* part) {
  return detail::snapshot<T>(part_of(tensor, part, dtype_of<T>, 0).data());
}

template <class Tensors>
LaunchParameters launch_parameters_in(std::string_view name, const Tensors& tensors) {
  if (!LaunchParameters::named_by(name)) {
    fail(Errc::invalid_argument, "the dataset named {} is not launch parameters; ask named_by()",
         detail::quote(name));
  }
  std::int64_t stream_id = -1;
  const char* const end = name.data() + name.size();
  if (std::from_chars(name.data() + launch_prefix.size(), end, stream_id).ptr != end)
    stream_id = -1;
  if (tensors.size() != 4) {
    fail(Errc::malformed_message, "launch parameters are 4 tensors, not {}; look at their sender",
         tensors.size());
  }
  const auto nth = [&](std::size_t index) { return host_view(tensors[index]); };
  return {part_of(nth(0), "tiling data", DType::uint8, 1),
          scalar_of<std::uint64_t>(nth(1), "tiling key"),
          scalar_of<std::uint32_t>(nth(2), "block dim"),
          scalar_of<std::int32_t>(nth(3), "condition"), stream_id};
}

template <class T>
TensorView scalar_view(const T& value) {
  return {std::span(&value, 1), {}};
}

}  // namespace

LaunchParameters::LaunchParameters(std::span<const std::byte> tiling_data, std::uint64_t tiling_key,
                                   std::uint32_t block_dim, std::int32_t condition,
                                   std::int64_t stream_id)
    : tiling_data_(tiling_data),
      tiling_key_(tiling_key),
      block_dim_(block_dim),
      condition_(condition),
      stream_id_(stream_id) {
  if (condition < 0) {
    fail(Errc::invalid_argument, "the tiling condition is {}; it selects a kernel, from 0 up",
         condition);
  }
  if (stream_id < 0) fail(Errc::invalid_argument, "the stream id is missing; give one from 0 up");
  if (tiling_data.size() > std::size_t{std::numeric_limits<std::int64_t>::max()}) {
    fail(Errc::too_large, "the tiling data has {} bytes, which no dim can hold; check its length",
         tiling_data.size());
  }
  if (tiling_data.data() == nullptr && !tiling_data.empty()) {
    fail(Errc::invalid_argument, "the tiling data is null, and has {} bytes", tiling_data.size());
  }
}

LaunchParameters::LaunchParameters(const Dataset& dataset)
    : LaunchParameters(launch_parameters_in(dataset.name(), dataset)) {}
LaunchParameters::LaunchParameters(const DeviceDataset& dataset)
    : LaunchParameters(launch_parameters_in(dataset.name(), dataset)) {}
LaunchParameters::LaunchParameters(const DatasetView& dataset)
    : LaunchParameters(launch_parameters_in(dataset.name, dataset.tensors)) {}

bool LaunchParameters::named_by(std::string_view dataset_name) noexcept {
  return dataset_name.starts_with(launch_prefix);
}

std::string LaunchParameters::name() const {
  return detail::format("{}{}", launch_prefix, stream_id_);
}

std::array<TensorView, 4> LaunchParameters::tensors() const& {
  return {TensorView(DType::uint8, {std::ssize(tiling_data_)}, tiling_data_),
          scalar_view(tiling_key_), scalar_view(block_dim_), scalar_view(condition_)};
}

void LaunchParameters::send(Sender& sender) const { static_cast<void>(send(sender, forever)); }

Status LaunchParameters::send(Sender& sender, Timeout timeout) const {
  const std::array parts = tensors();
  const std::string dataset_name = name();
  return sender.send(DatasetView{parts, dataset_name}, timeout);
}

}  // namespace ringfeed

#pragma once

#include <memory>
#include <span>
#include <vector>

#include <ringfeed/device_tensor.hpp>

#include "dataset_reader.hpp"

namespace ringfeed::detail {

/// A drain's copying without its reading, for a caller that receives on the host and decides itself
/// what goes to the device, and when. It pins the thread that makes it, and only that thread may
/// use and destroy it. Tensors that lie in a channel's blocks go by DMA from there; the rest are
/// staged.
///
/// A call returns when its copies have finished. If it throws, some may be under way until the
/// next call returns or this is destroyed.
class Uploader {
 public:
  struct Copy {
    void* to;
    Bytes from;
  };

  explicit Uploader(const std::shared_ptr<Device>& device);
  ~Uploader();

  /// Into the caller's own memory, once the work before `after` has run. That may be null.
  void fill(std::span<const Copy> copies, Fence* after);
  /// Into a pool, which keeps the memory of `datasets_held` like this one.
  std::vector<DeviceTensor> upload(std::span<const TensorView> tensors, std::size_t datasets_held);

  DeviceTotals totals() const;
  /// Has inspect-ring show it as that reader's drain.
  void show_on(DatasetReader& reader) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ringfeed::detail

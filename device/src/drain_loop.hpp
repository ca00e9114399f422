#pragma once

#include <boost/circular_buffer.hpp>

#include "device_destination.hpp"
#include "handoff.hpp"

namespace ringfeed::detail {

/// What a drain's thread does: from the reader, through the copier, to the handoff.
class DrainLoop {
 public:
  DrainLoop(DatasetReader& reader, Handoff& handoff, const std::shared_ptr<Device>& device,
            const DrainOptions& options);

  /// Returns when the handoff is closed. Throws if the device fails.
  void run();

 private:
  /// A delivery that is due once so many chunks have finished.
  struct Pending {
    Delivery* delivery;
    std::uint64_t chunks;
  };

  void step();
  void fill(Delivery& delivery);
  void issue();
  void publish_finished();
  void await_demand();

  DatasetReader& reader_;
  Handoff& handoff_;
  Copier copier_;
  DeviceDestination destination_;
  boost::circular_buffer<Pending> pending_;
  Delivery* current_ = nullptr;
  std::uint64_t issued_ = 0;
};

}  // namespace ringfeed::detail

#pragma once

#include <memory>
#include <unordered_map>

#include <ringfeed/device.hpp>

#include "mapping.hpp"

namespace ringfeed::detail {

/// The blocks that one drain or outfeed has readied for DMA.
class Registrations {
 public:
  explicit Registrations(Device& device) : device_(device) {}
  Registrations(const Registrations&) = delete;
  Registrations& operator=(const Registrations&) = delete;
  ~Registrations();

  /// Registers the block with the device, the first time.
  void ensure(const std::shared_ptr<Mapping>& block) {
    if (!blocks_.contains(block.get())) add(block);
  }

 private:
  struct Block {
    std::shared_ptr<Mapping> mapping;  // A range must be unregistered before it is unmapped.
    bool accepted = false;
  };

  void add(const std::shared_ptr<Mapping>& block);
  void unregister(const Block& block) noexcept;

  Device& device_;
  std::unordered_map<const Mapping*, Block> blocks_;
};

}  // namespace ringfeed::detail

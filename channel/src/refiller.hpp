#pragma once

#include <atomic>
#include <functional>

#include <ringfeed/dataset.hpp>

#include "lane_reader.hpp"
#include "stencil.hpp"

namespace ringfeed::detail {

/// The usual loop receives the same shapes into the same Dataset. If they are small, and no one has
/// kept a tensor, then only the numbers need change.
class Refiller {
 public:
  explicit Refiller(Seat& seat) : seat_(seat) {}

  /// Call for a dataset that was unpacked from one record of this size, with no tensor in a block.
  void note(Dataset& dataset, std::size_t record_bytes) noexcept {
    if (!fits(dataset) && !(stencil_.is_worth_cutting(record_bytes) && cut_for(dataset))) return;
    dataset.stencil_ = edition_;
  }

  bool can_refill(const Dataset& dataset) const noexcept {
    // Its tensors share one buffer.
    return dataset.stencil_ == edition_ && !dataset.empty() &&
           dataset.tensors_.front().owner_.users() == dataset.size();
  }

  /// From such a record. If that is of other shapes, it returns false, and the numbers are spoilt.
  bool refill(Dataset& dataset, const FullEntry& record) noexcept {
    if (!stencil_.read(record.bytes, dataset.tensors_)) return false;
    dataset.lane_ = record.lane;
    dataset.sequence_ = record.sequence;
    Seat& seat = seat_;
    const std::size_t bytes = stencil_.payload_bytes();
    count(seat.datasets, 1);
    count(seat.payload_bytes, bytes);
    count(seat.copied_bytes, bytes);
    return true;
  }

 private:
  static Bytes structure_of(const Dataset& dataset) {
    return dataset.structure() ? dataset.structure()->encoded() : Bytes();
  }

  bool fits(const Dataset& dataset) const {
    return stencil_.fits(dataset.name(), structure_of(dataset), dataset, std::identity());
  }

  // From what was checked, and not from the record, which its sender could have changed since.
  bool cut_for(const Dataset& dataset) noexcept {
    edition_ = new_edition();
    try {
      items_.start(dataset.size(), dataset.name(), structure_of(dataset));
      for (const Tensor& tensor : dataset) {
        items_.add(tensor.dtype(), tensor.shape(), nullptr, tensor.bytes().size());
      }
      stencil_.cut(items_.all());
    } catch (const std::exception&) {
      return false;  // It has been received, and only the next would be quicker.
    }
    return fits(dataset);
  }

  // Unique in the process, as a Dataset may go from one receiver to another.
  static std::uint64_t new_edition() noexcept {
    static std::atomic<std::uint64_t> editions{0};
    return editions.fetch_add(1, std::memory_order_relaxed) + 1;
  }

  Seat& seat_;
  Stencil stencil_;
  OutgoingItems items_;
  std::uint64_t edition_ = new_edition();
};

}  // namespace ringfeed::detail

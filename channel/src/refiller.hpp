#pragma once

#include <atomic>
#include <functional>

#include "dataset_reader.hpp"
#include "fast_path.hpp"
#include "lane_picker.hpp"
#include "stencil.hpp"
#include "takeover.hpp"

namespace ringfeed::detail {

/// The receiver's fast paths. The usual loop receives the same shapes into the same Dataset. If
/// they are small, and no one has kept a tensor, then only the numbers need change. A call that
/// returns false has consumed nothing, but may have spoilt those numbers.
class Refiller {
 public:
  explicit Refiller(DatasetReader& reader)
      : reader_(reader),
        seat_(*reader.seat_),
        picker_(*reader.picker_),
        takeover_(*reader.takeover_),
        totals_(seat_.seat().deliveries) {}

  /// The size of the record that the reader has awaited, if that is whole and has no tensor in a
  /// block. Otherwise zero.
  std::size_t small_record_bytes() const noexcept {
    const FullEntry& record = *seat_.current();
    return record.part == only_part && record.blocks.empty() ? record.bytes.size() : 0;
  }

  /// Call for a dataset that was taken from such a record.
  [[gnu::noinline]] void learn(Dataset& dataset, std::size_t record_bytes) noexcept {
    if (!fits(dataset) && !(stencil_.is_worth_cutting(record_bytes) && cut_for(dataset))) return;
    dataset.stencil_ = edition_;
  }

  bool can_refill(const Dataset& dataset) const noexcept {
    // Its tensors share one buffer.
    return dataset.stencil_ == edition_ && !dataset.empty() &&
           dataset.tensors_.front().owner_.users() == dataset.size();
  }

  /// For DatasetReader::take(), of such a record, into a dataset that can be refilled.
  bool take(Dataset& dataset) noexcept {
    const FullEntry& record = *seat_.current();
    if (!refill(dataset, record)) return false;
    reader_.pop(record);
    return true;
  }

  /// For settle(), await() and take(), in a flood from one lane. Its first record came through
  /// await(), and anything that needs that again ends the flood.
  [[gnu::always_inline]] bool receive_in_flood(Dataset& dataset, Timeout timeout) noexcept {
    if (!can_refill(dataset) || !picker_.takes_any()) return false;
    const FullEntry* record = FastPath::peek(seat_);
    if (record == nullptr && FastPath::await_answer(seat_, timeout)) record = FastPath::peek(seat_);
    if (record == nullptr) return false;
    takeover_.settle();
    if (!refill(dataset, *record)) return false;
    if (takeover_.is_possible() || !FastPath::pop(seat_)) pop_plainly(*record);
    return true;
  }

 private:
  [[gnu::noinline]] void pop_plainly(const FullEntry& record) noexcept { takeover_.pop(record); }

  bool refill(Dataset& dataset, const FullEntry& record) noexcept {
    if (!stencil_.read(record.bytes, dataset.tensors_)) return false;
    dataset.lane_ = record.lane;
    dataset.sequence_ = record.sequence;
    Deliveries& totals = totals_;
    const std::size_t bytes = stencil_.payload_bytes();
    count(totals.datasets, 1);
    count(totals.payload_bytes, bytes);
    count(totals.copied_bytes, bytes);
    return true;
  }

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

  DatasetReader& reader_;
  SeatReader& seat_;
  const LanePicker& picker_;
  Takeover& takeover_;
  Deliveries& totals_;
  Stencil stencil_;
  OutgoingItems items_;
  std::uint64_t edition_ = new_edition();
};

}  // namespace ringfeed::detail

#pragma once

#include <atomic>
#include <functional>

#include "dataset_reader.hpp"
#include "fast_path.hpp"
#include "lane_picker.hpp"
#include "reshaper.hpp"
#include "stencil.hpp"
#include "takeover.hpp"

namespace ringfeed::detail {

/// The receiver's fast paths. The usual loop receives like datasets into the same Dataset. If they
/// are small, and no one has kept a tensor, then only the numbers need change, or those and the
/// shapes. A call that returns false has consumed nothing, but may have spoilt the Dataset.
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
    Reshaper::measure(dataset);
    find_stencil(dataset, record_bytes);
  }

  bool can_refill(const Dataset& dataset) const noexcept {
    return dataset.room_ != 0 && !dataset.empty() &&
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
    const FullEntry* const record = can_refill(dataset) ? next_in_flood(timeout) : nullptr;
    if (record == nullptr || !refill(dataset, *record)) return false;
    pop_in_flood(*record);
    return true;
  }

  /// The same, but the tensors are left in the ring, and the record is not consumed until
  /// end_loan(). That must come before any other use of the reader.
  [[gnu::always_inline]] bool lend_in_flood(BorrowedDataset& dataset, Timeout timeout) noexcept {
    const FullEntry* const record =
        dataset.stencil_ == edition_ && !dataset.empty() ? next_in_flood(timeout) : nullptr;
    if (record == nullptr) return false;
    auto tensor = dataset.tensors_.begin();
    if (!stencil_.read(record->bytes, [&](Bytes payload) { (tensor++)->bytes_ = payload; }))
      return false;
    takeover_.settle();
    note(dataset, *record, stencil_.payload_bytes());
    return is_lent_ = true;
  }
  [[gnu::always_inline]] void end_loan() noexcept {
    if (!std::exchange(is_lent_, false)) return;
    if (const FullEntry* const record = seat_.current()) pop_in_flood(*record);
  }

  static void show(const Dataset& dataset, BorrowedDataset& views) {
    static_cast<DatasetBase&>(views) = dataset;
    views.tensors_.assign(dataset.begin(), dataset.end());
  }

 private:
  [[gnu::always_inline]] const FullEntry* next_in_flood(Timeout timeout) noexcept {
    end_loan();
    if (!picker_.takes_any()) return nullptr;
    const FullEntry* const record = FastPath::peek(seat_);
    return record == nullptr && FastPath::await_answer(seat_, timeout) ? FastPath::peek(seat_)
                                                                       : record;
  }

  [[gnu::always_inline]] void pop_in_flood(const FullEntry& record) noexcept {
    if ((takeover_.is_possible() && !takeover_.hold_in_place_of_last(record)) ||
        !FastPath::pop(seat_))
      pop_plainly(record);
  }
  [[gnu::noinline]] void pop_plainly(const FullEntry& record) noexcept {
    takeover_.settle();
    takeover_.pop(record);
  }

  bool refill(Dataset& dataset, const FullEntry& record) noexcept {
    auto tensor = dataset.tensors_.begin();
    const auto copy = [&](Bytes payload) { copy_small_out((tensor++)->bytes().data(), payload); };
    const bool fits_stencil = dataset.stencil_ == edition_ && stencil_.read(record.bytes, copy);
    const std::size_t bytes = fits_stencil ? stencil_.payload_bytes() : reshape(dataset, record);
    if (bytes == 0) return false;
    note(dataset, record, bytes);
    count(totals_.copied_bytes, bytes);
    return true;
  }

  [[gnu::noinline]] std::size_t reshape(Dataset& dataset, const FullEntry& record) noexcept {
    dataset.stencil_ = 0;
    const std::size_t bytes = reshaper_.read(record.bytes, dataset);
    if (bytes != 0) find_stencil(dataset, record.bytes.size());
    return bytes;
  }

  void note(DatasetBase& dataset, const FullEntry& record, std::size_t bytes) noexcept {
    dataset.lane_ = record.lane;
    dataset.sequence_ = record.sequence;
    count(totals_.datasets, 1);
    count(totals_.payload_bytes, bytes);
  }

  void find_stencil(Dataset& dataset, std::size_t record_bytes) noexcept {
    if (fits(dataset) || (stencil_.is_worth_cutting(record_bytes) && cut_for(dataset)))
      dataset.stencil_ = edition_;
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
  Reshaper reshaper_;
  OutgoingItems items_;
  std::uint64_t edition_ = new_edition();
  bool is_lent_ = false;
};

}  // namespace ringfeed::detail

#pragma once

#include <array>
#include <functional>
#include <optional>
#include <vector>

#include <ringfeed/sender.hpp>

#include "buffer_pool.hpp"
#include "item_writer.hpp"
#include "lane_writer.hpp"
#include "stencil.hpp"
#include "trace.hpp"

namespace ringfeed::detail {

/// A tensor this large gets a block of its own and is lent. A smaller one costs less to copy out
/// than to lend, and whoever keeps it then holds no block.
inline constexpr std::size_t large_tensor = 32 * kib;

/// Writes tensors into the lane that cannot simply be copied there, as those on a device.
class PayloadSource {
 public:
  /// Fills `place` from `offset` in a dataset's nth tensor. `block` is null for a small one.
  virtual void fetch(std::size_t tensor, std::size_t offset, MutableBytes place,
                     const std::shared_ptr<Mapping>* block) = 0;

 protected:
  ~PayloadSource() = default;
};

/// Turns datasets and endings into the entries of one lane.
class Outbox {
 public:
  Outbox(std::string_view channel, const SenderOptions& options);
  Outbox(const Outbox&) = delete;
  Outbox& operator=(const Outbox&) = delete;
  ~Outbox();

  LaneWriter& writer() { return writer_; }

  /// In a flood of small lists like the last, sends one. Otherwise it does nothing.
  bool send_quickly(const ViewContents& dataset) noexcept {
    const DatasetView& list = dataset.list;
    const auto fill = [&](std::byte* record) {
      stencil_.write(record, list.tensors, std::identity());
    };
    if (reserving_ || trace::enabled ||
        !stencil_.fits(list.name, list.structure, list.tensors, std::identity()) ||
        !writer_.write_quickly(stencil_.message_bytes(), fill)) {
      return false;
    }
    finished_ = false;
    writer_.ring_seats();
    return true;
  }

  /// A tensor that starts one of `spent` takes that block, and is not copied. No one may write
  /// to those drafts any more.
  [[gnu::noinline]] Status send(const ViewContents& dataset, Deadline& deadline,
                                std::span<const Draft* const> spent = {});
  /// The tensors' bytes come from `source`. If that throws, nothing is sent.
  Status send(const ViewContents& dataset, Deadline& deadline, PayloadSource& source);

  Status reserve(const SpecContents& dataset, Deadline& deadline);
  const std::vector<MutableTensorView>& reserved_tensors() const { return reserved_; }
  std::optional<Structure> reserved_structure() const;
  Status commit(Deadline& deadline);
  void discard() noexcept;

  Status finish(Deadline& deadline);
  /// Whether no dataset has been committed since finish().
  bool finished() const noexcept { return finished_; }
  void abort(std::string_view reason) noexcept;

  std::vector<ReceiverStatus> receivers() const;

 private:
  template <class T, class Described>
  void list_items(const Contents<T, Described>& dataset);
  template <class T>
  Bytes encode_keys(std::span<const Named<T>> dict);
  void add_item(const TensorView& tensor) { items_.add(tensor); }
  void add_item(const TensorSpec& spec) {
    items_.add(spec.dtype, spec.shape, nullptr, size_bytes(spec));
  }

  template <class Range, class TensorOf>
  std::optional<Status> send_again(std::string_view name, Bytes structure, const Range& all,
                                   TensorOf tensor_of, Deadline& deadline);

  bool plan_entry(std::span<const Draft* const> spent = {});
  std::uint32_t draft_for(const OutgoingItem& item, std::span<const Draft* const> spent) const;
  void commit_entry(const char* span, Part part = only_part);
  template <class Fill>
  bool reserve_entry(std::span<const OutgoingItem> items, Part part, Deadline& deadline, Fill fill);
  void check_sliceable(const Deadline& deadline);
  Status send_sliced(Deadline& deadline);
  template <class Fill>
  Status send_sliced(Deadline& deadline, Fill fill);
  void stage();
  void add_reserved(const OutgoingItem& item, std::byte* place);
  void leave() noexcept;
  void require_idle() const;

  LaneWriter writer_;
  int exceptions_at_start_;
  bool finished_ = false;
  std::array<std::byte, LaneWriter::max_farewell_bytes> farewell_room_{};
  Bytes farewell_;  // The abnormal marker, once abort() has been called.

  // The dataset under way. These keep their memory from one to the next.
  OutgoingItems items_;
  StructureBuilder keys_;
  std::vector<BlockRef> blocks_;
  std::size_t record_bytes_ = 0;
  Nanoseconds reserved_at_{0};  // For the trace.

  Stencil stencil_;

  bool reserving_ = false;
  std::vector<MutableTensorView> reserved_;
  std::vector<std::byte> reserved_structure_;
  // For a reservation that will be sliced.
  std::optional<BufferPool> staging_pool_;
  StorageRef staging_;
};

}  // namespace ringfeed::detail

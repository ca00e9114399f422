#pragma once

#include <functional>

#include "dataset_writer.hpp"
#include "item_writer.hpp"
#include "lane_writer.hpp"

namespace ringfeed::detail {

/// Writes one dataset after another as a lane's entries: list(), plan(), and then send or reserve.
/// It keeps its memory from one to the next.
class EntryWriter {
 public:
  EntryWriter(LaneWriter& lane, const Drafts& drafts) : lane_(lane), drafts_(drafts) {
    blocks_.reserve(max_entry_blocks);
  }

  template <class T, class Described>
  void list(const Contents<T, Described>& dataset) {
    if (dataset.dict) {
      items_.start(dataset.dict->size(), {}, encode_keys(*dataset.dict));
      for (const Named<T>& pair : *dataset.dict) add_item(pair.tensor);
    } else {
      items_.start(dataset.list.tensors.size(), dataset.list.name, dataset.list.structure);
      for (const T& tensor : dataset.list.tensors) add_item(tensor);
    }
  }

  template <class T>
  Bytes encode_keys(std::span<const Named<T>> dict) {
    keys_.clear();
    keys_.dict(dict.size());
    std::size_t index = 0;
    for (const Named<T>& pair : dict) keys_.text(pair.key).tensor(index++);
    return keys_.encoded();
  }

  /// Decides which tensors get blocks, and says whether the dataset fits in one entry.
  bool plan();
  std::span<OutgoingItem> items() { return items_.all(); }
  bool has_blocks() const { return !blocks_.empty(); }
  std::size_t record_bytes() const { return record_bytes_; }

  /// For one that fits. The tensors are copied, unless there is a `source`.
  Status send_whole(Deadline& deadline, PayloadSource* source);
  /// The same in two steps. `fill(item, place)` is told where each payload goes.
  bool reserve(Deadline& deadline,
               const std::function<void(const OutgoingItem&, std::byte*)>& fill);
  void commit(const char* trace_name);

  /// For one that does not.
  void check_sliceable(const Deadline& deadline);
  [[gnu::noinline]] Status send_in_slices(Deadline& deadline, PayloadSource* source);

 private:
  /// How far a PayloadSource has been read.
  struct Progress {
    std::size_t tensor = 0;
    std::size_t offset = 0;
  };

  void add_item(const TensorView& tensor) { items_.add(tensor); }
  void add_item(const TensorSpec& spec) {
    items_.add(spec.dtype, spec.shape, nullptr, size_bytes(spec));
  }
  template <class Fill>
  bool open_entry(std::span<const OutgoingItem> items, Part part, Deadline& deadline, Fill fill);
  void copy_in(std::byte* place, Bytes bytes) const noexcept;
  bool send_entry(std::span<const OutgoingItem> items, Part part, Deadline& deadline,
                  PayloadSource* source, Progress& progress);

  LaneWriter& lane_;
  const Drafts& drafts_;
  OutgoingItems items_;
  StructureBuilder keys_;
  std::vector<BlockRef> blocks_;
  std::size_t record_bytes_ = 0;
  Nanoseconds reserved_at_{0};  // For the trace.
};

}  // namespace ringfeed::detail

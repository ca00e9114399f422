#pragma once

#include "entry_writer.hpp"
#include "fast_path.hpp"
#include "stencil.hpp"
#include "trace.hpp"

namespace ringfeed::detail {

/// The sender's fast paths, for small datasets whose shapes repeat. They put the same bytes in the
/// lane as EntryWriter would, or else do nothing.
class RepeatSender {
 public:
  RepeatSender(LaneWriter& lane, EntryWriter& entries) : lane_(lane), entries_(entries) {}

  /// Call when the EntryWriter has planned a dataset that fits in one entry.
  void learn() {
    if (!entries_.has_blocks() && stencil_.is_worth_cutting(entries_.record_bytes())) {
      stencil_.cut(entries_.items());
    }
  }

  /// Returns nothing unless the dataset fits the stencil.
  std::optional<Status> send(const ViewContents& dataset, Deadline& deadline) {
    const DatasetView& list = dataset.list;
    if (!dataset.dict)
      return send(list.name, list.structure, list.tensors, std::identity(), deadline);
    return send({}, entries_.encode_keys(*dataset.dict), *dataset.dict,
                std::mem_fn(&Named<TensorView>::tensor), deadline);
  }

  /// The same with no wait and no clock, in a flood of lists.
  [[gnu::always_inline]] bool send_in_flood(const DatasetView& list) noexcept {
    const auto fill = [&](std::byte* at) { stencil_.write(at, list.tensors, std::identity()); };
    return !trace::enabled &&
           stencil_.fits(list.name, list.structure, list.tensors, std::identity()) &&
           FastPath::write(lane_, stencil_.message_bytes(), fill);
  }

 private:
  template <class Range, class TensorOf>
  std::optional<Status> send(std::string_view name, Bytes structure, const Range& all,
                             TensorOf tensor_of, Deadline& deadline) {
    if (!stencil_.fits(name, structure, all, tensor_of)) return std::nullopt;
    const std::size_t cost = lane_.record_cost(stencil_.message_bytes());
    if (cost != 0 && cost > lane_.entry_room()) return std::nullopt;
    std::byte* const record = lane_.reserve(stencil_.message_bytes(), deadline);
    if (record == nullptr) return Status::full;
    const Nanoseconds start = trace::begin();
    stencil_.write(record, all, tensor_of);
    lane_.commit();
    trace::end("copy in", start);
    return Status::ok;
  }

  LaneWriter& lane_;
  EntryWriter& entries_;
  Stencil stencil_;
};

}  // namespace ringfeed::detail

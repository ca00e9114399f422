#pragma once

#include <cstddef>

#include "item_reader.hpp"

namespace ringfeed::detail {

/// Checks that the items of a sliced dataset follow one another properly. It stores no payload, so
/// that its user can put each slice straight where it belongs.
class SliceTracker {
 public:
  explicit SliceTracker(std::size_t max_dataset) : max_dataset_(max_dataset) {}

  /// Throws unless `item` may come next. Returns where its payload goes in its tensor.
  std::size_t check(const Item& item) const;
  /// Moves past an item that check() took.
  void advance(const Item& item);
  /// The items that have begun.
  std::size_t items() const { return items_; }
  void reset() { *this = SliceTracker(max_dataset_); }

 private:
  bool inside_tensor() const { return next_slice_ != 0; }
  std::size_t cost_of(const Item& item) const;

  std::size_t max_dataset_;
  std::size_t dataset_bytes_ = 0;
  std::size_t items_ = 0;
  Item first_;  // The first slice of the tensor under way.
  std::size_t next_slice_ = 0;
  std::size_t filled_ = 0;
};

}  // namespace ringfeed::detail

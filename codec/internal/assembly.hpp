#pragma once

#include <vector>

#include <ringfeed/detail/storage.hpp>

#include "item_reader.hpp"

namespace ringfeed::detail {

/// What has arrived so far of a sliced dataset. A tensor with a buffer of its own is written there
/// by the caller, and any other item is gathered here. Keeps its memory from one dataset to the
/// next.
///
/// For each slice: check(), add_item() if needs_item(), and advance(). All but the last may be
/// repeated, so a slice can be tried again after an error.
class Assembly {
 public:
  enum class State { idle, under_way, complete };

  explicit Assembly(std::size_t max_dataset) : max_dataset_(max_dataset) {}

  State state() const { return state_; }

  /// Throws unless `item` may come next. Returns where its payload goes in its tensor.
  std::size_t check(const Item& item) const;
  bool needs_item() const { return !inside_tensor() && pieces_.size() == items_begun_; }
  /// `buffer` is empty for an item that is gathered.
  void add_item(const Item& first_slice, StorageRef buffer);
  void advance(const Item& item);

  const StorageRef& buffer(std::size_t index) const { return pieces_[index].buffer; }
  const StorageRef& last_buffer() const { return pieces_.back().buffer; }
  /// The dataset's name, once its first item has come. It lasts until the next change.
  std::string_view name() const {
    const bool has_name = !pieces_.empty() && pieces_[0].first_slice.role == Role::name;
    return as_text(gathered_).substr(0, has_name ? pieces_[0].gathered_bytes : 0);
  }
  /// The items of the complete dataset, listed afresh at each call.
  std::span<Item> items();

  void reset() noexcept {
    if (state_ != State::idle || !pieces_.empty()) start_again();
  }

 private:
  struct Piece {
    Item first_slice;
    StorageRef buffer;
    std::size_t gathered_at;
    std::size_t gathered_bytes;
  };

  bool inside_tensor() const { return next_slice_ != 0; }
  std::size_t cost_of(const Item& item) const;
  void start_again() noexcept;

  std::size_t max_dataset_;
  State state_ = State::idle;
  std::size_t dataset_bytes_ = 0;
  std::size_t items_begun_ = 0;
  std::size_t next_slice_ = 0;  // These two are of the tensor under way.
  std::size_t filled_ = 0;
  std::vector<Piece> pieces_;
  std::vector<std::byte> gathered_;
  std::vector<Item> items_;
};

}  // namespace ringfeed::detail

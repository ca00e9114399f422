#pragma once

#include <span>
#include <vector>

#include <ringfeed/detail/storage.hpp>

#include "slice_tracker.hpp"

namespace ringfeed::detail {

/// What has arrived so far of one lane's sliced dataset. A large tensor is put at its destination
/// slice by slice; anything else is gathered here. Keeps its memory from one dataset to the next.
class Assembly {
 public:
  enum class State { idle, under_way, complete };

  explicit Assembly(std::size_t max_dataset) : tracker_(max_dataset) {}

  State state() const { return state_; }
  const SliceTracker& tracker() const { return tracker_; }

  /// Whether `slice` starts an item for which add_item() has yet to be called.
  bool needs_item(const Item& slice) const {
    return slice.slice == 0 && pieces_.size() == tracker_.items();
  }
  /// `buffer` is empty for an item that is gathered.
  void add_item(const Item& first_slice, StorageRef buffer) {
    pieces_.push_back({first_slice, std::move(buffer), gathered_.size()});
  }

  /// The dataset's name, once its first item has come. It lasts until the next gather().
  std::string_view name() const {
    if (pieces_.empty() || pieces_[0].first_slice.role != Role::name) return {};
    return as_text(gathered_).substr(
        0, pieces_.size() > 1 ? pieces_[1].gathered_at : gathered_.size());
  }
  const StorageRef& buffer(std::size_t index) const { return pieces_[index].buffer; }
  const StorageRef& last_buffer() const { return pieces_.back().buffer; }
  void gather(Bytes slice) { gathered_.insert(gathered_.end(), slice.begin(), slice.end()); }

  void advance(const Item& slice) {
    tracker_.advance(slice);
    state_ = slice.kind == ItemKind::last_slice ? State::complete : State::under_way;
  }

  /// The items of the complete dataset, listed afresh at each call.
  std::span<Item> items() {
    items_.resize(pieces_.size());
    std::size_t end = gathered_.size();
    for (std::size_t index = pieces_.size(); index-- > 0;) {
      const Piece& piece = pieces_[index];
      items_[index] = piece.first_slice;
      items_[index].index = static_cast<std::uint32_t>(index);
      items_[index].payload = Bytes(gathered_).subspan(piece.gathered_at, end - piece.gathered_at);
      end = piece.gathered_at;
    }
    return items_;
  }

  void reset() noexcept {
    if (state_ == State::idle && pieces_.empty()) return;
    state_ = State::idle;
    tracker_.reset();
    pieces_.clear();
    gathered_.clear();
    if (gathered_.capacity() > 16 * mib) gathered_ = std::vector<std::byte>();
  }

 private:
  struct Piece {
    Item first_slice;
    StorageRef buffer;
    std::size_t gathered_at;
  };

  State state_ = State::idle;
  SliceTracker tracker_;
  std::vector<Piece> pieces_;
  std::vector<std::byte> gathered_;
  std::vector<Item> items_;
};

}  // namespace ringfeed::detail

#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "seat_reader.hpp"

namespace ringfeed::detail {

/// Moves a named channel's bookmarks, so that a receiver may be killed at any instruction. What the
/// application is given stays after its lane's bookmark until the application comes back for more.
class Ledger {
 public:
  /// What a successor must know of a lane. It goes in the bookmark.
  struct Notes {
    bool midway : 1 = false;
    bool veteran : 1 = false;
    bool died : 1 = false;
    bool aborted : 1 = false;
    bool spoils_epoch : 1 = false;
    std::uint8_t unused : 3 = 0;
  };

  class Source {
   public:
    virtual Notes notes_on(std::uint32_t lane) const noexcept = 0;

   protected:
    ~Source() = default;
  };

  Ledger(SeatReader& reader, const Source& source);
  Ledger(const Ledger&) = delete;
  Ledger& operator=(const Ledger&) = delete;
  /// The blocks that a successor would read are about to be given back.
  ~Ledger() { reader_.rule_out_successor(); }

  /// Pops the reader's current entry, which is `record`.
  void pop_record(const FullEntry& record) noexcept;
  /// Call after popping an entry that the application is not told of, or one that it is.
  void pass_event(std::uint32_t lane) noexcept;
  void hold(std::uint32_t lane) noexcept;

  /// The next dataset in `lane` that a dead receiver consumed and may not have used, if any.
  std::optional<std::uint64_t> take_lost(std::uint32_t lane) noexcept;

  /// The application is done with all that it was given.
  [[gnu::noinline]] void settle() noexcept;

 private:
  struct Held {
    bool listed = false;
    std::uint8_t events = 0;
    std::optional<std::uint64_t> first_dataset{};
    // Of the datasets that are after the bookmark.
    std::size_t ring_bytes = 0;
    std::size_t entries = 0;
    std::uint64_t reported_lost = 0;
  };
  struct HeldBlock {
    std::uint32_t lane;
    StorageRef lease;
  };

  bool keep_for_repeat(const FullEntry& record) noexcept;
  Bookmark bookmark_of(std::uint32_t lane) const noexcept;
  void save_unused(std::uint32_t lane) noexcept;
  void forget_lost(std::uint32_t lane) noexcept;
  void save_all_at_once() noexcept;

  SeatReader& reader_;
  const Source& source_;
  std::vector<Held> lanes_;
  std::vector<std::uint32_t> held_;
  std::vector<HeldBlock> blocks_;  // No block may be reused while the bookmark is before it.
  std::vector<EntryBlock> passing_;
};

}  // namespace ringfeed::detail

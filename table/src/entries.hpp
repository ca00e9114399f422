#pragma once

#include <cassert>

#include <ringfeed/table.hpp>

#include "growing_file.hpp"
#include "table_layout.hpp"

namespace ringfeed::detail {

struct EntryKey {
  std::uint64_t hash;
  std::optional<std::string_view> text;
};

struct EntryValue {
  Bytes bytes;
  bool is_message;
};

/// The trees of table_layout.hpp, with bytes for values. Nothing in the file is trusted.
class Entries {
 public:
  Entries(GrowingFile& file, const TablePreamble& preamble) : file_(file), preamble_(preamble) {
    assert(preamble.root_bits <= max_root_bits && preamble.capacity <= max_table_capacity);
  }

  /// Its bytes are still in the file.
  std::optional<EntryValue> find(const EntryKey& key) const;
  void count(bool is_hit) const;
  void uncount_entry() const;
  /// For the only user.
  void clear();

  /// `write` is given room for `size` bytes, unless the key is there or the table is full.
  Table::Put put(const EntryKey& key, std::size_t size, bool is_message,
                 const std::function<void(std::byte*)>& write, bool faults_in = true);

  TableHeader& header() const {
    return *reinterpret_cast<TableHeader*>(file_.at(0, sizeof(TableHeader)));
  }

 private:
  struct Search {
    Link* empty_link = nullptr;  // Where the key would go, if it was not found.
    std::optional<EntryValue> found;
  };

  Search search(const EntryKey& key) const;
  std::optional<std::size_t> take_room(const EntryFields& fields, bool faults_in);
  Tally& tally() const;
  [[noreturn]] void fail_corrupt(const char* what) const;

  GrowingFile& file_;
  TablePreamble preamble_;
};

}  // namespace ringfeed::detail

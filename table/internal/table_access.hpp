#pragma once

#include <ringfeed/table.hpp>

#include "bytes.hpp"
#include "descriptor.hpp"

namespace ringfeed::detail {

class Location;
struct EntryKey;

struct TableAccess {
  static const Descriptor& file(const Table& table);
  /// Of a table that was opened by its name.
  static const std::string& path(const Table& table);
  /// Whether a file has this name, be it in use or not.
  static bool is_there(std::string_view name);
  static bool is_creator(const Table& table);
  /// Where these bytes of a value lie in the file.
  static std::size_t offset_of(const Table& table, const std::byte* bytes);
  /// The two halves of find(), for a user to whom several look-ups are one hit or one miss.
  static std::optional<Table::Value> peek(const Table& table, const Table::Key& key);
  static void count(const Table& table, bool is_hit);
  /// For one that has just been stored, and holds no value of the user's.
  static void uncount_entry(const Table& table);
  /// Removes every entry. No other thread or process may look at the table or its values meanwhile.
  /// After `frees_pages`, it may be written only by system calls.
  static void clear(Table& table, bool frees_pages);

  /// System calls take half as long on pages that this process has not mapped, but a file's writers
  /// then take turns. They are only for an unnamed table, as its headers are not faulted in first.
  enum class Writing { through_mapping, by_system_calls };
  static Table::Put put(Table& table, const Table::Key& key, const DatasetView& value,
                        Writing writing);

  // For the layer itself.
  static EntryKey key_of(const Table::Key& key);
  /// Nothing if no one has the name open.
  static std::optional<Table> open_name(const Location& location, const TableOptions& options);
  /// Copies `built` to the name, or opens what is there by then.
  static Table publish(const Table& built, const Location& location, const TableOptions& options);
};

}  // namespace ringfeed::detail

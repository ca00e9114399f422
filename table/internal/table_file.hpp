// Looking at a table without using it.
#pragma once

#include <string>
#include <string_view>

#include <ringfeed/table.hpp>

#include "descriptor.hpp"

namespace ringfeed::detail {

/// What the file of a named table is called, before the name.
inline constexpr std::string_view table_prefix = "ringfeed-table.";
/// The kind of a table that carries a batch between loaders.
inline constexpr const char* tray_kind = "shared batch";

struct TableSummary {
  std::string kind;
  std::string version;
  TableStats stats;
};

/// Whether a file starts like a table, of whatever version and in whatever state.
bool has_table_magic(const Descriptor& file);
/// By pread() alone. Throws unless it is a table of this layout version; `label` names it there.
TableSummary summarise_table(const Descriptor& file, const std::string& label);

/// Removes a table's name unless someone has it open, and says whether it did.
bool remove_unused_table(const std::string& name);

}  // namespace ringfeed::detail

#pragma once

#include "location.hpp"
#include "table_file.hpp"
#include "table_layout.hpp"

namespace ringfeed::detail {

/// For a new table at `location`. Throws if an option is out of range.
TablePreamble plan_table(const TableOptions& options, const Location& location);
/// Throws unless `file` has a sound one of this layout version.
TablePreamble read_table_preamble(const Descriptor& file, const std::string& label);
/// Throws unless the table has the kind and the version that `options` say.
void require_agreement(const TablePreamble& preamble, const TableOptions& options,
                       const std::string& label);

TableStats stats_of(const TableHeader& header, const TablePreamble& preamble);

}  // namespace ringfeed::detail

// How long a table's name lasts.
//
// Each user has a shared flock() on the file. Such a lock goes to forked children, and lasts until
// the last descriptor and mapping of theirs is gone, however they end. So whoever can lock the file
// exclusively knows that it has no user, and removes the name.
#pragma once

#include "location.hpp"
#include "table_file.hpp"

namespace ringfeed::detail {

inline constexpr Naming table_naming{"table", table_prefix};

/// Returns false while someone is removing its name.
bool become_user(const Descriptor& file);

/// The table under a name, with this process as a user. Nothing if there is none, or if it had no
/// user left: that one is removed, as its values may come from other code.
Descriptor join_name(const Location& location);

/// For one that has closed the table.
void leave_name(const Location& location) noexcept;

}  // namespace ringfeed::detail

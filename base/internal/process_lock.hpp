#pragma once

#include <mutex>

namespace ringfeed::detail {

/// Takes the one mutex over ringfeed's process-wide tables. fork() takes it too, so a child never
/// inherits it locked or a table half changed.
[[nodiscard]] std::unique_lock<std::mutex> lock_process_tables();

}  // namespace ringfeed::detail

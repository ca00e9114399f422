#pragma once

#include <cstddef>
#include <string>

namespace ringfeed::detail {

/// The machine's memory, or the tightest limit of this process's cgroup and its ancestors.
/// `root` goes before /proc and /sys.
std::size_t memory_limit(const std::string& root = "");

/// How many ranks of one job share this machine, as its launcher says.
std::size_t local_ranks();

}  // namespace ringfeed::detail

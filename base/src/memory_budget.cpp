#include "memory_budget.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <limits>

namespace ringfeed::detail {
namespace {

std::size_t tightest_limit(const std::string& mount, std::string group, const char* file) {
  std::size_t tightest = std::numeric_limits<std::size_t>::max();
  for (;; group.erase(group.rfind('/'))) {
    std::size_t limit = 0;
    // No limit reads "max", and a container lacks the folders that its path names.
    if (std::ifstream(mount + group + file) >> limit) tightest = std::min(tightest, limit);
    if (group.find('/') == std::string::npos) return tightest;
  }
}

}  // namespace

std::size_t memory_limit(const std::string& root) {
  auto limit = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string id, controllers, group; std::getline(groups, id, ':') &&
                                           std::getline(groups, controllers, ':') &&
                                           std::getline(groups, group);) {
    if (controllers.empty()) {
      limit = std::min(limit, tightest_limit(root + "/sys/fs/cgroup", group, "/memory.max"));
    } else if (controllers == "memory") {
      limit = std::min(
          limit, tightest_limit(root + "/sys/fs/cgroup/memory", group, "/memory.limit_in_bytes"));
    }
  }
  return limit;
}

std::size_t local_ranks() {
  for (const char* variable :
       {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"}) {
    const char* const value = std::getenv(variable);
    const long ranks = value != nullptr ? std::strtol(value, nullptr, 10) : 0;
    if (ranks > 0) return static_cast<std::size_t>(ranks);
  }
  return 1;
}

}  // namespace ringfeed::detail

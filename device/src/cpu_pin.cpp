#include "cpu_pin.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/file.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>

#include "fail.hpp"

namespace ringfeed::detail {
namespace {

// One cpu_set_t stops at 1,024 CPUs, and the kernel refuses a mask that is too short for it.
using CpuMask = std::array<cpu_set_t, 8>;
constexpr int max_cpus = 8 * sizeof(CpuMask);

bool contains(const std::vector<int>& cpus, int cpu) {
  return std::find(cpus.begin(), cpus.end(), cpu) != cpus.end();
}

}  // namespace

std::vector<int> parse_cpu_list(std::string_view list) {
  std::vector<int> cpus;
  const char* const end = list.data() + list.size();
  for (const char* next = list.data(); next != end; ++next) {
    int first = -1;
    next = std::from_chars(next, end, first).ptr;
    int last = first;
    if (next != end && *next == '-') next = std::from_chars(next + 1, end, last).ptr;
    if (first < 0 || last >= max_cpus) break;
    for (int cpu = first; cpu <= last; ++cpu) cpus.push_back(cpu);
    if (next == end || *next != ',') break;
  }
  return cpus;
}

std::vector<int> allowed_cpus() {
  CpuMask mask{};
  if (sched_getaffinity(0, sizeof mask, mask.data()) != 0)
    fail_system(errno, "read the CPU affinity");
  std::vector<int> cpus;
  for (int cpu = 0; cpu < max_cpus; ++cpu) {
    if (CPU_ISSET_S(static_cast<std::size_t>(cpu), sizeof mask, mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

CpuPin::CpuPin(std::optional<int> wanted, const std::vector<int>& nearby) {
  const std::vector<int> allowed = allowed_cpus();
  if (!wanted) {
    choose(allowed, nearby);
  } else if (contains(allowed, *wanted)) {
    try_claim(*wanted);
    cpu_ = *wanted;
  } else {
    fail(Errc::invalid_argument,
         "the drain cannot be pinned to CPU {}; choose one in this thread's affinity mask, like {}",
         *wanted, allowed.back());
  }
  CpuMask mask{};
  CPU_SET_S(static_cast<std::size_t>(cpu_), sizeof mask, mask.data());
  if (sched_setaffinity(0, sizeof mask, mask.data()) != 0) {
    fail_system(errno, format("pin the drain to CPU {} (set pin to false to do without)", cpu_));
  }
}

CpuPin::~CpuPin() {
  // A forked child may have the descriptor still.
  if (claim_) flock(claim_.get(), LOCK_UN);
}

void CpuPin::choose(std::vector<int> candidates, const std::vector<int>& nearby) {
  // The low CPUs get most interrupts, and whatever else is pinned by hand.
  std::reverse(candidates.begin(), candidates.end());
  std::stable_partition(candidates.begin(), candidates.end(),
                        [&](int cpu) { return contains(nearby, cpu); });
  const auto free =
      std::find_if(candidates.begin(), candidates.end(), [&](int cpu) { return try_claim(cpu); });
  cpu_ = free != candidates.end() ? *free : candidates.front();
}

// A lock on the CPU's folder is seen by other processes, and leaves nothing behind.
bool CpuPin::try_claim(int cpu) {
  const std::string folder = format("/sys/devices/system/cpu/cpu{}", cpu);
  Descriptor claim(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!claim || flock(claim.get(), LOCK_EX | LOCK_NB) != 0) return false;
  claim_ = std::move(claim);
  return true;
}

}  // namespace ringfeed::detail

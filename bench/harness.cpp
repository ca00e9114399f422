#include "harness.hpp"

#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>

namespace bench {
namespace {

const cpu_set_t& allowed_cpus() {
  static const cpu_set_t allowed = [] {
    cpu_set_t cpus;
    require(sched_getaffinity(0, sizeof cpus, &cpus) == 0 && CPU_COUNT(&cpus) >= 2,
            "the benchmarks need two CPUs");
    return cpus;
  }();
  return allowed;
}

void keep_to_cpu(int nth) {
  std::size_t cpu = 0;
  while (!CPU_ISSET(cpu, &allowed_cpus()) || nth-- > 0) ++cpu;
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(cpu, &one);
  sched_setaffinity(0, sizeof one, &one);
}

int rounds() {
  const char* const chosen = std::getenv("RINGFEED_BENCH_ROUNDS");
  return chosen != nullptr ? static_cast<int>(std::max(1L, std::strtol(chosen, nullptr, 10))) : 15;
}

/// Leaves out the mean and its kin, which a few disturbed rounds make meaningless.
class MedianReporter : public benchmark::ConsoleReporter {
 public:
  MedianReporter() : ConsoleReporter(OO_Tabular) {}

  void ReportRuns(const std::vector<Run>& runs) override {
    std::vector<Run> shown = runs;
    std::erase_if(shown, [](const Run& run) {
      return run.aggregate_name == "mean" || run.aggregate_name == "stddev" ||
             run.aggregate_name == "cv";
    });
    ConsoleReporter::ReportRuns(shown);
  }
};

}  // namespace

void require(bool condition, const char* otherwise) {
  if (condition) return;
  std::fprintf(stderr, "ringfeed_bench: %s\n", otherwise);
  _exit(1);
}

Peer::Peer(const std::function<void()>& body) {
  keep_to_cpu(0);
  pid_ = fork();
  require(pid_ >= 0, "cannot fork");
  if (pid_ != 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  keep_to_cpu(1);
  body();
  _exit(0);
}

Peer::~Peer() {
  int status = 0;
  require(waitpid(pid_, &status, 0) == pid_ && status == 0, "the other process failed");
  sched_setaffinity(0, sizeof(cpu_set_t), &allowed_cpus());
}

SharedMemory::SharedMemory(std::size_t size) {
  void* const memory =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  require(memory != MAP_FAILED, "there is too little memory");
  bytes_ = {static_cast<std::byte*>(memory), size};
}

SharedMemory::~SharedMemory() { munmap(bytes_.data(), bytes_.size()); }

std::uint64_t sum_words(std::span<const std::byte> bytes) {
  std::uint64_t sum = 0;
  for (std::size_t offset = 0; offset < bytes.size(); offset += sizeof sum) {
    std::uint64_t word = 0;
    std::memcpy(&word, bytes.data() + offset, sizeof word);
    sum += word;
  }
  return sum;
}

void compare(benchmark::State& state, const std::vector<Contender>& contenders) {
  static std::size_t round = 0;
  std::vector<double> rates(contenders.size());
  while (state.KeepRunning()) {
    for (std::size_t turn = 0; turn < contenders.size(); ++turn) {
      const std::size_t index = (round + turn) % contenders.size();
      rates[index] = contenders[index].rate();
    }
    ++round;
  }
  for (std::size_t index = 0; index < contenders.size(); ++index) {
    state.counters[contenders[index].name] = rates[index];
    if (index != 0) state.counters["x " + contenders[index].name] = rates[0] / rates[index];
  }
}

void in_rounds(benchmark::internal::Benchmark* benchmark) {
  using Values = const std::vector<double>&;
  benchmark->Iterations(1)
      ->Repetitions(rounds())
      ->DisplayAggregatesOnly()
      ->Unit(benchmark::kMillisecond)
      ->ComputeStatistics("min",
                          [](Values all) { return *std::min_element(all.begin(), all.end()); })
      ->ComputeStatistics("max",
                          [](Values all) { return *std::max_element(all.begin(), all.end()); });
}

}  // namespace bench

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  bench::MedianReporter reporter;
  return benchmark::RunSpecifiedBenchmarks(&reporter) > 0 ? 0 : 1;
}

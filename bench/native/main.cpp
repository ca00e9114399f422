// The C++ benchmarks, on Google Benchmark. A case is named TABLE/ROW/CONTENDER, or micro/PART.
//
//   ringfeed_bench --benchmark_filter='throughput/4 KiB/' --benchmark_repetitions=9
//                  --benchmark_enable_random_interleaving
#include <benchmark/benchmark.h>

#include <iostream>

#include "cases.hpp"

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  try {
    bench::add_versions();
    bench::add_trials();
  } catch (const std::exception& error) {
    std::cerr << "ringfeed_bench: " << error.what() << '\n';
    return 2;
  }
  return benchmark::RunSpecifiedBenchmarks() != 0 ? 0 : 2;
}

ringfeed_find_header(RINGFEED_BENCHMARK_INCLUDE benchmark/benchmark.h libbenchmark-dev)
find_library(RINGFEED_BENCHMARK_LIBRARY benchmark REQUIRED)

add_executable(ringfeed_bench drain.cpp harness.cpp idle.cpp records.cpp tensors.cpp trace.cpp)
ringfeed_use_internals(ringfeed_bench base)
target_include_directories(ringfeed_bench SYSTEM PRIVATE
  ${RINGFEED_BENCHMARK_INCLUDE} ${RINGFEED_BOOST_INCLUDE})
target_link_libraries(ringfeed_bench PRIVATE ringfeed::ringfeed ${RINGFEED_BENCHMARK_LIBRARY} rt)
ringfeed_set_options(ringfeed_bench)

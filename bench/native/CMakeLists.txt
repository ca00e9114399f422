find_path(RINGFEED_BENCHMARK_INCLUDE benchmark/benchmark.h)
find_library(RINGFEED_BENCHMARK_LIBRARY benchmark)
if(NOT RINGFEED_BENCHMARK_INCLUDE OR NOT RINGFEED_BENCHMARK_LIBRARY)
  message(WARNING "ringfeed_bench is left out, as it needs Google Benchmark (libbenchmark-dev).")
  return()
endif()

add_executable(ringfeed_bench
  cases.cpp devices.cpp harness.cpp limits.cpp main.cpp micro.cpp parties.cpp payload.cpp)
target_compile_definitions(ringfeed_bench PRIVATE
  RINGFEED_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
target_include_directories(ringfeed_bench SYSTEM PRIVATE
  ${RINGFEED_BENCHMARK_INCLUDE} ${RINGFEED_BOOST_INCLUDE} ${RINGFEED_QUEUE_INCLUDE})
target_link_libraries(ringfeed_bench PRIVATE ringfeed::ringfeed ${RINGFEED_BENCHMARK_LIBRARY} rt)
ringfeed_set_options(ringfeed_bench)

# `make bench` installs these two. Without them, their cases are left out.
find_package(iceoryx_binding_c QUIET)
find_library(RINGFEED_ZEROMQ_LIBRARY zmq)
if(iceoryx_binding_c_FOUND AND RINGFEED_ZEROMQ_LIBRARY)
  target_compile_definitions(ringfeed_bench PRIVATE
    WITH_LINKED_PEERS ICEORYX_VERSION="${iceoryx_binding_c_VERSION}")
  target_link_libraries(ringfeed_bench PRIVATE
    iceoryx_binding_c::iceoryx_binding_c ${RINGFEED_ZEROMQ_LIBRARY})
endif()

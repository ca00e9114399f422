add_executable(ringfeed_trial devices.cpp limits.cpp main.cpp parties.cpp payload.cpp)
target_compile_definitions(ringfeed_trial PRIVATE
  RINGFEED_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
target_include_directories(ringfeed_trial SYSTEM PRIVATE
  ${RINGFEED_BOOST_INCLUDE} ${RINGFEED_QUEUE_INCLUDE})
target_link_libraries(ringfeed_trial PRIVATE ringfeed::ringfeed rt)
ringfeed_set_options(ringfeed_trial)

# `make bench` installs these two. Without them, the device benchmarks still build.
find_package(iceoryx_binding_c QUIET)
find_library(RINGFEED_ZEROMQ_LIBRARY zmq)
if(iceoryx_binding_c_FOUND AND RINGFEED_ZEROMQ_LIBRARY)
  target_compile_definitions(ringfeed_trial PRIVATE
    WITH_LINKED_PEERS ICEORYX_VERSION="${iceoryx_binding_c_VERSION}")
  target_link_libraries(ringfeed_trial PRIVATE
    iceoryx_binding_c::iceoryx_binding_c ${RINGFEED_ZEROMQ_LIBRARY})
endif()

add_executable(cpp_peer cpp_peer.cpp)
target_compile_options(cpp_peer PRIVATE -O0)
target_link_libraries(cpp_peer PRIVATE ringfeed::channel)
ringfeed_set_options(cpp_peer)

ringfeed_add_layer(base SOURCES byte_locks.cpp chore.cpp emulated_locks.cpp
  copy.cpp fail.cpp origin.cpp process_lock.cpp size.cpp text.cpp trace.cpp)
target_link_libraries(ringfeed_base PUBLIC Threads::Threads)

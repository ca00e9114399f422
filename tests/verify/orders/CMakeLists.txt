ringfeed_find_header(RINGFEED_RELACY_INCLUDE relacy/relacy.hpp relacy-dev)

# Relacy is written in an older C++.
add_library(orders_model OBJECT model.cpp)
set_target_properties(orders_model PROPERTIES CXX_STANDARD 11)
target_include_directories(orders_model SYSTEM PRIVATE ${RINGFEED_RELACY_INCLUDE})
target_compile_options(orders_model PRIVATE -O1 -fno-inline-functions -w -U_FORTIFY_SOURCE)

# The ring's and the table's own sources, instrumented. No sanitizer is linked: hooks.cpp takes its calls.
get_target_property(ring_sources ringfeed_ring SOURCES)
list(TRANSFORM ring_sources PREPEND ${PROJECT_SOURCE_DIR}/ring/)
add_library(orders_subject OBJECT cases.cpp ${ring_sources} ${PROJECT_SOURCE_DIR}/base/src/bell.cpp
  ${PROJECT_SOURCE_DIR}/table/src/entries.cpp ${PROJECT_SOURCE_DIR}/table/src/growing_file.cpp)
ringfeed_set_options(orders_subject)
ringfeed_look_inside(orders_subject base codec ring table)
target_include_directories(orders_subject PRIVATE ${PROJECT_SOURCE_DIR}/ring/include
  ${PROJECT_SOURCE_DIR}/table/include)
target_compile_options(orders_subject PRIVATE -O1 -fsanitize=thread -U__SANITIZE_THREAD__ -Wno-tsan)
target_link_libraries(orders_subject PUBLIC ringfeed_codec)

add_executable(orders hooks.cpp)
ringfeed_set_options(orders)
target_link_libraries(orders PRIVATE orders_model orders_subject)
target_link_options(orders PRIVATE LINKER:--wrap=syscall,--wrap=clock_gettime,--wrap=sched_getcpu)

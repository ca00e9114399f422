add_library(test_support STATIC support/main.cpp support/process.cpp support/sandbox.cpp)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(test_support SYSTEM PUBLIC ${RINGFEED_DOCTEST_INCLUDE})
target_compile_definitions(test_support PUBLIC
  DOCTEST_CONFIG_SUPER_FAST_ASSERTS DOCTEST_CONFIG_USE_STD_HEADERS)
# The library is what is tested as optimised; the tests themselves need only compile quickly.
target_compile_options(test_support PUBLIC $<$<CONFIG:Release>:-Og>)
target_link_libraries(test_support PUBLIC ringfeed_base)
ringfeed_set_options(test_support)
if(CMAKE_CXX_COMPILER_ID STREQUAL Clang AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 22)
  # doctest would number its cases by their lines, which repeat in one translation unit.
  target_compile_definitions(test_support PUBLIC DOCTEST_COUNTER=__COUNTER__)
  target_compile_options(test_support PUBLIC -Wno-c2y-extensions)
endif()

# Tests may look into a layer's src/ too.
function(ringfeed_look_inside target)
  ringfeed_use_internals(${target} ${ARGN})
  foreach(layer IN LISTS ARGN)
    target_include_directories(${target} PRIVATE ${ringfeed_SOURCE_DIR}/${layer}/src)
  endforeach()
endfunction()

function(ringfeed_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "USES;SOURCES")
  add_executable(${name} ${test_SOURCES})
  ringfeed_set_options(${name})
  ringfeed_look_inside(${name} ${test_USES})
  list(TRANSFORM test_USES PREPEND ringfeed_)
  target_link_libraries(${name} PRIVATE test_support ${test_USES})
endfunction()

# With CASES, the command is a doctest program.
function(ringfeed_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "SERIAL" "LABEL" "CASES;COMMAND;ENVIRONMENT")
  list(APPEND test_ENVIRONMENT
    "TSAN_OPTIONS=halt_on_error=1 suppressions=${PROJECT_SOURCE_DIR}/tests/support/tsan.supp")
  set(properties SKIP_RETURN_CODE 77 RUN_SERIAL ${test_SERIAL})
  if(test_SERIAL)
    set(test_LABEL serial)  # scripts/test runs these before it starts pytest.
  endif()
  if(test_LABEL)
    list(APPEND properties LABELS ${test_LABEL})
  endif()
  if(NOT test_CASES)
    add_test(NAME ${name} COMMAND ${test_COMMAND})
    set_tests_properties(${name} PROPERTIES ${properties} ENVIRONMENT "${test_ENVIRONMENT}")
    return()
  endif()
  list(POP_FRONT test_CASES program)
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${name}_cases.cmake)
  set(command env ${test_ENVIRONMENT} $<TARGET_FILE:${program}> ${test_CASES})
  file(GENERATE OUTPUT ${script} CONTENT
    "include([[${PROJECT_SOURCE_DIR}/tests/support/add_cases.cmake]])
     add_cases(${name} [[${command}]] [[${properties}]])")
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${script})
endfunction()

ringfeed_test_program(base_test USES base SOURCES base/base_test.cpp base/copy_test.cpp)
ringfeed_test(base CASES base_test)

ringfeed_test_program(codec_test USES base codec
  SOURCES codec/codec_test.cpp codec/malformed_test.cpp codec/slices_test.cpp
          codec/structure_test.cpp)
ringfeed_test(codec CASES codec_test)

ringfeed_test_program(ring_test USES base ring
  SOURCES ring/blocks_test.cpp ring/corruption_test.cpp ring/liveness_test.cpp ring/names_test.cpp
          ring/records_test.cpp ring/seats_test.cpp ring/surroundings_test.cpp ring/waiting_test.cpp)
ringfeed_test(ring CASES ring_test)

ringfeed_test_program(table_test USES base codec table SOURCES table/table_test.cpp)
ringfeed_test(table CASES table_test)

ringfeed_test_program(channel_test USES base codec ring channel
  SOURCES channel/datasets_test.cpp channel/drafts_test.cpp channel/endings_test.cpp
          channel/faulty_sender_test.cpp channel/keeping_test.cpp channel/merging_test.cpp channel/ownership_test.cpp
          channel/newcomers_test.cpp channel/polling_test.cpp channel/queue_test.cpp
          channel/repeats_test.cpp channel/restart_test.cpp
          channel/slices_test.cpp channel/stream_test.cpp channel/stress_test.cpp
          channel/surroundings_test.cpp)
if(CMAKE_CXX_FLAGS_DEBUG MATCHES "sanitize=thread")
  # The rest work across processes, where ThreadSanitizer is blind, and would take it minutes.
  set(threaded_only --source-file=*drafts*,*keeping*,*polling*,*queue*,*stress*)
endif()
ringfeed_test(channel CASES channel_test ${threaded_only})

add_subdirectory(device)
add_subdirectory(dataflow)
if(RINGFEED_BUILD_CAPI)
  add_subdirectory(capi)
endif()
if(RINGFEED_BUILD_TOOLS)
  add_subdirectory(tools)
endif()

# scripts/verify sets this, in build folders of its own.
set(RINGFEED_VERIFY "" CACHE STRING "A check with a build of its own: orders or fuzz")
if(RINGFEED_VERIFY)
  add_subdirectory(verify/${RINGFEED_VERIFY})
endif()

# These run what users build, so once is enough: the sanitizer builds leave them out.
if(RINGFEED_BUILD_EXAMPLES)
  add_subdirectory(docs)
  add_subdirectory(verify)
  ringfeed_test(demo COMMAND ringfeed_demo --epochs 1 --device host)
  ringfeed_test(demo_cuda_stand_in COMMAND ringfeed_demo --epochs 1 --producers 5 --batch-size 999
    ENVIRONMENT LD_LIBRARY_PATH=$<TARGET_FILE_DIR:fake_cuda>)
  foreach(way find_package FetchContent)
    ringfeed_test(${way} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package/use-from-outside ${way}
      ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR} ${CMAKE_CURRENT_BINARY_DIR}/docs
      ENVIRONMENT CXX=${CMAKE_CXX_COMPILER} CMAKE_GENERATOR=${CMAKE_GENERATOR})
  endforeach()
endif()

# Writes each fenced block of `language` in `page` to <page>_<n>.<language> in the build folder, and
# lists those names in `result`.
function(extract_examples page language result)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page})
  cmake_path(GET page STEM stem)
  file(READ ${page} text)
  set(names)
  set(number 0)
  while(text MATCHES "\n```${language}\n([^`]*)```(.*)")
    set(code "${CMAKE_MATCH_1}")
    set(text "${CMAKE_MATCH_2}")
    math(EXPR number "${number} + 1")
    file(GENERATE OUTPUT ${stem}_${number}.${language} CONTENT "${code}")
    list(APPEND names ${stem}_${number})
  endwhile()
  set(${result} ${names} PARENT_SCOPE)
endfunction()

# Every C++ block in the docs is a whole program that exits with 0.
file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
foreach(page IN LISTS pages)
  extract_examples(${page} cmake for_the_package_tests)
  extract_examples(${page} cpp examples)
  foreach(example IN LISTS examples)
    add_executable(example_${example} ${CMAKE_CURRENT_BINARY_DIR}/${example}.cpp)
    target_link_libraries(example_${example} PRIVATE ringfeed::ringfeed)
    target_compile_options(example_${example} PRIVATE -O0 -UNDEBUG)
    set_target_properties(example_${example} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
    ringfeed_set_options(example_${example})
    ringfeed_test(docs_${example} COMMAND example_${example})
  endforeach()
endforeach()

# Every public header opens with an example, which must compile.
file(GLOB headers CONFIGURE_DEPENDS
  ${PROJECT_SOURCE_DIR}/*/include/ringfeed/*.hpp ${PROJECT_SOURCE_DIR}/capi/include/acl/*.h
  ${PROJECT_SOURCE_DIR}/capi/include/acl/*/*.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${headers})
foreach(header IN LISTS headers)
  file(READ ${header} text LIMIT 600)
  if(NOT text MATCHES "^/[/*] [^#]*\n(//| \\*)(\n((//| \\*)     [^\n]+\n)+)")
    message(SEND_ERROR "${header} must open with what it is for, and an example")
  endif()
  string(REGEX REPLACE "\n(//| \\*)" "\n" code "${CMAKE_MATCH_2}")
  cmake_path(GET header STEM stem)
  string(APPEND header_examples "void example_of_${stem}() {${code}}\n")
endforeach()
configure_file(header_examples.cpp.in header_examples.cpp @ONLY)
add_library(header_examples OBJECT ${CMAKE_CURRENT_BINARY_DIR}/header_examples.cpp)
target_include_directories(header_examples PRIVATE ${PROJECT_SOURCE_DIR}/capi/include)
target_link_libraries(header_examples PRIVATE ringfeed::ringfeed)
target_compile_options(header_examples PRIVATE -O0 -UNDEBUG)
set_target_properties(header_examples PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

# The back end that docs/devices.md shows must pass the suite as that page says.
add_library(example_back_end MODULE ${CMAKE_CURRENT_BINARY_DIR}/devices_4.cpp)
target_link_libraries(example_back_end PRIVATE ringfeed::ringfeed)
target_compile_options(example_back_end PRIVATE -O0)
set_target_properties(example_back_end PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
ringfeed_test(device_from_outside CASES conformance_test
  ENVIRONMENT RINGFEED_TEST_DEVICE=$<TARGET_FILE:example_back_end>)

if(TARGET ringfeed_acltdt AND RINGFEED_INSTALL)
  extract_examples(${PROJECT_SOURCE_DIR}/docs/acltdt.md c example)
  ringfeed_test(docs_${example} COMMAND ${PROJECT_SOURCE_DIR}/tests/capi/build-installed
    ${PROJECT_BINARY_DIR} ${CMAKE_CURRENT_BINARY_DIR}/${example}.c ${CMAKE_INSTALL_LIBDIR}
    ENVIRONMENT CC=${CMAKE_C_COMPILER})
endif()

# The checks of docs/guarantees.md. The tests here are samples; scripts/verify runs the whole.

function(verify_program name)
  add_executable(${name} ${ARGN} ../support/process.cpp)
  target_include_directories(${name} PRIVATE ..)
  target_include_directories(${name} SYSTEM PRIVATE ${RINGFEED_DOCTEST_INCLUDE})
  target_compile_definitions(${name} PRIVATE DOCTEST_CONFIG_DISABLE)
  target_compile_options(${name} PRIVATE -O1)
  ringfeed_set_options(${name})
  ringfeed_use_internals(${name} base ring)
  target_link_libraries(${name} PRIVATE ringfeed_channel)
endfunction()

verify_program(soak soak.cpp)
ringfeed_test(soak_sample COMMAND soak all 4 100000)

# The checks of docs/guarantees.md. The tests here are samples; scripts/verify runs the whole.

function(verify_program name)
  add_executable(${name} ${ARGN} ../support/process.cpp)
  target_include_directories(${name} PRIVATE ..)
  target_include_directories(${name} SYSTEM PRIVATE ${RINGFEED_DOCTEST_INCLUDE})
  target_compile_definitions(${name} PRIVATE DOCTEST_CONFIG_DISABLE)
  target_compile_options(${name} PRIVATE -O1)
  ringfeed_set_options(${name})
  ringfeed_look_inside(${name} base ring channel)
  target_link_libraries(${name} PRIVATE ringfeed_channel ringfeed_table)
endfunction()

verify_program(soak soak.cpp)
ringfeed_test(soak_sample COMMAND soak all 4 100000)

if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  verify_program(sweep sweep.cpp queue_trial.cpp receiver_trial.cpp seat_trial.cpp sender_trial.cpp
    stream_trial.cpp table_trial.cpp tracee.cpp)
  target_link_options(sweep PRIVATE LINKER:-z,now)  # Or the linker's own work would be swept.
  ringfeed_test(sweep_sample COMMAND sweep --sample 16)
endif()

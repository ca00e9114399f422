set(layers base codec ring channel device dataflow)

ringfeed_test_program(dataflow_test USES ${layers}
  SOURCES launch_parameters_test.cpp pump_test.cpp stacks_test.cpp)
target_link_libraries(dataflow_test PRIVATE fake_cuda)
ringfeed_test(dataflow CASES dataflow_test)

# One program has all that builds a kernel.
if(TARGET opencl_test)
  target_sources(opencl_test PRIVATE ${CMAKE_CURRENT_SOURCE_DIR}/opencl_launch_test.cpp)
  target_link_libraries(opencl_test PRIVATE ringfeed_dataflow)
endif()

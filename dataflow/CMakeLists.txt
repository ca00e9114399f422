ringfeed_add_layer(dataflow USES base codec ring channel device
  SOURCES launch_parameters.cpp pump.cpp pump_channels.cpp registry.cpp stacks.cpp)

# The target that users link is made after the layers.
cmake_language(DEFER DIRECTORY ${PROJECT_SOURCE_DIR}
  CALL target_link_libraries ringfeed INTERFACE ringfeed_dataflow)

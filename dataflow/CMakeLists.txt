ringfeed_add_layer(dataflow USES base codec channel device
  SOURCES launch_parameters.cpp pump.cpp pump_channels.cpp registry.cpp stacks.cpp)
target_link_libraries(ringfeed_dataflow PUBLIC ringfeed_table)  # For ringfeed.hpp.

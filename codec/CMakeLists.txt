ringfeed_add_layer(codec USES base
  SOURCES decode.cpp dtype.cpp encode.cpp item_reader.cpp item_writer.cpp slice_tracker.cpp
          strings.cpp structure.cpp structure_check.cpp tensor_view.cpp)

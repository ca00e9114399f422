ringfeed_add_layer(codec USES base
  SOURCES assembly.cpp decode.cpp dtype.cpp encode.cpp item_reader.cpp item_writer.cpp
          strings.cpp structure.cpp structure_check.cpp tensor_view.cpp)

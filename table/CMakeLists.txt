ringfeed_add_layer(table USES base codec
  SOURCES build_once.cpp entries.cpp growing_file.cpp table.cpp table_file.cpp table_name.cpp)

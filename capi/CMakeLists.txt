set(header_directory ${CMAKE_INSTALL_INCLUDEDIR}/ringfeed/acltdt)

add_library(ringfeed_acltdt SHARED src/boundary.cpp src/channels.cpp src/datasets.cpp
  src/messages.cpp src/queue.cpp src/queue_file.cpp)
add_library(ringfeed::acltdt ALIAS ringfeed_acltdt)
set_target_properties(ringfeed_acltdt PROPERTIES EXPORT_NAME acltdt SOVERSION 1
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_include_directories(ringfeed_acltdt PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${header_directory}>)
target_link_libraries(ringfeed_acltdt PRIVATE ringfeed_codec)
# Only the C functions are exported. It registers fork handlers, so it is never unloaded.
target_link_options(ringfeed_acltdt PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:-z,nodelete)
ringfeed_set_options(ringfeed_acltdt)
ringfeed_use_internals(ringfeed_acltdt base)

if(RINGFEED_INSTALL)
  install(TARGETS ringfeed_acltdt EXPORT ringfeed COMPONENT acltdt)
  install(DIRECTORY include/ DESTINATION ${header_directory} COMPONENT acltdt)
endif()

include(CMakePackageConfigHelpers)

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/ringfeed)
install(TARGETS ringfeed EXPORT ringfeed)
install(EXPORT ringfeed NAMESPACE ringfeed:: FILE ringfeed-targets.cmake
  DESTINATION ${package_directory})
# For a project that includes ringfeed, and exports targets of its own from its build folder.
export(EXPORT ringfeed NAMESPACE ringfeed:: FILE ringfeed-targets.cmake)
configure_file(cmake/ringfeed-config.cmake ringfeed-config.cmake COPYONLY)
# A program written against a release keeps working in every later one.
write_basic_package_version_file(ringfeed-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/ringfeed-config.cmake ${PROJECT_BINARY_DIR}/ringfeed-config-version.cmake
  DESTINATION ${package_directory})

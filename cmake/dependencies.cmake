# Every library that the build uses, with the version that is downloaded if it is not installed. Those
# of the C++ library are headers alone, so what is installed needs none of them.
include(${CMAKE_CURRENT_LIST_DIR}/fetch.cmake)
find_package(Threads REQUIRED)

ringfeed_find_header(RINGFEED_BOOST_INCLUDE boost/interprocess/mapped_region.hpp libboost-dev
  FOLDER boost-1.89.0 TAKE boost INCLUDE .
  URL https://github.com/boostorg/boost/releases/download/boost-1.89.0/boost-1.89.0-b2-nodocs.tar.xz
  SHA256 875cc413afa6b86922b6df3b2ad23dec4511c8a741753e57c1129e7fa753d700)
ringfeed_find_header(RINGFEED_FMT_INCLUDE fmt/format.h libfmt-dev
  FOLDER fmt-12.2.0 TAKE include INCLUDE include
  URL https://github.com/fmtlib/fmt/archive/refs/tags/12.2.0.tar.gz
  SHA256 8b852bb5aa6e7d8564f9e81394055395dd1d1936d38dfd3a17792a02bebd7af0)
ringfeed_find_header(RINGFEED_QUEUE_INCLUDE concurrentqueue.h libconcurrentqueue-dev
  FOLDER concurrentqueue-1.0.5 TAKE concurrentqueue.h INCLUDE .
  URL https://github.com/cameron314/concurrentqueue/archive/refs/tags/v1.0.5.tar.gz
  SHA256 4d6368a27492d86011fde5ca0cf386dce7c49cd425aa3d9b063ca6ec373a6ef3
  SUFFIXES concurrentqueue concurrentqueue/moodycamel moodycamel)

if(RINGFEED_BUILD_TOOLS OR RINGFEED_BUILD_EXAMPLES)
  ringfeed_find_header(RINGFEED_CLI11_INCLUDE CLI/CLI.hpp libcli11-dev
    FOLDER CLI11-2.7.2 TAKE include INCLUDE include
    URL https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.7.2.tar.gz
    SHA256 46eef3101da70852ec7af026e09d485ccee81813331c8c6052d39344443b83da)
endif()

if(RINGFEED_BUILD_TESTS)
  ringfeed_find_header(RINGFEED_DOCTEST_INCLUDE doctest/doctest.h doctest-dev
    FOLDER doctest-2.5.2 TAKE doctest INCLUDE .
    URL https://github.com/doctest/doctest/archive/refs/tags/v2.5.2.tar.gz
    SHA256 9189960c2bbbc4f3382ce0773b2bb5f13e3afd8fed47f55f193e11e85a4f9854)
endif()

if(RINGFEED_BUILD_TOOLS)
  ringfeed_find_header(RINGFEED_JSON_INCLUDE nlohmann/json.hpp nlohmann-json3-dev
    FOLDER json-3.11.3 TAKE include INCLUDE include
    URL https://github.com/nlohmann/json/archive/refs/tags/v3.11.3.tar.gz
    SHA256 0d8ef5af7f9794e3263480193c491549b2ba6cc74bb018906202ada498a79406)

  # minizip, for .npz files. zlib's archive has it too.
  if(RINGFEED_PORTABLE)
    set(CMAKE_FIND_LIBRARY_SUFFIXES .a)
  endif()
  find_path(RINGFEED_MINIZIP_INCLUDE unzip.h PATH_SUFFIXES minizip)
  find_library(RINGFEED_MINIZIP_LIBRARY minizip)
  find_package(ZLIB QUIET)
  if(RINGFEED_MINIZIP_INCLUDE AND RINGFEED_MINIZIP_LIBRARY AND ZLIB_FOUND)
    add_library(ringfeed_zip INTERFACE)
    target_include_directories(ringfeed_zip SYSTEM INTERFACE ${RINGFEED_MINIZIP_INCLUDE})
    target_link_libraries(ringfeed_zip INTERFACE ${RINGFEED_MINIZIP_LIBRARY} ZLIB::ZLIB)
  else()
    ringfeed_fetch(zlib FOLDER zlib-1.3.1 TAKE *.c *.h
      URL https://github.com/madler/zlib/archive/refs/tags/v1.3.1.tar.gz
      SHA256 17e88863f3600672ab49182f217281b6fc4d3c762bde361935e436a95214d05c
      OTHERWISE "On Debian or Ubuntu, run `apt-get install libminizip-dev`.")
    set(zip_sources adler32 crc32 deflate inffast inflate inftrees trees zutil
      contrib/minizip/ioapi contrib/minizip/unzip contrib/minizip/zip)
    list(TRANSFORM zip_sources REPLACE ".+" "${zlib}/\\0.c")
    add_library(ringfeed_zip STATIC ${zip_sources})
    target_include_directories(ringfeed_zip SYSTEM PUBLIC ${zlib} ${zlib}/contrib/minizip)
    target_compile_options(ringfeed_zip PRIVATE -w)
    set_target_properties(ringfeed_zip PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  endif()
endif()

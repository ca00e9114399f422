# The library's dependencies are headers alone, so what is installed needs none of them.
find_package(Threads REQUIRED)

# Sets `variable` to the directory that holds `header`, or says which package has it.
function(ringfeed_find_header variable header debian_package)
  find_path(${variable} ${header} PATH_SUFFIXES ${ARGN})
  if(NOT ${variable})
    # Not fatal at once, so that one run names all that are missing.
    message(SEND_ERROR "ringfeed needs <${header}>. On Debian or Ubuntu, run "
      "`apt-get install ${debian_package}`; elsewhere, set ${variable} to its directory.")
  endif()
endfunction()

ringfeed_find_header(RINGFEED_BOOST_INCLUDE boost/interprocess/mapped_region.hpp libboost-dev)
ringfeed_find_header(RINGFEED_FMT_INCLUDE fmt/format.h libfmt-dev)
ringfeed_find_header(RINGFEED_QUEUE_INCLUDE concurrentqueue.h libconcurrentqueue-dev
  concurrentqueue concurrentqueue/moodycamel moodycamel)

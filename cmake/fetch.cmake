# Uses a library that is installed, and downloads one that is not. None is added as a subproject, so
# none of their targets, options or install rules reach a project that includes ringfeed.
set(RINGFEED_DOWNLOADS "$ENV{RINGFEED_DOWNLOADS}" CACHE PATH
  "A folder that keeps the downloaded archives, or that has them already")
option(RINGFEED_FETCH "Download the libraries that are not installed" ON)

# Sets `variable` to where the archive's top folder is unpacked, or to nothing after an error. The
# folder's name is the archive's, which has the version. Only the paths in TAKE are unpacked.
function(ringfeed_fetch variable)
  cmake_parse_arguments(PARSE_ARGV 1 "" "" "FOLDER;URL;SHA256;OTHERWISE" "TAKE")
  set(${variable} "" PARENT_SCOPE)
  set(fetched ${PROJECT_BINARY_DIR}/fetched)
  set(stamp ${fetched}/${_FOLDER}/${_SHA256})
  if(NOT EXISTS ${stamp})
    string(REGEX MATCH "[.]tar[.][a-z]+$" extension ${_URL})
    set(archive ${fetched}/${_FOLDER}${extension})
    if(RINGFEED_DOWNLOADS)
      set(archive ${RINGFEED_DOWNLOADS}/${_FOLDER}${extension})
    endif()

    set(file ${archive})
    set(problem)
    if(NOT EXISTS ${archive} AND NOT RINGFEED_FETCH)
      set(problem "RINGFEED_FETCH is off")
    elseif(NOT EXISTS ${archive})
      message(STATUS "Downloading ${_URL}")
      string(RANDOM unique)
      set(file ${archive}.${unique})
      file(DOWNLOAD ${_URL} ${file} TLS_VERIFY ON INACTIVITY_TIMEOUT 60 STATUS status)
      list(POP_FRONT status failed)
      if(failed)
        set(problem "the download failed: ${status}")
      endif()
    endif()
    if(NOT problem)
      file(SHA256 ${file} hash)
      if(NOT hash STREQUAL _SHA256)
        set(problem "its archive has the SHA-256 ${hash}, and not ${_SHA256}")
      endif()
    endif()
    if(problem)
      if(NOT file STREQUAL archive)
        file(REMOVE ${file})
      endif()
      # Not fatal at once, so that one run names all that are missing.
      message(SEND_ERROR "ringfeed needs ${_FOLDER}, but ${problem}. ${_OTHERWISE} Or save ${_URL} as "
        "${_FOLDER}${extension} in a folder, and set RINGFEED_DOWNLOADS to that.")
      return()
    endif()

    file(RENAME ${file} ${archive})
    list(TRANSFORM _TAKE PREPEND ${_FOLDER}/)
    file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${fetched} PATTERNS ${_TAKE})
    file(TOUCH ${stamp})
  endif()
  set(${variable} ${fetched}/${_FOLDER} PARENT_SCOPE)
endfunction()

# Sets `variable` to the directory that holds `header`. If none does, it is INCLUDE in the archive
# that the other arguments give to ringfeed_fetch, if there is one.
function(ringfeed_find_header variable header debian_package)
  cmake_parse_arguments(PARSE_ARGV 3 "" "" "INCLUDE" "SUFFIXES")
  find_path(${variable} ${header} PATH_SUFFIXES ${_SUFFIXES})
  if(${variable})
    return()
  endif()
  string(CONCAT otherwise "On Debian or Ubuntu, run `apt-get install ${debian_package}`. Elsewhere, "
    "set ${variable} to the directory of <${header}>.")
  if(NOT _UNPARSED_ARGUMENTS)
    message(SEND_ERROR "ringfeed needs <${header}>. ${otherwise}")
    return()
  endif()
  ringfeed_fetch(folder ${_UNPARSED_ARGUMENTS} OTHERWISE ${otherwise})
  # Not cached, or it would outlast a change of the version.
  set(${variable} ${folder}/${_INCLUDE} PARENT_SCOPE)
endfunction()

# Fails if a file of the product includes another by a path that climbs, unless that goes from a
# layer's internal/ to its own src/.
foreach(folder base codec ring table channel device dataflow capi tools python)
  file(GLOB_RECURSE files ${folder}/*.cpp ${folder}/*.hpp)
  foreach(file IN LISTS files)
    file(STRINGS ${file} includes REGEX "^ *# *include *[<\"](/|.*[.][.]/)")
    if(file MATCHES "/${folder}/internal/[^/]+$")
      list(FILTER includes EXCLUDE REGEX "\"[.][.]/src/[a-z_]+[.]hpp\"")
    endif()
    if(includes)
      message(FATAL_ERROR "${file} has ${includes}; use what that layer offers in internal/")
    endif()
  endforeach()
endforeach()

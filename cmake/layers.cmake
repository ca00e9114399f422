# Skylake and its kin decode a jump slowly if it touches a 32-byte boundary. Without this, where the
# linker happens to put the quick paths decides a fifth of their speed.
include(CheckCXXCompilerFlag)
set(ringfeed_aligned_jumps -Wa,-mbranches-within-32B-boundaries)
check_cxx_compiler_flag(${ringfeed_aligned_jumps} RINGFEED_CAN_ALIGN_JUMPS)

# What every target of ours is compiled with. None of it reaches a user's code.
function(ringfeed_set_options target)
  target_include_directories(${target} SYSTEM PRIVATE ${RINGFEED_FMT_INCLUDE} ${RINGFEED_BOOST_INCLUDE})
  target_compile_definitions(${target} PRIVATE FMT_HEADER_ONLY)
  # One translation unit builds and lints in half the time, and lets the hot paths inline.
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  if(RINGFEED_CAN_ALIGN_JUMPS)
    target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:${ringfeed_aligned_jumps}>)
  endif()
  if(RINGFEED_STRICT)
    target_compile_options(${target} PRIVATE -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror)
  endif()
endfunction()

# Lets `target` include what these layers offer in internal/.
function(ringfeed_use_internals target)
  foreach(layer IN LISTS ARGN)
    target_include_directories(${target} PRIVATE ${ringfeed_SOURCE_DIR}/${layer}/internal)
  endforeach()
endfunction()

# The include paths keep each layer to its doors, and this stops a path with ".." going round them.
add_custom_target(ringfeed_check_includes
  COMMAND ${CMAKE_COMMAND} -P ${CMAKE_CURRENT_LIST_DIR}/check_includes.cmake
  WORKING_DIRECTORY ${ringfeed_SOURCE_DIR})

# A layer is a folder with include/ for users, internal/ for the layers that name it among their
# USES, and src/ for itself alone.
function(ringfeed_add_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" "USES;SOURCES")
  set(target ringfeed_${name})
  list(TRANSFORM layer_SOURCES PREPEND src/)
  add_library(${target} STATIC ${layer_SOURCES})
  add_library(ringfeed::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name} POSITION_INDEPENDENT_CODE ON)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_compile_options(${target} PRIVATE -fno-semantic-interposition)
  target_include_directories(${target} PUBLIC
    $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  ringfeed_set_options(${target})
  ringfeed_use_internals(${target} ${name} ${layer_USES})
  add_dependencies(${target} ringfeed_check_includes)
  list(TRANSFORM layer_USES PREPEND ringfeed_)
  target_link_libraries(${target} PUBLIC ${layer_USES})

  if(RINGFEED_INSTALL)
    install(TARGETS ${target} EXPORT ringfeed)
    install(DIRECTORY include/ TYPE INCLUDE)
  endif()
endfunction()

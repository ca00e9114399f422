# Read by ctest. Adds each case of a doctest program as a test of its own, so that one which skips
# is reported as skipped.
function(add_cases name command properties)
  execute_process(COMMAND ${command} --list-test-cases OUTPUT_VARIABLE text RESULT_VARIABLE failed)
  string(REGEX REPLACE "[][;]" "," text "${text}")
  if(failed OR NOT text MATCHES "=====\n(.+)\n=====")
    add_test(${name} ${command})  # To show what is wrong with it.
    set_tests_properties(${name} PROPERTIES ${properties})
    return()
  endif()
  string(REPLACE "\n" ";" cases "${CMAKE_MATCH_1}")
  set(nth 0)
  foreach(case IN LISTS cases)
    math(EXPR nth "${nth} + 1")
    add_test("${name}: ${case}" ${command} --first=${nth} --last=${nth})
    set_tests_properties("${name}: ${case}" PROPERTIES ${properties})
  endforeach()
endfunction()

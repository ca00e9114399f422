ringfeed_test_program(acltdt_test SOURCES channels_test.cpp datasets_test.cpp)
target_link_libraries(acltdt_test PRIVATE ringfeed_acltdt)
ringfeed_test(acltdt CASES acltdt_test)

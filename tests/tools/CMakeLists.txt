# The tests here are run by pytest, and set up their pipelines with this program.
add_executable(pipeline_party pipeline_party.cpp)
target_link_libraries(pipeline_party PRIVATE ringfeed::ringfeed)
target_compile_options(pipeline_party PRIVATE $<$<CONFIG:Release>:-O0>)
ringfeed_set_options(pipeline_party)

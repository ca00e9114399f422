find_package(ZLIB REQUIRED)

add_executable(ringfeed_demo
  fashion_mnist/consumer.cpp fashion_mnist/main.cpp fashion_mnist/producer.cpp
  fashion_mnist/training_set.cpp)
target_include_directories(ringfeed_demo SYSTEM PRIVATE ${RINGFEED_CLI11_INCLUDE})
target_link_libraries(ringfeed_demo PRIVATE ringfeed::ringfeed ZLIB::ZLIB)
ringfeed_set_options(ringfeed_demo)

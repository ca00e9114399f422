ringfeed_add_layer(ring USES base
  SOURCES address.cpp bell.cpp block_pool.cpp geometry.cpp lane_claim.cpp lane_reader.cpp
          lane_writer.cpp loans.cpp mapping.cpp memory_budget.cpp ring.cpp
          seat_claim.cpp seat_reader.cpp segment.cpp succession.cpp window.cpp)
target_include_directories(ringfeed_ring SYSTEM PRIVATE ${RINGFEED_BOOST_INCLUDE})

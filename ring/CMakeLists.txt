ringfeed_add_layer(ring USES base
  SOURCES address.cpp block_pool.cpp crowd_bell.cpp geometry.cpp lane_claim.cpp lane_reader.cpp lane_writer.cpp
          loans.cpp queue_census.cpp queue_lane.cpp queue_list.cpp queue_seat.cpp ring.cpp
          seat_claim.cpp seat_reader.cpp seat_reuse.cpp segment.cpp segment_file.cpp shared_file.cpp
          stream_lane.cpp stream_seat.cpp window.cpp)

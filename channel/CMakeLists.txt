ringfeed_add_layer(channel USES base codec ring
  SOURCES buffer_pool.cpp dataset.cpp host_receiver.cpp inbox.cpp ledger.cpp lookout.cpp outbox.cpp receiver.cpp
          sender.cpp stencil.cpp)

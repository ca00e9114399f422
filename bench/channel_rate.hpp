#pragma once

#include <ringfeed/receiver.hpp>
#include <ringfeed/sender.hpp>

#include "harness.hpp"

namespace bench {

/// Datasets a second through a channel with default options. Each is one tensor, copied in.
inline double channel_rate(const Work& work) {
  ringfeed::Receiver receiver("", {.senders = 1});
  const Peer peer([&] {
    ringfeed::Sender sender(receiver.handle());
    const ringfeed::Shape shape{static_cast<std::int64_t>(work.size)};
    send_all(work, [&](auto bytes) { sender.send({{ringfeed::DType::uint8, shape, bytes}}); });
    sender.finish();
  });
  ringfeed::Dataset dataset;
  return receiving_rate(work, [&] {
    if (receiver.receive(dataset) != ringfeed::Status::ok) require(false, "the stream ended early");
    return sum_words(dataset[0].bytes());
  });
}

}  // namespace bench

// What a channel costs when there is much of something. One thread plays all the parties.
#pragma once

#include <sys/resource.h>

#include <ringfeed/receiver.hpp>
#include <ringfeed/sender.hpp>

#include "parties.hpp"
#include "payload.hpp"

namespace bench {

/// The senders all join, send a hundred datasets each, and finish. The rate is of senders.
inline Reading senders_lives(const Trial& trial) {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  const Payloads payloads(trial);
  const auto count = static_cast<std::uint32_t>(trial.senders);
  double memory = -memory_mib_of(0);
  bool is_weighed = false;
  const double epochs = repeat(trial.duration, 2, [&] {
    ringfeed::Receiver receiver("", {.senders = count, .max_senders = count});
    std::vector<std::pair<ringfeed::Sender, Payloads::Stream>> senders;
    for (std::uint32_t lane = 0; lane < count; ++lane)
      senders.emplace_back(ringfeed::Sender(receiver.handle()), Payloads::Stream(payloads, lane));
    Payloads::Checker checker(trial);
    ringfeed::Dataset dataset;
    for (int turn = 0; turn < 100; ++turn) {
      for (auto& [sender, stream] : senders)
        sender.send(
            {{ringfeed::DType::uint8, {static_cast<std::int64_t>(trial.size)}, stream.next()}});
      for (std::uint32_t nth = 0; nth < count; ++nth) {
        require(receiver.receive(dataset) == ringfeed::Status::ok, "the stream ended early");
        checker.check(Digest(dataset[0].bytes()));
      }
    }
    if (!std::exchange(is_weighed, true)) memory += memory_mib_of(0);
    for (auto& [sender, stream] : senders) sender.finish();
    require(receiver.receive(dataset) == ringfeed::Status::end, "the stream did not end");
  });
  return {{"rate", epochs * count}, {"memory_mib", memory}};
}

/// The receiver keeps every one of `depth` datasets, and checks them all at the end.
inline Reading keeping(const Trial& trial) {
  const Payloads payloads(trial);
  Payloads::Stream stream(payloads, 0);
  const double memory_before = memory_mib_of(0);
  ringfeed::Receiver receiver("");
  ringfeed::Sender sender(receiver.handle());
  std::vector<ringfeed::Dataset> kept(trial.depth);
  const Clock::time_point start = Clock::now();
  for (ringfeed::Dataset& dataset : kept) {
    sender.send({{ringfeed::DType::uint8, {static_cast<std::int64_t>(trial.size)}, stream.next()}});
    require(receiver.receive(dataset) == ringfeed::Status::ok, "the stream ended early");
  }
  const Seconds elapsed = Clock::now() - start;
  Payloads::Checker checker(trial);
  for (const ringfeed::Dataset& dataset : kept) checker.check(Digest(dataset[0].bytes()));
  return {{"rate", as_double(kept.size()) / elapsed.count()},
          {"memory_mib", memory_mib_of(0) - memory_before}};
}

}  // namespace bench

#include <set>

#include "channel/channels.hpp"
#include "support/sandbox.hpp"

TEST_CASE("lanes with a backlog take turns, and a quiet one is not starved") {
  Receiver receiver("");
  Sender first(receiver.handle());
  Sender second(receiver.handle());
  Sender quiet(receiver.handle());
  for (int number = 0; number < 50; ++number) {
    send_number(first, number);
    send_number(second, number);
  }
  for (int round = 0; round < 20; ++round) {
    REQUIRE(receive(receiver).lane() + receive(receiver).lane() == 1);
  }
  send_number(quiet, 0);
  std::set<std::uint32_t> lanes;
  for (int count = 0; count < 4; ++count) lanes.insert(receive(receiver).lane());
  CHECK(lanes.size() == 3);
}

TEST_CASE("an ordered channel takes lanes in turn, and skips those that have finished") {
  Receiver receiver("", {.senders = 3, .ordered = true});
  for (int epoch = 0; epoch < 2; ++epoch) {
    send_and_finish(receiver.handle(), {.lane = 2}, {2, 4, 6});
    send_and_finish(receiver.handle(), {.lane = 1}, {1});
    CHECK(status_of(receiver, 5ms) == Status::empty);
    send_and_finish(receiver.handle(), {.lane = 0}, {0, 3, 5});
    for (int number = 0; number < 7; ++number) CHECK(receive_number(receiver) == number);
    CHECK(status_of(receiver) == Status::end);
  }
  CHECK_FAILS(invalid_argument, "set senders", Receiver("", {.ordered = true}));
}

TEST_CASE("an ordered channel goes on past a lane that died") {
  Receiver receiver("", {.senders = 2, .ordered = true});
  send_and_die(receiver.handle(), 0, {0});
  send_and_finish(receiver.handle(), {}, {1, 2, 3});
  CHECK(receive_number(receiver) == 0);
  CHECK(receive_number(receiver) == 1);
  CHECK_THROWS_AS(status_of(receiver), SenderDied);
  CHECK(receive_number(receiver) == 2);
  CHECK(receive_number(receiver) == 3);
  CHECK(caught<SenderDied>([&] { return status_of(receiver); }).ends_epoch());
}

TEST_CASE("a receiver can name the lane") {
  Receiver receiver("", {.senders = 3});
  send_and_finish(receiver.handle(), {.lane = 0}, {10});
  send_and_finish(receiver.handle(), {.lane = 1}, {11});
  Dataset dataset;
  CHECK(receiver.receive_from(2, dataset, 5ms) == Status::empty);
  CHECK(receiver.receive_from(1, dataset) == Status::ok);
  CHECK(dataset[0].as<std::int64_t>()[0] == 11);
  CHECK(receiver.receive_from(1, dataset) == Status::end);
  CHECK(receiver.receive_from(1, dataset) == Status::end);

  send_and_die(receiver.handle(), 2, {});
  CHECK_FAILS(sender_died, "lane 2", receiver.receive_from(2, dataset));
  CHECK_FAILS(sender_died, "lane 2", receiver.receive_from(2, dataset));
  CHECK(receiver.receive_from(0, dataset) == Status::ok);
  CHECK(caught<SenderDied>([&] { return receiver.receive_from(0, dataset); }).ends_epoch());
  CHECK_FAILS(invalid_argument, "no lane 3", receiver.receive_from(3, dataset));
}

TEST_CASE("256 sender processes are served at once, and then 256 more") {
  // A fork is slow under a sanitizer or an emulator.
  const std::uint32_t senders = sanitized || emulated() ? 16 : 256;
  Receiver receiver("",
                    senders == 256 ? ReceiverOptions() : ReceiverOptions{.max_senders = senders});
  for (int wave = 0; wave < 2; ++wave) {
    const Gate leave;
    std::vector<Child> children;
    for (std::uint32_t index = 0; index < senders; ++index) {
      children.emplace_back([&] {
        Sender sender(receiver.handle());
        send_pattern(sender, 40 * kib, sender.lane());
        leave.wait();
        sender.finish();
      });
    }
    std::set<std::uint32_t> lanes;
    for (std::uint32_t index = 0; index < senders; ++index) {
      const Dataset dataset = receive(receiver);
      REQUIRE(is_pattern(dataset[0].bytes(), 40 * kib, dataset.lane()));
      lanes.insert(dataset.lane());
    }
    CHECK(lanes.size() == senders);
    CHECK_FAILS(too_many_senders, "raise its max_senders", Sender(receiver.handle()));
    for (std::uint32_t index = 0; index < senders; ++index) leave.open();
    for (Child& child : children) REQUIRE(child.join() == 0);
    CHECK(status_of(receiver, no_wait) == Status::empty);
  }
}

#include "channel/channels.hpp"
#include "deadline.hpp"

TEST_CASE("fileno is readable exactly while there is a dataset or an end") {
  Receiver receiver("", {.senders = 1});
  const int fd = receiver.fileno();
  Sender sender(receiver.handle());
  CHECK_FALSE(readable(fd, 250ms));

  for (std::int64_t number = 0; number < 200; number += 2) {
    send_number(sender, number);
    send_number(sender, number + 1);
    REQUIRE(readable(fd, 60s));
    CHECK(receiver.size() == 2);
    CHECK(receive_number(receiver) == number);
    CHECK(readable(fd, 0s));
    CHECK(receive_number(receiver) == number + 1);
    CHECK_FALSE(readable(fd, 0s));
    CHECK(status_of(receiver, no_wait) == Status::empty);
  }
  sender.finish();
  send_number(sender, 7);
  REQUIRE(readable(fd, 60s));
  CHECK(receiver.clear() == 0);
  CHECK(status_of(receiver, no_wait) == Status::end);
  CHECK(receive_number(receiver) == 7);
}

TEST_CASE("fileno tells of a death, and leaves time for a successor") {
  Receiver receiver("", {.senders = 1});
  Child child([&] {
    const Sender sender(receiver.handle());
    raise(SIGKILL);
  });
  const int fd = receiver.fileno();
  REQUIRE(readable(fd, 60s));
  CHECK_FALSE(caught<SenderDied>([&] { return status_of(receiver, no_wait); }).ends_epoch());
  send_and_finish(receiver.handle(), {.lane = 0}, {1});
  CHECK(receive_number(receiver) == 1);
  CHECK(status_of(receiver) == Status::end);
}

TEST_CASE("a forked child can destroy a receiver that is being polled") {
  std::optional<Receiver> receiver(std::in_place, "");
  receiver->fileno();
  CHECK(Child([&] { receiver.reset(); }).join() == 0);
  send_and_finish(receiver->handle(), {}, {5});
  CHECK(receive_number(*receiver) == 5);
}

TEST_CASE("a wait hook that throws ends a wait, and nothing is lost") {
  Receiver receiver("", {.senders = 1, .depth = 1});
  Sender sender(receiver.handle());
  {
    const detail::WaitHook hook([] { throw std::domain_error("interrupted"); });
    CHECK_THROWS_AS(status_of(receiver), std::domain_error);
    send_number(sender, 1);
    CHECK_THROWS_AS(send_number(sender, 2), std::domain_error);
    CHECK_THROWS_AS(Sender{unique_name()}, std::domain_error);
  }
  CHECK(receive_number(receiver) == 1);
  send_number(sender, 3);
  CHECK(receive_number(receiver) == 3);
}

TEST_CASE("asking for a lane that does not exist leaves an ending where it is") {
  Receiver receiver("", {.senders = 1});
  Sender(receiver.handle()).finish();
  receiver.fileno();
  Dataset dataset;
  CHECK_FAILS(invalid_argument, "no lane 9", receiver.receive_from(9, dataset, no_wait));
  CHECK(receiver.receive(dataset, no_wait) == Status::end);
}

#include <thread>

#include "channel/channels.hpp"

TEST_CASE("a channel serves many epochs, and a fast sender's next one waits") {
  Receiver receiver("", {.senders = 2});
  Sender fast(receiver.handle());
  Sender slow(receiver.handle());
  for (int epoch = 0; epoch < 3; ++epoch) {
    send_number(fast, epoch);
    fast.finish();
  }
  for (int epoch = 0; epoch < 3; ++epoch) {
    CHECK(receive_number(receiver) == epoch);
    CHECK(status_of(receiver, no_wait) == Status::empty);
    send_number(slow, 10 + epoch);
    slow.finish();
    CHECK(receive_number(receiver) == 10 + epoch);
    CHECK(status_of(receiver) == Status::end);
  }
}

TEST_CASE("senders that come one after another fill one epoch before the next") {
  Receiver receiver("", {.senders = 3});
  for (int number = 0; number < 6; ++number) send_and_finish(receiver.handle(), {}, {number});
  for (int epoch = 0; epoch < 2; ++epoch) {
    std::int64_t sum = 0;
    for (int count = 0; count < 3; ++count) sum += receive_number(receiver);
    CHECK(sum == (epoch == 0 ? 0 + 1 + 2 : 3 + 4 + 5));
    CHECK(status_of(receiver) == Status::end);
  }
}

TEST_CASE("an abort comes after its data, with its reason, and spoils the epoch") {
  Receiver receiver("", {.senders = 2, .depth = 1});
  Sender failing(receiver.handle(), {.lane = 1});
  send_number(failing, 1);
  failing.abort("disk \x1b[31mfull");
  failing.abort("again");
  CHECK_FAILS(invalid_argument, "has left its lane", send_number(failing, 2));

  CHECK(receive_number(receiver) == 1);
  const auto error = caught<SenderAborted>([&] { return status_of(receiver); });
  CHECK(error.lane() == 1);
  CHECK(error.reason() == "disk \x1b[31mfull");
  CHECK(std::string_view(error.what()).ends_with("aborted: disk \\x1b[31mfull"));
  CHECK_FALSE(error.ends_epoch());

  // A sender that is merely late does not stand in for it.
  send_and_finish(receiver.handle(), {}, {3});
  CHECK(receive_number(receiver) == 3);
  const auto again = caught<SenderAborted>([&] { return status_of(receiver); });
  CHECK(again.ends_epoch());
  CHECK(again.reason() == error.reason());
}

TEST_CASE("a long reason is cut between characters, even in a full lane") {
  Receiver receiver("", {.senders = 1, .capacity = mib});
  Sender sender(receiver.handle());
  const Buffer bytes(1000);
  while (sender.send({bytes_view(bytes)}, no_wait) == Status::ok) {
  }
  std::string reason = "a";
  while (reason.size() < 10'000) reason += "\xe2\x82\xac";
  sender.abort(reason);
  receiver.clear();
  CHECK(caught<SenderAborted>([&] { return status_of(receiver); }).reason() ==
        reason.substr(0, 4030));
}

TEST_CASE("destroying a sender is a clean end only if it had finished") {
  Receiver receiver("", {.senders = 1});
  SUBCASE("it never finished") {
    { const Sender sender(receiver.handle()); }
    CHECK_FAILS(sender_aborted, "destroyed before finish()", status_of(receiver));
  }
  SUBCASE("it began another epoch") {
    {
      Sender sender(receiver.handle());
      sender.finish();
      send_number(sender, 1);
    }
    CHECK(status_of(receiver) == Status::end);
    CHECK(receive_number(receiver) == 1);
    CHECK_FAILS(sender_aborted, "destroyed before finish()", status_of(receiver));
  }
  SUBCASE("an exception came between epochs") {
    caught<std::logic_error>([&] {
      Sender sender(receiver.handle());
      sender.finish();
      throw std::logic_error("no second epoch");
    });
    CHECK(status_of(receiver) == Status::end);
    CHECK_FAILS(sender_aborted, "an exception", status_of(receiver));
  }
}

TEST_CASE("a death is never a clean end, nor a hang in the epochs that survivors go on with") {
  for (const bool ordered : {false, true}) {
    Receiver receiver("", {.senders = 2, .ordered = ordered});
    send_and_die(receiver.handle(), 0, {1});
    Sender survivor(receiver.handle());
    CHECK(receive_number(receiver) == 1);
    survivor.finish();
    CHECK(caught<SenderDied>([&] { return status_of(receiver); }).lane() == 0);
    CHECK(caught<SenderDied>([&] { return status_of(receiver); }).ends_epoch());
    for (int epoch = 0; epoch < 2; ++epoch) {
      const std::jthread sending([&, waiter = gettid()] {
        await_sleep(waiter);
        send_number(survivor, 2);
        survivor.finish();
      });
      CHECK(receive_number(receiver) == 2);
      CHECK(caught<SenderDied>([&] { return status_of(receiver); }).ends_epoch());
    }
  }
}

TEST_CASE("an epoch of new senders owes nothing to a failure before it") {
  Receiver receiver("", {.senders = 2});
  Sender(receiver.handle()).abort("why");
  send_and_finish(receiver.handle(), {}, {});
  CHECK_FALSE(caught<SenderAborted>([&] { return status_of(receiver); }).ends_epoch());
  CHECK(caught<SenderAborted>([&] { return status_of(receiver); }).ends_epoch());
  SUBCASE("it waits for all of them") {
    send_and_finish(receiver.handle(), {}, {});
    CHECK(status_of(receiver, 150ms) == Status::empty);
    send_and_finish(receiver.handle(), {}, {});
    CHECK(status_of(receiver) == Status::end);
  }
  SUBCASE("and can be stopped") {
    receiver.stop();
    CHECK_THROWS_AS(status_of(receiver), Stopped);
  }
}

TEST_CASE("an abort does not give away memory that is still reserved") {
  Receiver receiver("", {.senders = 1});
  Sender sender(receiver.handle());
  Reservation batch = sender.reserve({bytes_spec(mib)});
  sender.abort("why");
  CHECK_FAILS(too_many_senders, "taken", Sender(receiver.handle()));
  fill(batch[0].bytes(), 1);
  CHECK_FAILS(invalid_argument, "has aborted", batch.commit());
  batch.discard();
  CHECK_FAILS(sender_aborted, "why", status_of(receiver));
}

TEST_CASE("a successor that finishes mends the epoch") {
  for (const bool ordered : {false, true}) {
    Receiver receiver("", {.senders = 2, .ordered = ordered});
    send_and_die(receiver.handle(), 0, {});
    send_and_finish(receiver.handle(), {}, {});
    CHECK_FALSE(caught<SenderDied>([&] { return status_of(receiver); }).ends_epoch());
    send_and_finish(receiver.handle(), {}, {5});
    CHECK(receive_number(receiver) == 5);
    CHECK(status_of(receiver) == Status::end);
  }
}

TEST_CASE("a sender killed after it finished spoils only the next epoch") {
  Receiver receiver("", {.senders = 1});
  Child([&] {
    Sender sender(receiver.handle());
    sender.finish();
    raise(SIGKILL);
  }).join();
  CHECK(status_of(receiver) == Status::end);
  CHECK_FAILS(sender_died, "lane 0", status_of(receiver));
}

TEST_CASE("without a number of senders it never ends, and reports each failure once") {
  Receiver receiver("");
  send_and_finish(receiver.handle(), {}, {1});
  CHECK(receive_number(receiver) == 1);
  CHECK(status_of(receiver, 10ms) == Status::empty);
  send_and_die(receiver.handle(), 0, {});
  CHECK_FAILS(sender_died, "died", status_of(receiver));
  CHECK(status_of(receiver, 150ms) == Status::empty);
  CHECK(Sender(receiver.handle()).lane() == 0);
}

TEST_CASE("stop comes after all that was committed, and is no one's failure") {
  for (const bool ordered : {false, true}) {
    Receiver receiver("", {.senders = 2, .ordered = ordered});
    const Sender idle(receiver.handle());
    {
      Sender sender(receiver.handle());
      send_number(sender, 1);
      send_number(sender, 2);
      Reservation late = sender.reserve({bytes_spec(8)});
      receiver.stop();
      CHECK_FAILS(stopped, "stopped", late.commit());
    }
    CHECK(receive_number(receiver) == 1);
    CHECK(receive_number(receiver) == 2);
    CHECK_THROWS_AS(status_of(receiver), Stopped);
    CHECK_THROWS_AS(status_of(receiver, no_wait), Stopped);
  }
}

TEST_CASE("a signal handler can stop a waiting receiver") {
  CHECK(Child([] {
          static Receiver receiver("");
          signal(SIGALRM, [](int) { receiver.stop(); });  // NOLINT(bugprone-signal-handler)
          ualarm(20'000, 0);
          caught<Stopped>([] { return status_of(receiver); });
        }).join() == 0);
}

TEST_CASE("a closed receiver is an error, unless it had all there was") {
  std::optional<Receiver> receiver(std::in_place, "", ReceiverOptions{.depth = 1});
  Sender heard(receiver->handle());
  Sender unheard(receiver->handle());
  send_number(heard, 1);
  CHECK(receive_number(*receiver) == 1);
  send_number(unheard, 2);
  std::jthread closing([&, waiter = gettid()] {
    await_sleep(waiter);
    receiver.reset();
  });
  CHECK_THROWS_AS(send_number(unheard, 3), ReceiverGone);
  closing.join();
  CHECK_THROWS_AS(unheard.finish(), ReceiverGone);
  CHECK_NOTHROW(heard.finish());
  CHECK_THROWS_AS(send_number(heard, 4), ReceiverGone);
}

// A broadcast's seat is taken again after its receiver has closed or died.
#include "channel/channels.hpp"

namespace {

/// A broadcast of two, whose second receiver has closed.
struct Vacated {
  explicit Vacated(ReceiverOptions options) : staying("", with_two_seats(options)) {
    const Receiver leaving(handle());
  }
  static ReceiverOptions with_two_seats(ReceiverOptions options) {
    options.receivers = 2;
    return options;
  }
  const std::string& handle() const { return staying.handle(); }

  Receiver staying;
};

}  // namespace

TEST_CASE(
    "a newcomer gets the next dataset on, and closed receivers' batches stay and stall no one") {
  Receiver staying("", {.senders = 1, .depth = 2, .capacity = 4 * mib, .receivers = 2});
  Sender sender(staying.handle());
  std::vector<Dataset> kept;
  for (std::uint64_t seed = 0; seed < 24; seed += 2) {
    Receiver trial(staying.handle());
    CHECK(trial.stats().missed == seed);
    CHECK(trial.size() == 0);
    CHECK_FAILS(seat_taken, "every seat", Receiver(staying.handle()));
    send_pattern(sender, mib, seed);
    if (seed != 0) receive(staying);
    send_pattern(sender, mib, seed + 1);  // The trial leaves this one unread.
    CHECK(is_pattern(receive(staying)[0].bytes(), mib, seed));
    kept.push_back(receive(trial));
    CHECK(trial.stats().datasets == 1);
    CHECK(trial.stats().copied_bytes == 0);
  }
  for (std::size_t nth = 0; nth < kept.size(); ++nth)
    CHECK(is_pattern(kept[nth][0].bytes(), mib, 2 * nth));
}

TEST_CASE("a newcomer frees what a dead receiver held, whether or not a sender saw the death") {
  const std::string name = unique_name();
  Receiver staying(name, {.senders = 1, .depth = 1, .capacity = 4 * mib, .receivers = 2});
  Sender sender(name);
  const Gate ready;
  for (std::uint64_t seed = 0; seed < 24; seed += 4) {
    Child doomed([&] {
      Receiver receiver(name);
      ready.open();
      const Dataset batch = receive(receiver);
      expect(is_pattern(batch[0].bytes(), mib, seed), "it gets the next dataset");
      raise(SIGKILL);
    });
    ready.wait();
    CHECK(sender.receivers().at(1).state == ReceiverStatus::State::reading);
    send_pattern(sender, mib, seed);
    receive(staying);
    REQUIRE(doomed.join() == -SIGKILL);
    for (std::uint64_t more = 0; more < seed % 8; ++more) {
      send_pattern(sender, mib, 99);
      receive(staying);
    }
  }
}

TEST_CASE("a newcomer ends its first epoch with the others, and hears of none that it missed") {
  Vacated channel({.senders = 2});
  send_and_finish(channel.handle(), {.lane = 0}, {1});
  send_and_finish(channel.handle(), {.lane = 1}, {2});
  send_and_finish(channel.handle(), {.lane = 0}, {3});
  Sender last(channel.handle(), {.lane = 1});
  send_number(last, 4);
  SUBCASE("the other receiver is an epoch behind") {}
  SUBCASE("the other receiver has read all") {
    while (status_of(channel.staying, no_wait) != Status::empty) {
    }
  }
  Receiver newcomer(channel.handle());
  CHECK(status_of(newcomer, no_wait) == Status::empty);
  send_number(last, 5);
  last.finish();
  send_and_finish(channel.handle(), {.lane = 0}, {6});
  CHECK(receive_number(newcomer) == 5);
  CHECK(status_of(newcomer) == Status::end);
  CHECK(receive_number(newcomer) == 6);
  CHECK(newcomer.stats().missed == 4);
}

TEST_CASE("a sender's death before a newcomer came still spoils that epoch") {
  Vacated channel({.senders = 2});
  send_and_die(channel.handle(), 0, {});
  Sender other(channel.handle(), {.lane = 1});
  CHECK_FALSE(caught<SenderDied>([&] { return status_of(channel.staying); }).ends_epoch());
  Receiver newcomer(channel.handle());
  other.finish();
  CHECK(caught<SenderDied>([&] { return status_of(newcomer); }).ends_epoch());
  CHECK(caught<SenderDied>([&] { return status_of(channel.staying); }).ends_epoch());

  // The failed lane has one end marker fewer from now on.
  newcomer = Receiver("");
  send_and_finish(channel.handle(), {.lane = 0}, {});
  newcomer = Receiver(channel.handle());
  send_number(other, 7);
  other.finish();
  CHECK(receive_number(newcomer) == 7);
  CHECK(status_of(newcomer) == Status::end);
}

TEST_CASE("a newcomer to an ordered channel takes the lanes in the others' order") {
  Vacated channel({.senders = 3, .ordered = true});
  std::vector<Sender> senders;
  for (std::uint32_t lane = 0; lane < 3; ++lane)
    senders.emplace_back(channel.handle(), SenderOptions{.lane = lane});
  for (const std::int64_t number : {0, 2, 5}) send_number(senders[number == 0 ? 0 : 2], number);
  CHECK(receive_number(channel.staying) == 0);
  Receiver newcomer(channel.handle());
  for (const unsigned number : {1U, 3U, 4U, 6U, 7U, 8U}) send_number(senders[number % 3], number);
  CHECK(newcomer.size() == 6);
  for (const std::int64_t number : {1, 3, 4, 6, 7, 8}) CHECK(receive_number(newcomer) == number);
}

TEST_CASE("a newcomer skips the rest of a sliced dataset whose sender is stopped") {
  Vacated channel({.senders = 1, .capacity = 256 * kib});
  Child sending([&] {
    Sender sender(channel.handle());
    for (const std::uint64_t seed : {0U, 1U}) send_pattern(sender, mib, seed);
    sender.finish();
  });
  await_sleep(sending.pid());
  sending.stop();
  Receiver newcomer(channel.handle());
  const std::uint64_t missed = newcomer.stats().missed;
  channel.staying = Receiver("");
  sending.resume();
  for (std::uint64_t seed = missed; seed < 2; ++seed)
    CHECK(is_pattern(receive(newcomer)[0].bytes(), mib, seed));
  CHECK(status_of(newcomer) == Status::end);
  CHECK(sending.join() == 0);
}

TEST_CASE("newcomers race for seats in a flood, and each gets an unbroken run") {
  const std::string name = unique_name();
  const ReceiverOptions options{.senders = 1, .capacity = 8 * mib, .receivers = 3};
  const auto size_of = [](std::uint64_t sequence) { return sequence % 8 == 0 ? 64 * kib : 64; };
  const auto read_some = [&](Receiver& receiver) {
    const Dataset first = receive(receiver);
    for (std::uint64_t next = first.sequence() + 1; next < first.sequence() + 40; ++next)
      expect(is_pattern(receive(receiver)[0].bytes(), size_of(next), next), "none is left out");
    expect(is_pattern(first[0].bytes(), size_of(first.sequence()), first.sequence()), "it is kept");
  };
  const Gate created;
  const Child reading([&] {
    Receiver staying(name, options);
    created.open();
    while (true) read_some(staying);
  });
  created.wait();
  const Child sending([&] {
    Sender sender(name);
    for (std::uint64_t next = 0;; ++next) send_pattern(sender, size_of(next), next);
  });
  const auto race = [&] {
    for (int turns = 0; turns < 10;) {
      try {
        Receiver receiver(name);
        read_some(receiver);
        ++turns;
      } catch (const Error& error) {
        expect(error.code() == Errc::seat_taken, error.what());
        usleep(1000);
      }
    }
  };
  for (Child& racer : std::array{Child(race), Child(race), Child(race)}) CHECK(racer.join() == 0);
  unlink(path_of(name).c_str());  // The other two are killed.
}

#include <filesystem>
#include <thread>

#include "channel/channels.hpp"
#include "dataset_reader.hpp"

namespace {

/// A receiver in a process of its own, which does as it is told and is killed.
class Doomed {
 public:
  Doomed(const std::string& name, const ReceiverOptions& options,
         const std::function<void(Receiver&)>& last_acts)
      : child_([&] {
          Receiver receiver(name, options);
          made_.open();
          go_.wait();
          last_acts(receiver);
          raise(SIGKILL);
        }) {
    made_.wait();
  }

  void start() const { go_.open(); }
  void await_death() { REQUIRE(child_.join() == -SIGKILL); }
  void die() {
    start();
    await_death();
  }

 private:
  Gate made_;
  Gate go_;
  Child child_;
};

auto receives(int datasets) {
  return [datasets](Receiver& receiver) {
    for (int count = 0; count < datasets; ++count) receive(receiver);
  };
}

const SenderOptions patient{.await_restart = forever};

}  // namespace

TEST_CASE("a successor repeats the last dataset that was given, and misses none") {
  for (const std::size_t size : {std::size_t{100}, 100 * kib}) {
    const std::string name = unique_name();
    Doomed first(name, {.senders = 1, .depth = 8}, receives(3));
    Sender sender(name, patient);
    for (std::uint64_t seed = 0; seed < 5; ++seed) send_pattern(sender, size, seed);
    first.die();
    std::this_thread::sleep_for(120ms);  // The sender notices, and must reuse nothing.
    for (std::uint64_t seed = 5; seed < 11; ++seed) send_pattern(sender, size, seed);
    sender.finish();

    Receiver second(name, {.senders = 1, .take_over = true});
    for (std::uint64_t seed = 2; seed < 11; ++seed) {
      const Dataset dataset = receive(second);
      CHECK((dataset.sequence() == seed && is_pattern(dataset[0].bytes(), size, seed)));
    }
    CHECK(status_of(second) == Status::end);
  }
}

TEST_CASE_TEMPLATE("in a flood too, only the last dataset is repeated", Received, Dataset,
                   BorrowedDataset) {
  for (const std::int64_t taken : {20'000, 20'001, 20'002}) {
    const std::string name = unique_name();
    Doomed first(name, {.senders = 1}, [&](Receiver& receiver) {
      Received dataset;
      for (std::int64_t count = 0; count < taken; ++count)
        expect(receiver.receive(dataset, patience) == Status::ok, "a dataset arrives");
    });
    Sender sender(name, patient);
    first.start();
    for (std::int64_t number = 0; number < taken + 100; ++number) send_number(sender, number);
    first.await_death();

    Receiver second(name, {.senders = 1, .take_over = true});
    CHECK(receive_number(second) == taken - 1);
    CHECK(receive_number(second) == taken);
  }
}

TEST_CASE("what a dead receiver kept is given back to the sender") {
  const std::string name = unique_name();
  std::optional<Sender> sender;
  for (std::uint64_t life = 0; life < 6; ++life) {
    Doomed receiver(name, {.capacity = mib, .take_over = true}, [](Receiver& doomed) {
      static const Dataset kept = receive(doomed);
      expect(status_of(doomed, no_wait) == Status::empty, "nothing is repeated");
    });
    if (!sender) sender.emplace(name, patient);
    send_pattern(*sender, 400 * kib, life);
    receiver.die();
  }
  const Receiver last(name, {.take_over = true});
}

TEST_CASE("a dataset whose slices were consumed is reported as lost, by number") {
  for (const bool all_slices : {false, true}) {
    const std::string name = unique_name();
    Doomed first(name, {.capacity = mib}, [&](Receiver& receiver) {
      receive(receiver);
      if (all_slices) receive(receiver);
      while (receiver.stats().copied_bytes < 100 * kib) status_of(receiver, no_wait);
    });
    const std::jthread sending([&] {
      Sender sender(name, patient);
      send_number(sender, 0);
      send_pattern(sender, 8 * mib, 1);
      send_number(sender, 2);
      sender.finish();
    });
    first.die();
    Receiver second(name, {.take_over = true});
    const auto lost = caught<DatasetLost>([&] { return status_of(second); });
    CHECK((lost.code() == Errc::dataset_lost && lost.lane() == 0 && lost.sequence() == 1));
    CHECK(receive_number(second) == 2);
  }
}

TEST_CASE("a successor knows whose turn it is, what failed, and that an epoch ended") {
  const std::string name = unique_name();
  const ReceiverOptions options{.senders = 3, .ordered = true, .take_over = true};
  Doomed first(name, options, [](Receiver& receiver) {
    caught<SenderAborted>([&] { return status_of(receiver); });
    receives(2)(receiver);
  });
  Sender(name, {.lane = 0}).abort("no data");
  send_and_finish(name, {.lane = 1}, {10, 11});
  send_and_finish(name, {.lane = 2}, {20, 21});
  first.die();
  Doomed(name, options, [](Receiver& receiver) {
    for (const int number : {20, 11, 21}) expect(receive_number(receiver) == number, "turns hold");
    expect(caught<SenderAborted>([&] { return status_of(receiver); }).ends_epoch(), "it is spoilt");
  }).die();
  Receiver third(name, options);
  CHECK(caught<SenderAborted>([&] { return status_of(third); }).ends_epoch());
  CHECK(status_of(third, no_wait) == Status::empty);
}

TEST_CASE("an end that only fileno() had seen is not lost") {
  const std::string name = unique_name();
  Doomed first(name, {.senders = 1}, [](Receiver& receiver) {
    expect(readable(receiver.fileno(), 60s), "the end is seen");
  });
  send_and_finish(name, {}, {});
  first.die();
  Receiver second(name, {.senders = 1, .take_over = true});
  CHECK(status_of(second) == Status::end);
}

TEST_CASE("holding the last dataset stalls no sender") {
  const std::string name = unique_name();
  Receiver receiver(name, {.capacity = 16 * detail::page_size(), .take_over = true});
  std::vector<Dataset> kept;
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    Sender sender(name, {.lane = 0});
    send_pattern(sender, seed % 20 == 0 ? 30 * kib : 8000 - seed * 7 % 20 * 100, seed);
    sender.finish();
    kept.push_back(receive(receiver));
  }
  receiver.fileno();
  for (int visit = 0; visit < 600; ++visit) send_and_finish(name, {.lane = 0}, {});
  send_and_finish(name, {.lane = 0}, {7});
  CHECK(receive_number(receiver) == 7);
}

TEST_CASE("each sender chooses how long to wait for a successor") {
  const std::string name = unique_name();
  Doomed first(name, {.depth = 1}, receives(0));
  Sender hasty(name);
  Sender brief(name, {.await_restart = 300ms});
  Sender lasting(name, patient);
  for (Sender* sender : {&hasty, &brief, &lasting}) send_number(*sender, 1);
  first.die();
  CHECK_FAILS(receiver_gone, "died", send_number(hasty, 2));
  const auto start = std::chrono::steady_clock::now();
  CHECK_FAILS(receiver_gone, "died", send_number(brief, 2));
  CHECK(std::chrono::steady_clock::now() - start >= 300ms);
  CHECK(lasting.send({bytes_view({})}, 200ms) == Status::full);

  SUBCASE("one comes") {
    Receiver second(name, {.take_over = true});
    CHECK(second.size() == 3);
    receives(3)(second);
    send_number(lasting, 2);
    CHECK(receive_number(second) == 2);
  }
  SUBCASE("a fresh start ends the wait") {
    Receiver fresh(name);
    CHECK(fresh.size() == 0);
    CHECK_FAILS(receiver_gone, "died", send_number(lasting, 2));
  }
}

TEST_CASE("the name outlasts a dead receiver only while a successor is looked for") {
  const std::string name = unique_name();
  Doomed first(name, {.senders = 1, .depth = 1}, receives(0));
  SUBCASE("a sender that finished leaves its data") {
    {
      Sender sender(name, patient);
      first.die();
      send_number(sender, 1);
      sender.finish();
    }
    Receiver second(name, {.senders = 1, .take_over = true});
    CHECK((receive_number(second) == 1 && status_of(second) == Status::end));
  }
  SUBCASE("one that gave up leaves nothing") {
    Sender sender(name, {.await_restart = 1ms});
    first.die();
    caught<ReceiverGone>([&] {
      while (true) send_number(sender, 1);
    });
  }
  CHECK(!std::filesystem::exists(path_of(name)));
}

TEST_CASE("take_over is refused where it could not keep its word") {
  const std::string name = unique_name();
  CHECK_FAILS(invalid_argument, "give a name", Receiver("", {.take_over = true}));
  CHECK_FAILS(invalid_argument, "one receiver",
              Receiver(name, {.receivers = 2, .take_over = true}));
  CHECK_FAILS(invalid_argument, "drain", detail::DatasetReader(name, {.take_over = true}));

  Doomed first(name, {.senders = 1}, receives(0));
  CHECK_FAILS(seat_taken, "close that", Receiver(name, {.senders = 1, .take_over = true}));
  send_and_finish(name, {}, {1});
  first.die();
  CHECK_FAILS(invalid_argument, "other values", Receiver(name, {.senders = 2, .take_over = true}));
  CHECK(Receiver(name, {.senders = 1, .take_over = true}).size() == 1);
}

TEST_CASE("a channel that was stopped or prefetched from starts afresh") {
  for (const auto pace :
       {detail::DatasetReader::Pace::prefetching, detail::DatasetReader::Pace::on_demand}) {
    const std::string name = unique_name();
    Child([&] {
      detail::DatasetReader reader(name, {}, pace);
      send_and_finish(name, {}, {1});
      if (pace == detail::DatasetReader::Pace::on_demand) reader.stop();
      raise(SIGKILL);
    }).join();
    Receiver second(name, {.take_over = true});
    CHECK(status_of(second, no_wait) == Status::empty);
  }
}

TEST_CASE("of receivers that race to take over, exactly one does") {
  const std::string name = unique_name();
  Doomed first(name, {}, receives(0));
  send_and_finish(name, {}, {1});
  first.die();
  const Gate tried;
  const Gate done;
  std::vector<Child> racers;
  racers.reserve(4);
  for (int count = 0; count < 4; ++count) {
    racers.emplace_back([&] {
      std::optional<Receiver> receiver;
      try {
        receiver.emplace(name, ReceiverOptions{.take_over = true});
      } catch (const Error& error) {
        expect(error.code() == Errc::seat_taken, error.what());
      }
      tried.open();
      done.wait();
      const bool won = receiver && receive_number(*receiver) == 1;
      receiver.reset();
      _exit(won ? 10 : 0);
    });
  }
  for (int count = 0; count < 4; ++count) tried.wait();
  for (int count = 0; count < 4; ++count) done.open();
  int total = 0;
  for (Child& racer : racers) total += racer.join();
  CHECK(total == 10);
}

#include <array>
#include <thread>

#include "channel/channels.hpp"
#include "support/sandbox.hpp"

namespace {

constexpr ReceiverOptions narrow{.senders = 1, .capacity = mib};

}  // namespace

TEST_CASE("a dataset of any make-up is sliced through a narrow lane") {
  const Buffer large = pattern(5 * mib + 3, 1);
  const Buffer medium = pattern(50 * kib, 2);
  const Buffer small = pattern(10, 3);
  const std::string long_text(mib, 't');
  const Buffer strings = pack_strings(std::array<std::string_view, 2>{"short", long_text});
  std::vector tensors{bytes_view(small), bytes_view(large), TensorView(DType::string, {2}, strings),
                      bytes_view(medium), bytes_view({})};
  tensors.resize(10'000, bytes_view(small));
  StructureBuilder structure;
  structure.dict(2).text("large").tensor(1).text("note").text(long_text);

  Receiver receiver("", narrow);
  Child child([&] {
    Sender sender(receiver.handle());
    sender.send(DatasetView{tensors, "name", structure.encoded()});
    send_number(sender, 7);
    sender.finish();
  });
  const Dataset dataset = receive(receiver);
  REQUIRE(dataset.size() == tensors.size());
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    REQUIRE(same(dataset[index].bytes(), tensors[index].bytes()));
    REQUIRE(dataset[index].shape() == tensors[index].shape());
  }
  CHECK(dataset.name() == "name");
  CHECK(same(dataset["large"].bytes(), large));
  CHECK((*dataset.structure())["note"].text() == long_text);
  CHECK(receiver.stats().copied_bytes == receiver.stats().ring_bytes);
  CHECK(receive(receiver).sequence() == 1);
  CHECK(child.join() == 0);
}

TEST_CASE("slices of several lanes interleave, and a polling receiver loses none") {
  Receiver receiver("", {.senders = 3, .depth = 1, .capacity = mib});
  std::vector<std::jthread> senders;
  senders.reserve(3);
  for (std::uint32_t lane = 0; lane < 3; ++lane) {
    senders.emplace_back([&, lane] {
      Sender sender(receiver.handle(), {.lane = lane});
      for (std::size_t index = 0; index < 4; ++index)
        send_pattern(sender, 2 * mib + lane, index + lane);
      sender.finish();
    });
  }
  int datasets = 0;
  Dataset dataset;
  for (Status status = Status::ok; status != Status::end;) {
    status = receiver.receive(dataset, no_wait);
    if (status != Status::ok) continue;
    CHECK(is_pattern(dataset[0].bytes(), 2 * mib + dataset.lane(),
                     dataset.sequence() + dataset.lane()));
    ++datasets;
  }
  CHECK(datasets == 12);
}

TEST_CASE("a reservation too large for the lane is staged, and can be committed again") {
  Receiver receiver("", narrow);
  Sender sender(receiver.handle());
  Reservation batch = sender.reserve({{"large", bytes_spec(3 * mib)}, {"small", bytes_spec(5)}});
  fill(batch["large"].bytes(), 1);
  fill(batch["small"].bytes(), 2);
  CHECK(batch.commit(5ms) == Status::full);
  const std::jthread committing([&] { batch.commit(); });
  const Dataset dataset = receive(receiver);
  CHECK(dataset.sequence() == 0);
  CHECK(is_pattern(dataset["large"].bytes(), 3 * mib, 1));
  CHECK(is_pattern(dataset["small"].bytes(), 5, 2));
}

TEST_CASE("a time-out or a death midway discards the part") {
  Receiver receiver("", narrow);
  const Buffer large(3 * mib);
  Child([&] {
    Sender sender(receiver.handle());
    expect(sender.send({bytes_view(large)}, 5ms) == Status::full, "it times out");
    send_number(sender, 1);
    expect(sender.send({bytes_view(large)}, 5ms) == Status::full, "it times out again");
    raise(SIGKILL);
  }).join();
  CHECK(receiver.size() == 1);
  CHECK(receive_number(receiver) == 1);
  CHECK_THROWS_AS(status_of(receiver), SenderDied);

  const std::jthread successor(
      [&, sender = Sender(receiver.handle())]() mutable { send_pattern(sender, 3 * mib, 2); });
  CHECK(is_pattern(receive(receiver)[0].bytes(), 3 * mib, 2));
}

TEST_CASE("clear leaves a dataset whose slices are still coming, and drops a complete one") {
  Receiver receiver("", narrow);
  Sender sender(receiver.handle());
  const Buffer large = pattern(640 * kib, 1);
  for (const bool complete : {false, true}) {
    Reservation batch = sender.reserve({bytes_spec(large.size())});
    fill(batch[0].bytes(), 1);
    std::atomic<pid_t> waiter{0};
    std::jthread committing([&] {
      waiter = gettid();
      batch.commit();
    });
    while (waiter == 0) std::this_thread::yield();
    await_sleep(waiter);
    CHECK(receiver.clear() == 0);
    if (!complete) {
      CHECK(same(receive(receiver)[0].bytes(), large));
    } else if (status_of(receiver, no_wait) == Status::empty) {
      committing.join();
      CHECK(receiver.clear() == 1);
    }
  }
  send_number(sender, 2);
  CHECK(receive_number(receiver) == 2);
}

TEST_CASE("what cannot be sliced is refused before anything is sent") {
  Receiver receiver("", {.senders = 1, .capacity = mib, .max_dataset = 2 * mib});
  Sender sender(receiver.handle());
  const Buffer large(mib);
  CHECK_FAILS(too_large, "give a timeout", sender.send({bytes_view(large)}, no_wait));
  CHECK_FAILS(too_large, "give a timeout", sender.reserve({bytes_spec(mib)}, no_wait));
  CHECK_FAILS(too_large, "max_dataset",
              sender.send({bytes_view(large), bytes_view(large), bytes_view(large)}));
  CHECK_FAILS(too_large, "max_dataset", sender.reserve({bytes_spec(std::size_t{1} << 55U)}));
  send_number(sender, 1);
  CHECK(receive(receiver).sequence() == 0);
}

TEST_CASE("a batch of 38 MB passes a named channel in a 64 MB /dev/shm") {
  with_small_shm("64m", [] {
    Receiver receiver("train", {.senders = 2});
    const auto send = [] {
      Sender sender("train");
      send_pattern(sender, 38 * mib, sender.lane());
      sender.finish();
    };
    const Child first(send);
    const Child second(send);
    for (int count = 0; count < 2; ++count) {
      const Dataset dataset = receive(receiver);
      expect(is_pattern(dataset[0].bytes(), 38 * mib, dataset.lane()), "it is whole");
    }
  });
}

TEST_CASE("a tensor over 4 GiB arrives whole") {
  if (sanitized || std::getenv("RINGFEED_TEST_HUGE") == nullptr) {
    test::skip("it takes 5 GiB of memory; set RINGFEED_TEST_HUGE=1 in a release build");
    return;
  }
  constexpr std::size_t size = 4100 * mib;
  Receiver receiver("", {.senders = 1, .capacity = 64 * mib});
  const Child child([&] {
    Sender sender(receiver.handle());
    Reservation batch = sender.reserve({bytes_spec(size)});
    fill(batch[0].bytes().last(mib), 1);
    batch.commit();
  });
  CHECK(is_pattern(receive(receiver)[0].bytes().subspan(size - mib), mib, 1));
}

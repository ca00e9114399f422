// One stream to several receiver processes.
#include "device/drains.hpp"
#include "device/fresh_driver.hpp"

namespace {

using SeatState = ReceiverStatus::State;

// Receives datasets `first` to `end`, of which the odd ones are large.
void receive_patterns(Receiver& receiver, std::uint64_t first, std::uint64_t end) {
  for (std::uint64_t seed = first; seed < end; ++seed) {
    const Dataset dataset = receive(receiver);
    expect(is_pattern(dataset[0].bytes(), seed % 2 * 100 * kib, seed), "each arrives, in order");
  }
}

void send_patterns(Sender& sender, std::uint64_t end) {
  for (std::uint64_t seed = 0; seed < end; ++seed) send_pattern(sender, seed % 2 * 100 * kib, seed);
}

}  // namespace

TEST_CASE("a receiver that dies is dropped and reported, and the rest go on with no copy") {
  const std::string name = unique_name();
  const ReceiverOptions options{.senders = 1, .depth = 2, .receivers = 3};
  const auto survive = [&] {
    Receiver receiver(name, options);
    receive_patterns(receiver, 0, 60);
    expect(status_of(receiver) == Status::end, "the epoch ends");
    expect(receiver.stats().copied_bytes == 0, "nothing is copied");
  };
  Child first(survive);
  Child second(survive);
  Child doomed([&] {
    Receiver receiver(name, options);
    receive_patterns(receiver, 0, 5);
    const Dataset kept = receive(receiver);
    raise(SIGKILL);
  });
  const pid_t doomed_pid = doomed.pid();

  Sender sender(name);
  send_patterns(sender, 60);
  for (const ReceiverStatus& seat : sender.receivers()) {
    CHECK(seat.state == (seat.pid == doomed_pid ? SeatState::died : SeatState::reading));
  }
  sender.finish();
  CHECK(first.join() == 0);
  CHECK(second.join() == 0);
  CHECK(doomed.join() == -SIGKILL);
  CHECK(std::ranges::count(sender.receivers(), SeatState::closed, &ReceiverStatus::state) == 2);
  CHECK_THROWS_AS(send_pattern(sender, 8, 0), ReceiverGone);
}

TEST_CASE("the slowest receiver sets the pace, even one that has yet to come") {
  Receiver quick("", {.depth = 2, .receivers = 2});
  Sender sender(quick.handle());
  send_patterns(sender, 2);
  receive_patterns(quick, 0, 2);
  CHECK(sender.receivers().at(1).state == SeatState::awaited);
  CHECK_FALSE(sender.reserve({bytes_spec(1)}, 20ms));

  Receiver late(quick.handle());
  CHECK(sender.receivers().at(1).pid == getpid());
  receive_patterns(late, 0, 1);
  CHECK(sender.reserve({bytes_spec(1)}, patience));
  CHECK_FAILS(seat_taken, "every seat", Receiver(quick.handle()));
}

TEST_CASE_FIXTURE(FreshDriver, "a device that fails leaves a broadcast, and the others go on") {
  CHECK_FAILS(invalid_argument, "has 0 devices", broadcast("", {}));
  std::vector<Drain> drains =
      broadcast("", {open_device("cuda"), open_device("host")}, {.depth = 1});
  Sender sender(drains[0].handle());
  fake_cuda::inject("cuMemcpyHtoDAsync_v2", 700);
  for (std::uint64_t seed = 0; seed < 8; ++seed) {
    send_pattern(sender, mib, seed);
    CHECK(got(drains[1], mib, seed));
  }
  CHECK_FAILS(device_failed, "(700)", status_of(drains[0]));
  CHECK(sender.receivers().at(0).state == SeatState::closed);
}

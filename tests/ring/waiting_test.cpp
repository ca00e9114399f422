#include <sys/syscall.h>

#include <csignal>
#include <random>
#include <thread>

#include "bell.hpp"
#include "ring/rings.hpp"
#include "support/sandbox.hpp"

namespace {

// A lost wake-up would be hidden by the next look at the other side, a tenth of a second later. So
// this checks the bell itself: ringing leaves no one marked asleep who has not seen the news.
void ring_at_every_moment() {
  detail::Bell bell{};
  detail::Party party{};
  std::atomic<int> published{0};
  std::atomic<int> seen{0};
  constexpr int rounds = 3000;
  const std::jthread sleeping([&] {
    detail::Sleeper sleeper(bell, party);
    detail::Deadline deadline(patience);
    for (int round = 1; round <= rounds; ++round) {
      // Now and then it has been busy, and ringers skip their fence.
      for (int times = round % 3; times > 0; --times) sleeper.note_progress();
      bell.ringer_cpu = static_cast<std::uint32_t>(sched_getcpu() + 1);  // No spinning.
      sleeper.wait([&] { return published.load(std::memory_order_acquire) >= round; }, deadline);
      seen = round;
    }
  });
  const detail::Ringer ringer;
  std::mt19937 random(4);
  int lost = 0;
  for (int round = 1; round <= rounds; ++round) {
    for (auto delay = random() % 400; delay > 0; --delay) seen.load();
    const auto start = detail::now();
    published.store(round, std::memory_order_release);
    ringer.ring(bell);
    while (seen < round) std::this_thread::yield();
    if (detail::now() - start > detail::longest_sleep * 9 / 10) ++lost;
  }
  // A busy machine may stall a thread that long, but hardly ever.
  expect(lost < 5, "no wake-up is lost");
}

std::uint32_t state_of(const detail::Bell& bell) { return bell.state.load(); }

}  // namespace

TEST_CASE("no wake-up is lost") { CHECK_NOTHROW(ring_at_every_moment()); }

TEST_CASE("no wake-up is lost where membarrier is refused") {
  if (lacks_seccomp()) return;
  CHECK(Child([] {
          refuse_system_call(SYS_membarrier, EPERM);
          ring_at_every_moment();
        }).join() == 0);
}

TEST_CASE("a commit wakes the receiver, and a pop or a dropped lease wakes the sender") {
  const std::string name = unique_name();
  const Gate proceed;
  const Gate waiting;
  Child receiver([&] {
    Reader reader(name, {.depth = 1});
    ring::Lease kept = keep(reader);
    waiting.open();
    proceed.wait();
    kept = {};
    waiting.open();
    proceed.wait();
    pop_kind(reader);
    waiting.open();
    sleep_until_killed();
  });
  Writer writer(name);
  const auto segment = segment_of(name);

  // A stopped process cannot clear its own mark, so whoever clears it has rung.
  const auto freeze_asleep = [](const Child& child, const detail::Bell& bell) {
    do {
      child.resume();
      await_sleep(child.pid());
      child.stop();
    } while ((state_of(bell) & detail::bell_asleep) == 0);
  };
  const detail::Bell& seat_bell = segment->header().seats[0].bell;
  freeze_asleep(receiver, seat_bell);
  put(writer, mib, 0);
  CHECK((state_of(seat_bell) & detail::bell_asleep) == 0);
  receiver.resume();
  waiting.wait();

  put(writer, 1, 1);
  writer = Writer(name, {.lane = 1});
  const Child sender([&] {
    Writer blocked(name, {.lane = 0});
    put(blocked, 1, 2);
  });
  for (int step = 0; step < 2; ++step) {
    freeze_asleep(sender, segment->sender_bell(0));
    proceed.open();
    waiting.wait();
    CHECK((state_of(segment->sender_bell(0)) & detail::bell_asleep) == 0);
  }
  receiver.kill();
  unlink(path_of(name).c_str());
}

TEST_CASE("a timeout is not cut short by signals") {
  CHECK(Child([] {
          struct sigaction action {};
          action.sa_handler = [](int) {};
          sigaction(SIGALRM, &action, nullptr);
          ualarm(1000, 1000);
          Reader reader("");
          const auto start = std::chrono::steady_clock::now();
          expect(reader.peek(150ms) == nullptr, "nothing arrives");
          expect(std::chrono::steady_clock::now() - start >= 150ms, "the time is up");
        }).join() == 0);
}

TEST_CASE("stop wakes both sides, after what was committed") {
  Reader reader("", {.depth = 1});
  Writer writer(reader.handle());
  put(writer, 10, 1);
  std::jthread stopping([&, waiter = gettid()] {
    await_sleep(waiter);
    reader.stop();
  });
  CHECK_FAILS(stopped, "stopped by its receiver", writer.write({}, patience));
  stopping.join();
  CHECK(got(reader, 10, 1));
  CHECK_FAILS(stopped, "was stopped", reader.peek(patience));
  CHECK_FAILS(stopped, "stopped by its receiver", Writer(reader.handle()));
}

TEST_CASE("stopping a writer stops no other") {
  Reader reader("", {.depth = 1});
  Writer writer(reader.handle());
  put(writer, 10, 1);
  const std::jthread stopping([&, waiter = gettid()] {
    await_sleep(waiter);
    writer.stop();
  });
  CHECK_FAILS(stopped, "the sender was stopped", writer.write({}, patience));
  CHECK(Writer(reader.handle()).write({}) == Status::ok);
}

TEST_CASE("two sides make progress on one CPU") {
  CHECK(Child([] {
          pin_to_one_cpu();
          Reader reader("", {.depth = 1});
          const Child sender([&] {
            Writer writer(reader.handle());
            for (std::size_t index = 0; index < 5000; ++index) put(writer, 8, index);
          });
          for (std::size_t index = 0; index < 5000; ++index)
            expect(got(reader, 8, index), "it came");
        }).join() == 0);
}

// What a channel must stand. ring/surroundings_test.cpp has more, for each step of the ring.
#include <sched.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <thread>

#include "address.hpp"
#include "channel/channels.hpp"
#include "support/sandbox.hpp"

namespace {

/// Receives to the end of the epoch, and returns how many came. Each is pattern(size, sequence).
std::uint64_t receive_patterns(Receiver& receiver, std::size_t (*size_of)(std::uint64_t)) {
  std::uint64_t count = 0;
  Dataset dataset;
  Status status = Status::ok;
  for (; (status = receiver.receive(dataset, patience)) == Status::ok; ++count) {
    expect(is_pattern(dataset[0].bytes(), size_of(dataset.sequence()), dataset.sequence()),
           "each dataset is intact");
  }
  expect(status == Status::end, "the epoch ends");
  return count;
}

std::size_t mixed_size(std::uint64_t sequence) {
  return sequence % 50 == 49 ? 700 * kib : sequence % 5 == 4 ? 40 * kib : 300;
}

void send_patterns(Sender& sender, std::uint64_t count) {
  for (std::uint64_t seed = 0; seed < count; ++seed) send_pattern(sender, mixed_size(seed), seed);
  sender.finish();
}

}  // namespace

TEST_CASE("a 64 MB /dev/shm that fills while a stream runs is an error, and the stream goes on") {
  with_small_shm("64m", [] {
    Receiver receiver("stream", {.senders = 1});
    const auto growing = [](std::uint64_t sequence) { return 40 * kib << sequence / 8; };
    Child sending([&] {
      Sender sender("stream");
      int refusals = 0;
      for (std::uint64_t seed = 0; seed < 64; ++seed) {
        if (seed == 20) fill_shm();
        try {
          send_pattern(sender, growing(seed), seed);
        } catch (const Error& error) {
          expect(error.code() == Errc::out_of_shared_memory, error.what());
          ++refusals;
          std::filesystem::remove("/dev/shm/filler");
          send_pattern(sender, growing(seed), seed);
        }
      }
      expect(refusals == 1, "it ran out once");
      sender.finish();
    });
    expect(receive_patterns(receiver, growing) == 64 && sending.join() == 0, "nothing is lost");
  });
}

TEST_CASE("with no descriptor to spare, a stream grows, and a death is still noticed") {
  CHECK(Child([] {
          Receiver receiver("", {.senders = 2, .capacity = mib});
          Sender sender(receiver.handle(), {.lane = 0});
          send_and_die(receiver.handle(), 1, {});
          rlimit limit{};
          getrlimit(RLIMIT_NOFILE, &limit);
          const rlimit none{0, limit.rlim_max};
          if (!sanitized) setrlimit(RLIMIT_NOFILE, &none);  // A sanitizer needs some of its own.
          caught<SenderDied>([&] { return status_of(receiver); });
          for (std::size_t size = 100; size < 500 * kib; size *= 2) {
            send_pattern(sender, size, 1);
            expect(is_pattern(receive(receiver)[0].bytes(), size, 1), "it arrives");
          }
        }).join() == 0);
}

TEST_CASE("under ulimit -v a huge capacity costs nothing, and what does not fit is an error") {
  if (sanitized || emulated()) {
    test::skip("a sanitizer or an emulator cannot run with its address space limited");
    return;
  }
  CHECK(Child([] {
          std::size_t pages = 0;
          std::ifstream("/proc/self/statm") >> pages;
          const rlimit limit{pages * detail::page_size() + 64 * mib, RLIM_INFINITY};
          setrlimit(RLIMIT_AS, &limit);
          Receiver receiver("", {.capacity = 1024 * detail::gib});
          Sender sender(receiver.handle());
          expect(fails(Errc::system, "ulimit -v",
                       [&] { return sender.reserve({bytes_spec(128 * mib)}); }),
                 "the remedy is named");
          send_pattern(sender, mib, 1);
          expect(is_pattern(receive(receiver)[0].bytes(), mib, 1), "sending goes on");
        }).join() == 0);
}

TEST_CASE("a process may fork while its other threads join, send and leave") {
  if (sanitized || emulated()) {
    test::skip("a sanitizer's or an emulator's own locks do not survive such a fork");
    return;
  }
  Receiver receiver("", {.capacity = mib});
  std::atomic<std::uint64_t> sent = 0;
  std::vector<std::jthread> threads;
  for (const std::size_t size : {std::size_t{100}, 40 * kib}) {
    threads.emplace_back([&, size](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        Sender sender(receiver.handle());
        if (sender.send({bytes_view(pattern(size, 3))}, no_wait) == Status::ok) ++sent;
        sender.finish();
      }
    });
  }
  std::uint64_t received = 0;
  const auto receive_waiting = [&] {
    for (Dataset dataset; receiver.size() != 0; ++received) {
      dataset = receive(receiver);
      REQUIRE(is_pattern(dataset[0].bytes(), dataset[0].bytes().size(), 3));
    }
  };
  for (int forks = 0; forks < 40; ++forks, ++sent) {
    Child child([&] {
      alarm(60);
      Sender sender(receiver.handle());
      send_pattern(sender, 40 * kib, 3);
      sender.finish();
    });
    for (siginfo_t ended{}; ended.si_pid == 0; std::this_thread::sleep_for(100us)) {
      receive_waiting();
      waitid(P_PID, static_cast<id_t>(child.pid()), &ended, WEXITED | WNOHANG | WNOWAIT);
    }
    REQUIRE(child.join() == 0);
  }
  for (std::jthread& thread : threads) thread.request_stop();
  threads.clear();
  receive_waiting();
  CHECK(received == sent);
}

TEST_CASE("a receiver's forked child that outlives it hides no death, and blocks no successor") {
  const std::string name = unique_name();
  const Gate made;
  const Gate forked;
  const Gate over;
  Child parent([&] {
    Receiver receiver(name, {.depth = 1});
    made.open();
    const Dataset kept = receive(receiver);
    if (fork() == 0) {
      forked.open();
      over.wait();
      _exit(0);
    }
    sleep_until_killed();
  });
  made.wait();
  Sender sender(name, {.await_restart = forever});
  Sender hasty(name);
  send_pattern(sender, mib, 1);
  forked.wait();
  send_number(hasty, 1);
  parent.kill();
  CHECK_FAILS(receiver_gone, "died", send_number(hasty, 2));
  Receiver successor(name, {.take_over = true});
  Dataset repeat;
  CHECK(successor.receive_from(sender.lane(), repeat, patience) == Status::ok);
  CHECK(is_pattern(repeat[0].bytes(), mib, 1));
  over.open();
}

TEST_CASE("senders in PID namespaces of their own, each process 1, are told apart") {
  const std::string name = unique_name();
  Receiver receiver(name, {.senders = 2});
  const Gate may_finish;
  constexpr int not_allowed = 77;
  const auto in_namespace = [](const std::function<void()>& body) {
    return Child([&] {
      if (unshare(CLONE_NEWPID) != 0 && unshare(CLONE_NEWUSER | CLONE_NEWPID) != 0)
        _exit(not_allowed);
      _exit(Child(body).join());
    });
  };
  if (in_namespace([] { expect(getpid() == 1, "it is process 1"); }).join() == not_allowed) {
    test::skip("this system does not let the test make a PID namespace");
    return;
  }
  Child lasting = in_namespace([&] {
    Sender sender(name, {.lane = 0});
    send_number(sender, 1);
    may_finish.wait();
    sender.finish();
  });
  CHECK(receive_number(receiver) == 1);
  Child dying = in_namespace([&] {
    Sender sender(name, {.lane = 1});
    send_number(sender, 2);
    _exit(0);
  });
  CHECK(receive_number(receiver) == 2);
  CHECK(caught<SenderDied>([&] { return status_of(receiver); }).lane() == 1);
  CHECK(status_of(receiver, 250ms) == Status::empty);
  may_finish.open();
  CHECK(caught<SenderDied>([&] { return status_of(receiver); }).ends_epoch());
  CHECK(lasting.join() == 0);
}

TEST_CASE("a storm of signals disturbs no wait, growth or slice") {
  const auto start_storm = [] {
    struct sigaction action {};  // Without SA_RESTART, so that system calls are interrupted.
    action.sa_handler = [](int) {};
    sigaction(SIGALRM, &action, nullptr);
    ualarm(200, 200);
  };
  const std::string name = unique_name();
  Child sending([&] {
    start_storm();
    Sender sender(name);
    send_patterns(sender, 500);
  });
  Child receiving([&] {
    start_storm();
    std::this_thread::sleep_for(20ms);  // The sender waits for the name too.
    Receiver receiver(name, {.senders = 1, .depth = 1, .capacity = mib});
    expect(receive_patterns(receiver, mixed_size) == 500, "all arrive");
  });
  CHECK(sending.join() == 0);
  CHECK(receiving.join() == 0);
}

TEST_CASE("stamps, sequence numbers and bookmarks wrap, across the death of either side") {
  for (const unsigned bits : {detail::Bookmark::count_bits, 32U}) {
    const std::string name = unique_name();
    const std::uint64_t start = (std::uint64_t{1} << bits) - 5;
    const ReceiverOptions options{.senders = 1, .depth = 16, .take_over = true};
    // Leaves the lane as it would be after that many entries.
    Child([&] {
      const Receiver receiver(name, options);
      Sender(name).finish();
      const detail::Address address(name);
      const detail::Lane lane = address.open(address.find())->map_lane(0, detail::Pages::expect);
      for (std::uint64_t entry = start - lane.slot_mask - 1; entry < start; ++entry) {
        lane.slot(entry).stamp = detail::stamp_of(entry);
        lane.slot(entry).sequence = static_cast<std::uint32_t>(start);
        lane.slot(entry).body =
            detail::SlotBody{0, 0, 0, ring::Entry::Kind::left, detail::only_part}.pack();
      }
      lane.control->head = lane.control->records = lane.control->cursors[0].tail = start;
      lane.control->cursors[0].bookmark = detail::Bookmark{start, start}.pack();
      raise(SIGKILL);
    }).join();

    Child first([&] {
      Receiver receiver(name, options);
      for (int number = 0; number < 7; ++number)
        expect(receive_number(receiver) == number, "order");
      raise(SIGKILL);
    });
    Child([&] {
      Sender sender(name, {.await_restart = forever});
      for (int number = 0; number < 9; ++number) send_number(sender, number);
      raise(SIGKILL);
    }).join();
    REQUIRE(first.join() == -SIGKILL);
    Receiver second(name, options);
    send_and_finish(name, {}, {9});
    for (std::uint64_t number = 6; number < 10; ++number) {
      if (number == 9) caught<SenderDied>([&] { return status_of(second); });
      const Dataset dataset = receive(second);
      CHECK(dataset.sequence() == start + number);
      CHECK(dataset[0].as<std::int64_t>()[0] == number);
    }
    CHECK(status_of(second) == Status::end);
  }
}

TEST_CASE("64 senders and their receiver share one CPU") {
  CHECK(Child([] {
          pin_to_one_cpu();
          Receiver receiver("", {.senders = 64, .depth = 2, .capacity = mib});
          std::vector<Child> senders;
          senders.reserve(64);
          for (std::uint32_t lane = 0; lane < 64; ++lane) {
            senders.emplace_back([&] {
              Sender sender(receiver.handle(), {.lane = lane});
              send_patterns(sender, 60);
            });
          }
          expect(receive_patterns(receiver, mixed_size) == 64 * std::uint64_t{60}, "all arrive");
          for (Child& sender : senders) expect(sender.join() == 0, "each sender ends well");
        }).join() == 0);
}

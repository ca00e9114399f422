// Memory that someone can still see is never reused, and what no one needs goes back.
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <fstream>
#include <random>
#include <thread>

#include "channel/channels.hpp"
#include "dataset_writer.hpp"
#include "support/sandbox.hpp"

namespace {

std::size_t file_memory(const Receiver& receiver) {
  struct stat status {};
  stat(receiver.handle().substr(0, receiver.handle().find('@')).c_str(), &status);
  return static_cast<std::size_t>(status.st_blocks) * 512;
}

std::size_t heap_memory() {
  std::ifstream status("/proc/self/status");
  std::size_t size = 0;
  for (std::string word; status >> word && word != "RssAnon:";) {
  }
  status >> size;
  return size * kib;
}

template <class Condition>
bool comes_true(Condition condition) {
  for (int look = 0; look < 1200 && !condition(); ++look) std::this_thread::sleep_for(50ms);
  return condition();
}

std::vector<Dataset> keep_a_burst(Sender& sender, Receiver& receiver) {
  std::vector<Dataset> kept;
  for (std::size_t index = 0; index < 24; ++index) {
    send_pattern(sender, 2 * mib, index);
    kept.push_back(receive(receiver));
  }
  return kept;
}

}  // namespace

TEST_CASE("a forked child keeps the batches that it inherits, and stalls no sender") {
  Receiver receiver("", {.senders = 1, .capacity = mib});
  Sender sender(receiver.handle());
  const Gate go;
  std::vector<std::unique_ptr<Child>> children;
  for (std::uint64_t seed = 0; seed < 8; ++seed) {  // Together, twice the capacity.
    send_pattern(sender, 256 * kib, seed);
    const Dataset batch = receive(receiver);
    children.push_back(std::make_unique<Child>([&] {
      go.wait();
      expect(is_pattern(batch[0].bytes(), 256 * kib, seed), "its batch is as it was");
      fill(batch[0].bytes(), 99);
    }));
  }
  send_pattern(sender, 256 * kib, 8);
  const Dataset later = receive(receiver);
  for (std::size_t nth = 0; nth < children.size(); ++nth) go.open();
  for (const auto& child : children) CHECK(child->join() == 0);
  CHECK(is_pattern(later[0].bytes(), 256 * kib, 8));
  CHECK(receiver.stats().copied_bytes == 0);
}

TEST_CASE("a fork loses no write that another thread is making to a batch") {
  if (emulated()) {
    test::skip("the emulator cannot fork among threads");
    return;
  }
  Receiver receiver("", {.senders = 1});
  Sender sender(receiver.handle());
  const std::vector<std::int64_t> zeros(mib);
  for (int round = 0; round < 4; ++round) {
    sender.send({TensorView(zeros)});
    const Dataset batch = receive(receiver);
    const std::span<std::int64_t> counts = batch[0].as<std::int64_t>();
    std::int64_t laps = 0;
    std::jthread counting([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); ++laps) {
        for (std::size_t nth = 0; nth < counts.size(); nth += 512) ++counts[nth];
      }
    });
    std::this_thread::sleep_for(2ms);
    CHECK(Child([] {}).join() == 0);
    counting.request_stop();
    counting.join();
    for (std::size_t nth = 0; nth < counts.size(); nth += 512) REQUIRE(counts[nth] == laps);
  }
}

TEST_CASE("each receiver of a broadcast may write to its batch, and no other sees that") {
  Receiver first("", {.senders = 1, .receivers = 2});
  Receiver second(first.handle());
  Sender sender(first.handle());
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    send_pattern(sender, mib, seed);
    for (Receiver* receiver : {&first, &second}) {
      const Dataset batch = receive(*receiver);
      CHECK(is_pattern(batch[0].bytes(), mib, seed));
      fill(batch[0].bytes(), 99);
    }
  }
  CHECK(first.stats().copied_bytes == 0);
}

TEST_CASE("a draft that outlives its sender neither shows nor reaches the next one's datasets") {
  Receiver receiver("", {.senders = 1});
  const auto draft = detail::DatasetWriter(receiver.handle(), {}).drafts().make(mib);
  fill({draft->data(), mib}, 1);
  CHECK_THROWS_AS(receive(receiver), SenderAborted);
  Sender successor(receiver.handle());
  send_pattern(successor, mib, 2);
  CHECK(is_pattern({draft->data(), mib}, mib, 1));
  fill({draft->data(), mib}, 3);
  CHECK(is_pattern(receive(receiver)[0].bytes(), mib, 2));
}

TEST_CASE("what a burst took goes back, though no one makes a call") {
  // All at once, as each takes seconds: one is idle, one quiet, and one left by its sender.
  std::vector<Receiver> receivers;
  std::vector<std::optional<Sender>> senders;
  std::vector<std::vector<Dataset>> kept;
  for (int channel = 0; channel < 3; ++channel) {
    receivers.emplace_back("", ReceiverOptions{.senders = 1, .capacity = 256 * mib});
    senders.emplace_back(receivers.back().handle());
    kept.push_back(keep_a_burst(*senders.back(), receivers.back()));
    REQUIRE(file_memory(receivers.back()) > 48 * mib);
  }
  senders[2].reset();
  for (std::vector<Dataset>& burst : kept) burst.resize(1);

  CHECK(comes_true([&] {
    send_pattern(*senders[1], 64 * kib, 0);
    receive(receivers[1]);
    return file_memory(receivers[0]) < 8 * mib && file_memory(receivers[1]) < 24 * mib &&
           file_memory(receivers[2]) < 8 * mib;
  }));
  for (const std::vector<Dataset>& burst : kept) CHECK(is_pattern(burst[0][0].bytes(), 2 * mib, 0));
  send_pattern(*senders[0], 2 * mib, 7);
  CHECK(is_pattern(receive(receivers[0])[0].bytes(), 2 * mib, 7));
}

TEST_CASE("so does the heap that batches were copied to") {
  if (sanitized || emulated()) {
    test::skip("a sanitizer or an emulator holds memory of its own");
    return;
  }
  Receiver receiver("", {.senders = 1, .capacity = 8 * mib});
  Sender sender(receiver.handle());
  std::vector<Dataset> kept = keep_a_burst(sender, receiver);
  const std::size_t at_most = heap_memory();
  kept.clear();
  CHECK(comes_true([&] { return heap_memory() < at_most - 32 * mib; }));
}

TEST_CASE("a lane stays near its capacity where holes cannot be punched") {
  if (lacks_seccomp()) return;
  CHECK(Child([] {
          refuse_system_call(SYS_fallocate, EOPNOTSUPP, 1, FALLOC_FL_PUNCH_HOLE);
          Receiver receiver("", {.senders = 1, .capacity = 8 * mib});
          Sender sender(receiver.handle());
          std::mt19937 random(1);
          std::vector<std::pair<std::uint64_t, Dataset>> kept(4);
          for (std::uint64_t seed = 0; seed < 300; ++seed) {
            send_pattern(sender, 32 * kib + random() % (4 * mib - 64 * kib) / (1U << random() % 6),
                         seed);
            auto& [old_seed, old] = kept[random() % kept.size()];
            expect(old.empty() || is_pattern(old[0].bytes(), old[0].bytes().size(), old_seed),
                   "a kept batch is intact");
            old = receive(receiver);
            old_seed = seed;
          }
          expect(file_memory(receiver) < 14 * mib, "the file is under twice the capacity");
        }).join() == 0);
}

TEST_CASE("a channel fits itself to the limit on a file's size") {
  CHECK(Child([] {
          const rlimit limit{256 * mib, 256 * mib};
          setrlimit(RLIMIT_FSIZE, &limit);
          for (const ReceiverOptions& options :
               {ReceiverOptions{}, {.senders = 16}, {.senders = 16, .capacity = 1024 * mib}}) {
            Receiver receiver("", options);
            for (std::uint32_t lane = 0; lane < 16; ++lane) {
              Sender sender(receiver.handle(), {.lane = lane});
              send_pattern(sender, mib, lane);
              expect(is_pattern(receive(receiver)[0].bytes(), mib, lane), "each lane has blocks");
              sender.finish();
            }
          }
        }).join() == 0);
}

TEST_CASE("without locks on open file descriptions, deaths are still told from lives") {
  if (lacks_seccomp()) return;
  CHECK(Child([] {
          static_assert((F_OFD_GETLK & F_OFD_SETLK & 32) != 0);
          refuse_system_call(SYS_fcntl, EINVAL, 1, 32);
          const std::string name = unique_name();
          Receiver receiver(name, {.senders = 3});
          Sender neighbour(name, {.lane = 0});
          expect(fails(Errc::lane_taken, "has a sender", [&] { return Sender(name, {.lane = 0}); }),
                 "a lane is held");
          // Each of these opens and closes the file, which must cost no lock and no descriptor.
          const int next_descriptor = detail::Descriptor(dup(0)).get();
          for (int round = 0; round < 20; ++round)
            caught([&] { return Sender(name, {.lane = 0}); });
          expect(detail::Descriptor(dup(0)).get() == next_descriptor, "descriptors are used again");

          send_and_die(name, 1, {7});
          expect(receive_number(receiver) == 7, "another process finds the receiver");
          expect(caught<SenderDied>([&] { return status_of(receiver); }).lane() == 1,
                 "the death is seen");
          expect(status_of(receiver, 300ms) == Status::empty,
                 "the neighbour is not taken for dead");
          send_number(neighbour, 8);
          expect(receive_number(receiver) == 8, "nor is the receiver");
        }).join() == 0);
}

TEST_CASE("a receiver that an exception destroys leaves its channel to a successor") {
  const std::string name = unique_name();
  std::optional<Sender> sender;
  Dataset kept;
  CHECK_THROWS(([&] {
    Receiver receiver(name, {.senders = 1, .capacity = 4 * mib});
    sender.emplace(name, SenderOptions{.await_restart = patience});
    for (std::uint64_t seed = 0; seed < 2; ++seed) send_pattern(*sender, mib / 2, seed);
    kept = receive(receiver);
    const Dataset in_hand = receive(receiver);
    throw std::runtime_error("a bug");
  }()));

  Receiver successor(name, {.senders = 1, .take_over = true});
  CHECK(is_pattern(receive(successor)[0].bytes(), mib / 2, 1));
  for (std::uint64_t seed = 2; seed < 8; ++seed) {
    send_pattern(*sender, mib / 2, seed);
    CHECK(is_pattern(receive(successor)[0].bytes(), mib / 2, seed));
  }
  CHECK(is_pattern(kept[0].bytes(), mib / 2, 0));
}

TEST_CASE("what is not sent after finish() leaves it a clean end") {
  Receiver receiver("", {.senders = 1, .depth = 1, .capacity = mib});
  {
    Sender sender(receiver.handle());
    sender.finish();
    sender.reserve({bytes_spec(64 * kib)}).discard();
    CHECK(sender.send({bytes_view(pattern(4 * mib, 0))}, 10ms) == Status::full);
  }
  CHECK(status_of(receiver) == Status::end);
  for (int look = 0; look < 3; ++look) CHECK(status_of(receiver, 10ms) == Status::empty);
}

TEST_CASE("a forked child can neither fill its parent's reservation nor send beside it") {
  Receiver receiver("", {.senders = 1});
  Sender sender(receiver.handle());
  const Reservation batch = sender.reserve({TensorSpec{DType::uint8, {1 << 20}}});
  CHECK(Child([&] {
          expect(fails(Errc::invalid_argument, "fork", [&] { return batch[0]; }), "no view");
          expect(fails(Errc::invalid_argument, "fork", [&] { send_pattern(sender, mib, 1); }),
                 "no send");
        }).join() == 0);
}

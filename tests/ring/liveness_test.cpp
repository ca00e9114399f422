#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>

#include "ring/rings.hpp"

namespace {

// A sender that commits two records and has a third half written.
Child start_doomed_writer(const std::string& handle) {
  const Gate ready;
  Child child([&] {
    Writer writer(handle, {.lane = 0});
    put(writer, 10, 0);
    put(writer, mib, 1);
    fill(writer.reserve(mib).value(), 2);
    ready.open();
    sleep_until_killed();
  });
  ready.wait();
  return child;
}

}  // namespace

TEST_CASE("a death is reported once, after what was committed") {
  Reader reader("");
  start_doomed_writer(reader.handle()).kill();
  CHECK(got(reader, 10, 0));
  CHECK(got(reader, mib, 1));
  CHECK(pop_kind(reader) == Kind::died);
  CHECK(reader.peek(250ms) == nullptr);

  Writer successor(reader.handle(), {.lane = 0});
  put(successor, mib, 3);
  CHECK(next(reader).sequence == 2);
  CHECK(got(reader, mib, 3));
}

TEST_CASE("a death is reported in its place, though a successor came first") {
  Reader reader("", {.senders = 1, .depth = 10});
  start_doomed_writer(reader.handle()).kill();
  start_doomed_writer(reader.handle()).kill();
  Writer successor(reader.handle());
  put(successor, mib, 3);
  for (int death = 0; death < 2; ++death) {
    CHECK(got(reader, 10, 0));
    CHECK(got(reader, mib, 1));
    CHECK(pop_kind(reader) == Kind::died);
  }
  CHECK(got(reader, mib, 3));
  // The blocks that the dead had reserved were inherited.
  CHECK(memory_of(*segment_of(reader.handle())) < 4 * mib);
}

TEST_CASE("a successor leaves alone a block that is still kept") {
  Reader reader("");
  start_doomed_writer(reader.handle()).kill();
  CHECK(got(reader, 10, 0));
  const ring::Lease kept = keep(reader);
  CHECK(pop_kind(reader) == Kind::died);
  Writer successor(reader.handle(), {.lane = 0});
  CHECK(fill_lane(successor, mib) == 4);
  CHECK(is_pattern(kept.bytes(), mib, 1));
}

TEST_CASE("a death is noticed while another lane keeps the receiver busy") {
  Reader reader("");
  Child doomed = start_doomed_writer(reader.handle());
  Writer busy(reader.handle());
  doomed.kill();
  const auto give_up = std::chrono::steady_clock::now() + patience.duration();
  do {
    fill_lane(busy, 8);
    REQUIRE(std::chrono::steady_clock::now() < give_up);
  } while (pop_kind(reader) != Kind::died);
}

TEST_CASE("a stopped sender is not dead, and holds up no other") {
  Reader reader("");
  const Child stopped = start_doomed_writer(reader.handle());
  stopped.stop();
  CHECK(got(reader, 10, 0));
  CHECK(got(reader, mib, 1));
  Writer other(reader.handle());
  put(other, mib, 5);
  CHECK(got(reader, mib, 5));
  CHECK(reader.peek(300ms) == nullptr);
}

TEST_CASE("a sender learns that its receiver died, waiting or not") {
  for (const std::uint32_t depth : {1U, 60'000U}) {
    const std::string name = unique_name();
    Child receiver([&] {
      const Reader reader(name, {.depth = depth});
      sleep_until_killed();
    });
    Writer writer(name);
    receiver.kill();
    CHECK_FAILS(receiver_gone, "died", [&] {
      while (writer.write({}, patience) == Status::ok) usleep(1000);
    }());
  }
}

TEST_CASE("a sender's forked child does not keep it alive") {
  Reader reader("");
  const Gate forked;
  const Gate over;
  Child parent([&] {
    Writer writer(reader.handle());
    put(writer, mib, 0);
    if (fork() == 0) {
      forked.open();
      over.wait();
      _exit(0);
    }
    sleep_until_killed();
  });
  forked.wait();
  parent.kill();
  CHECK(got(reader, mib, 0));
  CHECK(pop_kind(reader) == Kind::died);
  over.open();
}

TEST_CASE("what a child inherits does nothing and releases nothing") {
  const std::string name = unique_name();
  std::optional<Reader> reader(std::in_place, name);
  std::optional<Writer> writer(std::in_place, name);
  put(*writer, mib, 0);
  ring::Lease kept = keep(*reader);
  CHECK(Child([&] {
          expect(fails(Errc::invalid_argument, "fork", [&] { return writer->write({}); }), "write");
          expect(fails(Errc::invalid_argument, "fork", [&] { return reader->peek(); }), "peek");
          reader->stop();
          kept = {};
          writer.reset();
          reader.reset();
        }).join() == 0);

  CHECK(reader->peek(250ms) == nullptr);
  CHECK(fill_lane(*writer, mib) == 4);
  CHECK(is_pattern(kept.bytes(), mib, 0));
  CHECK(Writer(name).lane() == 1);
}

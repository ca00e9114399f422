#include <sys/resource.h>

#include <csignal>

#include "ring/rings.hpp"
#include "support/sandbox.hpp"

TEST_CASE("every seat gets every record, and the slowest sets the pace") {
  Reader first("", {.receivers = 2, .depth = 3});
  Writer writer(first.handle());
  CHECK(fill_lane(writer, mib) == 3);
  for (std::size_t index = 0; index < 3; ++index) CHECK(got(first, mib, index));
  CHECK(fill_lane(writer, mib) == 0);

  Reader late(first.handle());
  CHECK_FAILS(seat_taken, "every seat", Reader(first.handle()));
  CHECK(got(late, mib, 0));
  CHECK(fill_lane(writer, mib) == 1);
  CHECK(got(late, mib, 1));
  CHECK(got(late, mib, 2));
}

TEST_CASE("with several seats a block is read-only") {
  if (sanitized) {
    test::skip("a sanitizer reports the fault that this test wants");
    return;
  }
  CHECK(Child([] {
          const rlimit no_core{};
          setrlimit(RLIMIT_CORE, &no_core);
          Reader reader("", {.receivers = 2});
          Writer writer(reader.handle());
          put(writer, mib, 0);
          *const_cast<volatile std::byte*>(next(reader).bytes.data()) = {};
        }).join() == -SIGSEGV);
}

TEST_CASE("a dead seat is dropped, with all that it held") {
  Reader survivor("", {.senders = 1, .receivers = 2, .depth = 2, .capacity = 8 * mib});
  Writer writer(survivor.handle());
  const Gate holding;
  Child doomed([&] {
    Reader reader(survivor.handle());
    const ring::Lease kept = keep(reader);
    holding.open();
    sleep_until_killed();
  });
  put(writer, mib, 0);
  holding.wait();
  doomed.kill();
  for (std::size_t index = 0; index < 20; ++index) {
    REQUIRE(got(survivor, mib, index));
    put(writer, mib, index + 1);
  }
  // Both halves of the capacity can be used again only if the dead seat's block is free.
  CHECK(got(survivor, mib, 20));
  put(writer, 4 * mib, 0);
  CHECK(got(survivor, 4 * mib, 0));
  const detail::Lane lane = segment_of(survivor.handle())->map_lane(0, detail::Pages::expect);
  CHECK(lane.control->block_generation < 6);
}

TEST_CASE("a closed seat sets no pace, and its leases outlast its next reader") {
  Reader staying("", {.receivers = 2, .depth = 2});
  std::optional<Reader> leaving(std::in_place, staying.handle());
  Writer writer(staying.handle());
  CHECK(fill_lane(writer, mib) == 2);
  const ring::Lease kept = keep(*leaving);
  leaving.reset();
  CHECK(got(staying, mib, 0));
  CHECK(got(staying, mib, 1));
  for (std::size_t index = 2; index < 30; ++index) {
    usleep(5000);  // Over several probes of the seats.
    put(writer, mib, index);
    REQUIRE(got(staying, mib, index));
  }
  CHECK(is_pattern(kept.bytes(), mib, 0));
  CHECK(memory_of(*segment_of(staying.handle())) < 3 * mib);

  put(writer, mib, 30);
  Reader newcomer(staying.handle());
  CHECK(newcomer.peek(no_wait) == nullptr);
  for (std::size_t index = 31; index < 40; ++index) {
    put(writer, mib, index);
    REQUIRE(got(staying, mib, index - 1));
    REQUIRE(got(newcomer, mib, index));
  }
  CHECK(is_pattern(kept.bytes(), mib, 0));
}

#include <random>
#include <thread>

#include "ring/rings.hpp"

namespace {

std::size_t random_size(std::mt19937& random) {
  return random() % 50 == 0 ? random() % (300 * kib) : random() % 600;
}

void write_random(const std::string& handle, std::uint32_t lane, std::size_t count) {
  Writer writer(handle, {.lane = lane});
  std::mt19937 random(lane);
  for (std::size_t index = 0; index < count; ++index) put(writer, random_size(random), index);
}

void read_random(Reader& reader, std::uint32_t lanes, std::size_t count) {
  std::vector<std::mt19937> randoms;
  for (std::uint32_t lane = 0; lane < lanes; ++lane) randoms.emplace_back(lane);
  std::vector<std::size_t> received(lanes);
  for (std::uint32_t left = 0; left < lanes; reader.pop()) {
    const ring::Entry& entry = next(reader);
    if (entry.kind == Kind::left) {
      CHECK(received[entry.lane] == count);
      ++left;
      continue;
    }
    REQUIRE(entry.sequence == received[entry.lane]++);
    REQUIRE(reinterpret_cast<std::uintptr_t>(entry.bytes.data()) % 64 == 0);
    REQUIRE(is_pattern(entry.bytes, random_size(randoms[entry.lane]), entry.sequence));
  }
}

std::size_t how_many_wait(const ring::Options& options, std::size_t size) {
  Reader reader("", options);
  Writer writer(reader.handle());
  return fill_lane(writer, size);
}

}  // namespace

TEST_CASE_TEMPLATE("records of all sizes arrive once, whole and in order", Runner, Child,
                   std::jthread) {
  Reader reader("", {.senders = 3, .capacity = 2 * mib});
  std::vector<Runner> writers;
  for (std::uint32_t lane = 0; lane < 3; ++lane) {
    writers.emplace_back([&, lane] { write_random(reader.handle(), lane, 10'000); });
  }
  read_random(reader, 3, 10'000);
}

TEST_CASE("a record shows only once it is committed") {
  Reader reader("");
  Writer writer(reader.handle());
  CHECK(reader.peek(no_wait)->kind == Kind::joined);
  reader.pop();
  for (const std::size_t size : {std::size_t{0}, std::size_t{100}, mib}) {
    fill(writer.reserve(size).value(), 1);
    CHECK(reader.peek(no_wait) == nullptr);
    writer.discard();
    CHECK(reader.peek(no_wait) == nullptr);
    put(writer, size, 2);
    CHECK(got(reader, size, 2));
  }
}

TEST_CASE("depth is exact, and each pop makes room at once") {
  for (const std::uint32_t depth : {1U, 4U, 100U, 8192U}) {
    Reader reader("", {.depth = depth});
    Writer writer(reader.handle());
    CHECK(fill_lane(writer, 64) == depth);
    CHECK(writer.write({}, 1ms) == Status::full);
    CHECK(got(reader, 64, 0));
    CHECK(fill_lane(writer, 64) == 1);
  }
  Reader reader("", {.depth = 50});
  Writer writer(reader.handle());
  CHECK(fill_lane(writer, 32 * kib) == 50);
}

TEST_CASE("without a depth, few large records wait and many small ones") {
  for (const auto& [size, count] :
       {std::pair{mib, 4UL}, std::pair{64 * kib, 16UL}, std::pair{4 * kib, 61UL}}) {
    CHECK(how_many_wait({.senders = 256, .capacity = 1024 * mib}, size) == count);
  }
}

TEST_CASE("only two huge records wait, unless a depth asks for more") {
  CHECK(how_many_wait({.senders = 1, .capacity = 1024 * mib}, 86 * mib) == 2);
  CHECK(how_many_wait({.senders = 1, .depth = 3, .capacity = 1024 * mib}, 86 * mib) == 3);
}

TEST_CASE("more may wait in a lane if there are few, and memory is plentiful") {
  CHECK(how_many_wait({.senders = 1, .capacity = 1024 * mib}, 4 * kib) == 1021);
  CHECK(how_many_wait({.senders = 1, .capacity = 1024 * mib}, 64 * kib) == 64);
  CHECK(how_many_wait({.senders = 1, .capacity = 1024 * mib}, 2 * mib) == 4);
  CHECK(how_many_wait({.capacity = 1024 * mib}, 4 * kib) == 1021);
  CHECK(how_many_wait({.senders = 32, .capacity = 1024 * mib}, 4 * kib) == 509);
  CHECK(how_many_wait({.senders = 64, .capacity = 1024 * mib}, 4 * kib) == 253);
  CHECK(how_many_wait({.senders = 1, .capacity = 16 * mib}, 4 * kib) == 61);
}

TEST_CASE("a full lane has room for a marker and for leaving") {
  for (const std::size_t size : {std::size_t{0}, std::size_t{64}, 5 * kib, 20 * kib}) {
    Reader reader("", {.capacity = mib});
    std::size_t count = 0;
    {
      Writer writer(reader.handle());
      count = fill_lane(writer, size);
      CHECK(writer.mark(no_wait) == Status::ok);
    }
    for (std::size_t index = 0; index < count; ++index) REQUIRE(got(reader, size, index));
    CHECK(pop_kind(reader) == Kind::marker);
    CHECK(pop_kind(reader) == Kind::left);
  }
}

TEST_CASE("the ring's 32-bit position wraps") {
  Reader reader("");
  Writer writer(reader.handle());
  constexpr std::size_t size = 30'000;
  for (std::size_t index = 0; index < (std::size_t{1} << 32U) / size + 1000; ++index) {
    std::memcpy(writer.reserve(size, no_wait).value().data(), &index, sizeof index);
    writer.commit();
    REQUIRE(std::memcmp(next(reader).bytes.data(), &index, sizeof index) == 0);
    reader.pop();
  }
}

TEST_CASE("the counters in the segment follow the stream") {
  Reader reader("", {.depth = 2});
  Writer writer(reader.handle());
  put(writer, 100, 0);
  const detail::Lane lane = segment_of(reader.handle())->map_lane(0, detail::Pages::expect);
  CHECK(lane.control->reserved_since_ns == 0);
  CHECK(writer.reserve(mib));
  CHECK(lane.control->reserved_since_ns != 0);
  writer.commit();
  CHECK(writer.write({}, 20ms) == Status::full);
  CHECK(lane.control->records == 2);
  CHECK(lane.control->bytes == mib + 100);
  CHECK(lane.control->party.pid == getpid());
  CHECK(lane.control->party.waited_ns >= 20'000'000);
}

TEST_CASE("misuse is an error, and harms nothing") {
  Reader reader("", {.capacity = mib});
  Writer writer(reader.handle());
  CHECK_FAILS(invalid_argument, "nothing to commit", writer.commit());
  CHECK_FAILS(invalid_argument, "nothing to pop", reader.pop());
  CHECK_FAILS(too_large, "raise the capacity", writer.reserve(mib / 2 + 1));
  CHECK_FAILS(too_large, "raise the capacity", writer.reserve(~std::size_t{0}));
  fill(writer.reserve(mib / 2).value(), 1);
  CHECK_FAILS(invalid_argument, "a reservation is open", writer.reserve(1));
  CHECK_FAILS(invalid_argument, "a reservation is open", writer.mark());
  writer.commit();
  CHECK(got(reader, mib / 2, 1));
}

TEST_CASE("options out of range are refused") {
  CHECK_FAILS(invalid_argument, "senders is 0", Reader("", {.senders = 0}));
  CHECK_FAILS(invalid_argument, "make it 1 to 1024", Reader("", {.max_senders = 1025}));
  CHECK_FAILS(invalid_argument, "receivers is 17", Reader("", {.receivers = 17}));
  CHECK_FAILS(invalid_argument, "depth is 0", Reader("", {.depth = 0}));
  CHECK_FAILS(invalid_argument, "capacity is 1 KiB", Reader("", {.capacity = kib}));
  CHECK_FAILS(invalid_argument, "make it octal", Reader("", {.mode = 600}));
}

TEST_CASE("a lane with a backlog of small records lets a newcomer have its turn") {
  Reader reader("", {.senders = 2});
  Writer busy(reader.handle());
  Writer late(reader.handle());
  for (std::uint64_t seed = 0; seed < 100; ++seed) put(busy, 64, seed);
  for (std::uint64_t seed = 0; seed < 10; ++seed) REQUIRE(got(reader, 64, seed));
  put(late, 64, 0);
  int passed = 0;
  for (; next(reader).lane != late.lane(); ++passed) reader.pop();
  CHECK(passed <= 2);
}

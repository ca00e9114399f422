#include <functional>
#include <map>

#include "ring/rings.hpp"

namespace {

using detail::Lane;

// Entry 0 is the joining, 1 a small record, 2 a large one.
detail::BlockRef& ref_of(const Lane& lane) {
  return *reinterpret_cast<detail::BlockRef*>(lane.ring + lane.slot(2).read().position);
}

void change_body(const Lane& lane, const std::function<void(detail::SlotBody&)>& change) {
  detail::SlotBody body = lane.slot(2).read();
  change(body);
  lane.slot(2).body = body.pack();
}

}  // namespace

TEST_CASE("a segment of another version or with a damaged header is refused") {
  const std::string name = unique_name();
  const Reader reader(name);
  detail::Preamble& preamble = segment_of(name)->header().preamble;
  SUBCASE("version") {
    preamble.version = 9;
    CHECK_FAILS(wrong_version, "has layout version 9, and this ringfeed uses 3", Writer(name));
    CHECK_FAILS(wrong_version, "same release", Reader(name));
  }
  SUBCASE("a flipped bit") {
    preamble.geometry.lanes ^= 1U;
    CHECK_FAILS(corrupt_segment, "restart its receiver", Writer(name));
  }
  SUBCASE("nonsense with the right checksum") {
    preamble.geometry.ring_bytes = 3;
    preamble = detail::preamble_of(preamble.geometry);
    CHECK_FAILS(corrupt_segment, "restart its receiver", Writer(name));
  }
}

TEST_CASE("a corrupt lane is an error on both sides, and the others go on") {
  const std::map<std::string, std::function<void(const Lane&)>> damages{
      {"stamp", [](const Lane& lane) { lane.slot(2).stamp = 77; }},
      {"no stamp", [](const Lane& lane) { lane.slot(2).stamp = 0; }},
      {"sequence", [](const Lane& lane) { lane.slot(2).sequence = 5; }},
      {"kind",
       [](const Lane& lane) { change_body(lane, [](auto& body) { body.kind = Kind::died; }); }},
      {"position",
       [](const Lane& lane) { change_body(lane, [](auto& body) { body.position += 1; }); }},
      {"size",
       [](const Lane& lane) {
         change_body(lane, [&](auto& body) {
           body.position = lane.ring_mask - 63;
           body.record_bytes = 999;
         });
       }},
      {"blocks",
       [](const Lane& lane) { change_body(lane, [](auto& body) { body.blocks = 255; }); }},
      {"a block twice",
       [](const Lane& lane) {
         (&ref_of(lane))[1] = ref_of(lane);
         change_body(lane, [](auto& body) { body.blocks = 2; });
       }},
      {"block index", [](const Lane& lane) { ref_of(lane).index = 512; }},
      {"missing block", [](const Lane& lane) { ref_of(lane).index = 7; }},
      {"block bytes", [](const Lane& lane) { ref_of(lane).bytes = 2 * mib; }},
      {"block size", [](const Lane& lane) { lane.blocks[0].size = ~0ULL; }},
      {"block place", [](const Lane& lane) { lane.blocks[0].place = mib * mib; }},
      {"past the file", [](const Lane& lane) { lane.blocks[0].place = 3 * mib; }},
  };
  for (const auto& damage : damages) {
    CAPTURE(damage.first);
    Reader reader("", {.senders = 2, .capacity = 8 * mib});
    Writer faulty(reader.handle());
    put(faulty, 10, 0);
    put(faulty, mib, 1);
    damage.second(segment_of(reader.handle())->map_lane(0, detail::Pages::expect));

    CHECK(got(reader, 10, 0));
    const auto error = caught<LaneError>([&] { next(reader); });
    CHECK(error.code() == Errc::corrupt_segment);
    CHECK(error.lane() == 0);
    Writer other(reader.handle());
    put(other, mib, 2);
    CHECK(got(reader, mib, 2));
    CHECK_FAILS(corrupt_segment, "corrupt", [&] {
      while (faulty.write({}, patience) == Status::ok) {
      }
    }());
  }
}

TEST_CASE("a newcomer behind a corrupt entry gets its seat, the error, and the other lanes") {
  Reader staying("", {.senders = 2, .receivers = 2});
  std::optional<Reader> trial(std::in_place, staying.handle());
  trial.reset();
  Writer faulty(staying.handle());
  for (const std::uint64_t seed : {0U, 1U}) put(faulty, 10, seed);
  const auto segment = segment_of(staying.handle());
  change_body(segment->map_lane(0, detail::Pages::expect), [](auto& body) { body.position += 1; });
  CHECK(got(staying, 10, 0));
  CHECK(caught<LaneError>([&] { next(staying); }).lane() == 0);

  trial.emplace(staying.handle());
  CHECK(caught<LaneError>([&] { next(*trial); }).lane() == 0);
  Writer other(staying.handle());
  put(other, mib, 2);
  CHECK(got(*trial, mib, 2));
}

TEST_CASE("a lane that is said to exist and does not is an error, not SIGBUS") {
  Reader reader("");
  segment_of(reader.handle())->header().lanes_in_use[1] = 1;
  CHECK(caught<LaneError>([&] { reader.peek(no_wait); }).lane() == 64);
  Writer writer(reader.handle(), {.lane = 0});
  put(writer, 10, 1);
  CHECK(got(reader, 10, 1));
}

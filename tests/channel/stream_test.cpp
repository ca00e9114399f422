#include <sys/stat.h>

#include <ringfeed/stream.hpp>

#include "channels.hpp"
#include "system.hpp"

namespace {

void publish(Publisher& publisher, std::size_t size, std::uint64_t seed) {
  const Buffer bytes = pattern(size, seed);
  publisher.send({bytes_view(bytes)});
}

Dataset latest_of(Subscriber& subscriber) {
  Dataset frame;
  expect(subscriber.latest(frame, patience) == Status::ok, "a frame comes");
  return frame;
}

std::size_t memory_of_stream(const std::string& name) {
  struct stat file {};
  stat((detail::channel_directory() + "/ringfeed-stream." + name).c_str(), &file);
  return static_cast<std::size_t>(file.st_blocks) * 512;
}

}  // namespace

TEST_CASE("a subscriber that races a flood of frames gets each whole, and counts the rest") {
  const std::string name = unique_name();
  constexpr std::array<std::size_t, 4> sizes{100, 30 * kib, 40 * kib, 9 * kib};
  std::vector<Buffer> frames;
  for (std::size_t nth = 0; nth < 28; ++nth) frames.push_back(pattern(sizes[nth % 4], nth));
  constexpr std::uint64_t total = 30'000;
  const Gate subscribed;
  Child flood([&] {
    Publisher publisher(name, {.keep = 2});
    subscribed.wait();
    for (std::uint64_t nth = 0; nth < total; ++nth) publisher.send({bytes_view(frames[nth % 28])});
    publisher.close();
  });
  Subscriber subscriber(name);
  subscribed.open();
  std::uint64_t counted = 0;
  bool are_whole = true;
  for (Dataset frame; (counted % 2 == 0 ? subscriber.latest(frame, patience)
                                        : subscriber.receive(frame, patience)) == Status::ok;) {
    counted += subscriber.skipped() + 1;
    are_whole &=
        frame.sequence() + 1 == counted && same(frame[0].bytes(), frames[frame.sequence() % 28]);
  }
  CHECK(are_whole);
  CHECK(counted == total);
  CHECK(flood.join() == 0);
}

TEST_CASE("subscribers that hold all that they may leave the publisher room, in bounded memory") {
  const std::string name = unique_name();
  Publisher publisher(name, {.keep = 3, .borrow = 10});
  const auto publish_many = [&](std::uint64_t seed) {
    const Buffer bytes = pattern(32 * kib, seed);
    publisher.send(std::vector<TensorView>(3, bytes_view(bytes)));
  };
  std::vector<Subscriber> subscribers;
  subscribers.reserve(16);
  for (int nth = 0; nth < 16; ++nth) subscribers.emplace_back(name);
  CHECK_FAILS(seat_taken, "max_subscribers", Subscriber(name));
  std::vector<Dataset> held;
  for (std::uint64_t nth = 0; nth < 400; ++nth) {
    publish_many(nth);
    held.push_back(latest_of(subscribers[nth % 16]));
  }
  CHECK(memory_of_stream(name) < 110 * kib * (3 + 1 + 16 * 11));
  CHECK(std::ranges::all_of(held, [](const Dataset& frame) {
    return std::ranges::all_of(frame, [&](const Tensor& tensor) {
      return is_pattern(tensor.bytes(), 32 * kib, frame.sequence());
    });
  }));
}

TEST_CASE("a reserved frame shows only once it is committed") {
  const std::string name = unique_name();
  Publisher publisher(name);
  Subscriber subscriber(name);
  Reservation frame = publisher.reserve({{"image", bytes_spec(mib)}});
  fill(frame["image"].bytes(), 7);
  CHECK_FALSE(subscriber.has_frame());
  CHECK_FALSE(readable(subscriber.fileno(), 0ms));
  frame.commit();
  CHECK(readable(subscriber.fileno(), 60s));
  CHECK(is_pattern(latest_of(subscriber)["image"].bytes(), mib, 7));
  CHECK_FALSE(readable(subscriber.fileno(), 0ms));
  publish(publisher, 8, 0);
  subscriber.stop();
  CHECK_FAILS(stopped, "stopped", latest_of(subscriber));
  CHECK_FAILS(lane_taken, "has a publisher", Publisher(name));
}

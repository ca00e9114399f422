#include <random>
#include <thread>

#include "channel/channels.hpp"

namespace {

constexpr std::uint32_t lanes = 3;

// Mostly small, often in a block, now and then sliced.
std::size_t size_of(std::uint64_t seed) {
  const std::uint64_t mixed = (seed + 1) * 0x9e37'79b9'7f4a'7c15 >> 20U;
  return mixed / 1000 % (mixed % 100 == 0 ? 2 * mib : mixed % 5 == 0 ? 200 * kib : 2 * kib);
}

void send_seeded(Sender& sender, std::uint64_t seed) {
  Reservation batch = sender.reserve({{DType::uint64, {}}, bytes_spec(size_of(seed))});
  batch[0].as<std::uint64_t>()[0] = seed;
  fill(batch[1].bytes(), seed);
  batch.commit();
}

std::uint64_t seed_of(const Dataset& dataset) { return dataset[0].as<std::uint64_t>()[0]; }

bool is_intact(const Dataset& dataset) {
  return is_pattern(dataset[1].bytes(), size_of(seed_of(dataset)), seed_of(dataset));
}

}  // namespace

TEST_CASE_TEMPLATE("mixed datasets pass in order over epochs, while some are kept", Runner, Child,
                   std::jthread) {
  constexpr std::uint64_t per_epoch = 1200;
  for (const bool ordered : {false, true}) {
    Receiver receiver("", {.senders = lanes, .capacity = 2 * mib, .ordered = ordered});
    std::vector<Runner> senders;
    for (std::uint32_t lane = 0; lane < lanes; ++lane) {
      senders.emplace_back([&, lane] {
        Sender sender(receiver.handle(), {.lane = lane});
        for (std::uint64_t index = 0; index < 2 * per_epoch; ++index) {
          send_seeded(sender, index * lanes + lane);
          if ((index + 1) % per_epoch == 0) sender.finish();
        }
      });
    }
    std::mt19937 random(6);
    std::vector<Dataset> kept(40);
    std::uint64_t count = 0;
    for (std::uint64_t epoch = 1; epoch <= 2; ++epoch) {
      for (Dataset dataset; receiver.receive(dataset, patience) == Status::ok; ++count) {
        REQUIRE(seed_of(dataset) == dataset.sequence() * lanes + dataset.lane());
        REQUIRE((!ordered || seed_of(dataset) == count));
        std::swap(dataset, kept[random() % kept.size()]);
        REQUIRE((dataset.empty() || is_intact(dataset)));
      }
      CHECK(count == epoch * per_epoch * lanes);
    }
  }
}

TEST_CASE("senders killed at random moments tear nothing, and each death is told") {
  Receiver receiver("", {.senders = 1, .capacity = 2 * mib});
  std::mt19937 random(7);
  std::vector<Dataset> kept(5);
  std::uint64_t sequence = 0;
  const auto start_sender = [&](std::uint64_t life) {
    const Gate joined;
    Child child([&] {
      Sender sender(receiver.handle());
      joined.open();
      for (std::uint64_t seed = life << 32U;; ++seed) send_seeded(sender, seed);
    });
    joined.wait();
    return child;
  };
  std::optional<Child> sender(start_sender(0));
  for (std::uint64_t life = 0; life < 60; ++life) {
    std::uint64_t seed = life << 32U;
    const auto take = [&] {
      Dataset dataset = receive(receiver);
      REQUIRE(dataset.sequence() == sequence++);
      REQUIRE(seed_of(dataset) == seed++);
      std::swap(dataset, kept[random() % kept.size()]);
      REQUIRE((dataset.empty() || is_intact(dataset)));
    };
    for (auto count = random() % 300; count > 0; --count) take();
    sender.reset();
    sender.emplace(start_sender(life + 1));
    caught<SenderDied>([&] {
      while (true) take();
    });
  }
}

// Small datasets whose shapes repeat take a short cut on each side.
#include <array>
#include <random>
#include <thread>

#include <ringfeed/ring.hpp>

#include "channel/channels.hpp"
#include "support/sandbox.hpp"

namespace {

/// Leaves `dataset` such that the next of that size would be received into its memory.
void get_into_a_rut(Sender& sender, Receiver& receiver, Dataset& dataset, std::size_t size) {
  const std::byte* before = nullptr;
  for (std::uint64_t seed = 0; seed < 4; ++seed) {
    if (!dataset.empty()) before = dataset[0].bytes().data();
    send_pattern(sender, size, seed);
    REQUIRE(receiver.receive(dataset, patience) == Status::ok);
    REQUIRE(is_pattern(dataset[0].bytes(), size, seed));
  }
  REQUIRE(dataset[0].bytes().data() == before);
}

}  // namespace

TEST_CASE("datasets that differ in anything but their size are told apart, however they repeat") {
  StructureBuilder list;
  StructureBuilder tuple;
  list.list(1).tensor(0);
  tuple.tuple(1).tensor(0);
  struct Form {
    std::vector<TensorSpec> specs;
    std::string_view name{};
    std::span<const std::byte> structure{};
  };
  const std::vector<Form> forms{
      {{{DType::uint8, {24}}}},
      {{{DType::int8, {24}}}},
      {{{DType::uint8, {4, 6}}}},
      {{{DType::uint8, {6, 4}}}},
      {{{DType::uint8, {24, 1}}}},
      {{{DType::uint8, {1, 1, 1, 1, 1, 1, 1, 1, 24}}}},
      {{{DType::uint8, {24}}}, "a"},
      {{{DType::uint8, {24}}}, "b"},
      {{{DType::uint8, {24}}}, "a", list.encoded()},
      {{{DType::uint8, {24}}}, "a", tuple.encoded()},
      {{{DType::uint8, {3}}, {DType::float32, {300}}, {DType::int64, {}}}},
      {{{DType::uint8, {5}}, {DType::float32, {300}}, {DType::int64, {}}}},
      {{{DType::uint8, {0}}, {DType::uint8, {24}}}},
      {{{DType::uint8, {30'000}}, {DType::uint8, {30'000}}}},
      {{{DType::uint8, {40'000}}}},
      {{}, "empty"}};

  Receiver receiver("");
  Sender sender(receiver.handle());
  std::mt19937 random(1);
  Dataset dataset;
  std::size_t payload_bytes = 0;
  const Form* form = forms.data();
  for (std::uint64_t number = 0; number < 12'000; ++number) {
    if (random() % 40 == 0) form = &forms[random() % forms.size()];
    std::vector<Buffer> payloads;
    std::vector<TensorView> views;
    for (const TensorSpec& spec : form->specs) {
      payloads.push_back(pattern(size_bytes(spec), number * 3 + views.size()));
      views.emplace_back(spec.dtype, spec.shape, payloads.back());
      payload_bytes += payloads.back().size();
    }
    const DatasetView sent{views, form->name, form->structure};
    sender.send(sent);

    REQUIRE(receiver.receive(dataset, no_wait) == Status::ok);
    REQUIRE(dataset.sequence() == number);
    const std::vector<TensorView> got(dataset.begin(), dataset.end());
    const auto structure =
        dataset.structure() ? dataset.structure()->encoded() : std::span<const std::byte>();
    REQUIRE(encode({got, dataset.name(), structure}) == encode(sent));
  }
  CHECK(receiver.stats().datasets == 12'000);
  CHECK(receiver.stats().ring_bytes == payload_bytes);
}

TEST_CASE("a dict whose keys change is not taken for the one before") {
  Receiver receiver("");
  Sender sender(receiver.handle());
  Dataset dataset;
  std::uint64_t seed = 0;
  for (const char* key : {"a", "a", "a", "a", "b", "b", "b", "b", "b", "a"}) {
    const Buffer bytes = pattern(10, ++seed);
    sender.send({{key, bytes_view(bytes)}});
    REQUIRE(receiver.receive(dataset, no_wait) == Status::ok);
    CHECK(same(dataset[key].bytes(), bytes));
  }
}

TEST_CASE("a repeated dataset overwrites nothing that is kept") {
  Receiver receiver("");
  Sender sender(receiver.handle());
  Dataset dataset;
  get_into_a_rut(sender, receiver, dataset, 100);
  const Tensor kept_tensor = dataset[0];
  get_into_a_rut(sender, receiver, dataset, 100);
  fill(dataset[0].bytes(), 50);
  const Dataset kept_copy = dataset;
  get_into_a_rut(sender, receiver, dataset, 100);
  fill(dataset[0].bytes(), 51);
  const Dataset kept_by_move = std::move(dataset);
  get_into_a_rut(sender, receiver, dataset, 100);  // NOLINT(bugprone-use-after-move)
  send_pattern(sender, 100, 9);
  REQUIRE(receiver.receive(dataset, no_wait) == Status::ok);

  CHECK(is_pattern(kept_tensor.bytes(), 100, 3));
  CHECK(is_pattern(kept_copy[0].bytes(), 100, 50));
  CHECK(is_pattern(kept_by_move[0].bytes(), 100, 51));
}

TEST_CASE("a dataset can go from one receiver to another") {
  Receiver small("");
  Receiver larger("");
  Sender to_small(small.handle());
  Sender to_larger(larger.handle());
  Dataset dataset;
  for (int turns = 0; turns < 2; ++turns) {
    get_into_a_rut(to_small, small, dataset, 16);
    get_into_a_rut(to_larger, larger, dataset, 9000);
  }
}

TEST_CASE("after repeats, a receive that gives no dataset still empties its argument") {
  Receiver receiver("", {.senders = 1});
  Sender sender(receiver.handle());
  Dataset dataset;
  get_into_a_rut(sender, receiver, dataset, 100);
  CHECK(receiver.receive(dataset, no_wait) == Status::empty);
  CHECK(dataset.empty());

  get_into_a_rut(sender, receiver, dataset, 100);
  sender.finish();
  CHECK(receiver.receive(dataset, no_wait) == Status::end);
  CHECK(dataset.empty());

  get_into_a_rut(sender, receiver, dataset, 100);
  sender.abort("enough");
  CHECK_FAILS(sender_aborted, "enough", receiver.receive(dataset, no_wait));
  CHECK(dataset.empty());
}

TEST_CASE("a repeat is no way round an open reservation, a full lane or an unfinished epoch") {
  Receiver receiver("", {.senders = 1, .depth = 1});
  Dataset dataset;
  {
    Sender sender(receiver.handle());
    get_into_a_rut(sender, receiver, dataset, 100);
    const Buffer bytes(100);
    {
      const Reservation open = sender.reserve({bytes_spec(8)});
      CHECK_FAILS(invalid_argument, "reservation is open",
                  sender.send({bytes_view(bytes)}, no_wait));
    }
    sender.finish();
    CHECK(sender.send({bytes_view(bytes)}, no_wait) == Status::ok);
    CHECK(sender.send({bytes_view(bytes)}, no_wait) == Status::full);
  }
  CHECK(receiver.receive(dataset) == Status::end);
  CHECK(receiver.receive(dataset) == Status::ok);
  CHECK_FAILS(sender_aborted, "before finish()", receiver.receive(dataset));
}

TEST_CASE("a bad header among repeats is found, whichever byte it is in") {
  Receiver receiver("");
  ring::Writer raw(receiver.handle());
  const Buffer payload = pattern(40, 1);
  const std::array tensors{bytes_view(payload), bytes_view(payload)};
  const Buffer good = encode({.tensors = tensors}, Layout::aligned);
  Dataset dataset;
  int refused = 0;
  for (std::size_t offset = 0; offset < good.size(); ++offset) {
    CAPTURE(offset);
    Buffer changed = good;
    changed[offset] ^= std::byte{0x40};
    for (int count = 0; count < 3; ++count) {
      REQUIRE(raw.write(good) == Status::ok);
      REQUIRE(receiver.receive(dataset, no_wait) == Status::ok);
    }
    REQUIRE(raw.write(changed) == Status::ok);
    try {
      const auto decoded = decode(changed);
      REQUIRE(receiver.receive(dataset, no_wait) == Status::ok);
      CHECK(same(dataset[0].bytes(), decoded.tensors[0].bytes()));
      CHECK(same(dataset[1].bytes(), decoded.tensors[1].bytes()));
    } catch (const FormatError&) {
      CHECK_FAILS(malformed_message, "was dropped", receiver.receive(dataset, no_wait));
      ++refused;
    }
  }
  CHECK(refused >= 2 * 48);
}

TEST_CASE("a flood of repeats from several senders arrives in order, and ends as each one did") {
  constexpr std::int64_t each_sends = 200'000;
  Receiver receiver("", {.senders = 2});
  const auto flood = [&](std::uint32_t lane) {
    Sender sender(receiver.handle(), {.lane = lane});
    for (std::int64_t number = 0; number < each_sends; ++number) send_number(sender, number);
    if (lane == 1) raise(SIGKILL);
    sender.finish();
  };
  Child finishing([&] { flood(0); });
  Child dying([&] { flood(1); });

  std::array<std::int64_t, 2> next{};
  Dataset dataset;
  const auto take_all = [&] {
    while (receiver.receive(dataset, patience) == Status::ok) {
      expect(dataset[0].as<std::int64_t>()[0] == next[dataset.lane()]++, "each is in its place");
    }
    return 0;
  };
  CHECK_FALSE(caught<SenderDied>(take_all).ends_epoch());
  CHECK(next[1] == each_sends);
  CHECK(caught<SenderDied>(take_all).ends_epoch());
  CHECK(next[0] == each_sends);
}

TEST_CASE("a rally of single answers loses none, and still times out and sees a death") {
  constexpr std::int64_t strokes = 30'000;
  Receiver answers("", {.senders = 1});
  const std::string questions_name = "rally-" + std::to_string(getpid());
  Child other([&] {
    Receiver questions(questions_name, {.senders = 1});
    Sender back(answers.handle());
    for (Dataset question; questions.receive(question, patience) == Status::ok;) {
      send_number(back, -question[0].as<std::int64_t>()[0]);
    }
    questions = Receiver("");  // Takes the name away.
    raise(SIGKILL);
  });

  Sender out(questions_name, {.timeout = patience});
  Dataset answer;
  const auto rally = [&] {
    for (std::int64_t number = 0; number < strokes; ++number) {
      send_number(out, number);
      expect(answers.receive(answer, patience) == Status::ok &&
                 answer[0].as<std::int64_t>()[0] == -number,
             "each question gets its answer");
    }
  };
  rally();
  CHECK(answers.receive(answer, 1ms) == Status::empty);
  rally();
  out.finish();
  CHECK_THROWS_AS(static_cast<void>(answers.receive(answer, patience)), SenderDied);
}

TEST_CASE("much looking is no flood, so a slow receiver learns of a death at once") {
  Receiver receiver("", {.senders = 2});
  Sender busy(receiver.handle(), {.lane = 0});
  Child doomed([&] {
    Sender sender(receiver.handle(), {.lane = 1});
    send_number(sender, 0);
    pause();
  });
  receive(receiver);
  for (int looks = 0; looks < 20'000; ++looks) status_of(receiver, no_wait);
  for (int number = 0; number < 50; ++number) send_number(busy, number);
  receive(receiver);

  doomed.kill();
  std::this_thread::sleep_for(150ms);
  CHECK_FAILS(sender_died, "lane 1", (receive(receiver), receive(receiver), receive(receiver)));
}

TEST_CASE("a borrowed dataset stays whole until the next call, though its sender laps the ring") {
  constexpr std::uint64_t count = 300'000;
  const auto size_of = [](std::uint64_t number) -> std::size_t {
    return number % 50'000 == 7 ? 100 * kib : number % 20'000 == 9 ? 24 : 200;
  };
  for (const std::string& name : {std::string(), unique_name()}) {
    Receiver receiver(name, {.senders = 1, .capacity = mib});
    const Child flood([&] {
      Sender sender(receiver.handle());
      for (std::uint64_t number = 0; number < count; ++number) {
        const Buffer bytes(size_of(number), static_cast<std::byte>(number % 251));
        sender.send({{"x", bytes_view(bytes)}});
      }
      sender.finish();
    });
    const auto check = [&](const auto& dataset, std::uint64_t number) {
      const Buffer sent(size_of(number), static_cast<std::byte>(number % 251));
      expect(dataset.sequence() == number && same(dataset["x"].bytes(), sent),
             "it is as it was sent");
    };
    BorrowedDataset borrowed;
    Dataset kept;
    for (std::uint64_t number = 0; number < count; ++number) {
      if (number % 1001 == 0) {
        expect(receiver.receive(kept, patience) == Status::ok, "a dataset arrives");
        check(kept, number);
        continue;
      }
      expect(receiver.receive(borrowed, patience) == Status::ok, "a dataset arrives");
      if (number % 30'011 == 0) std::this_thread::sleep_for(2ms);
      check(borrowed, number);
      if (number % 7919 == 0) expect(receiver.size() < count - number, "it no longer waits");
    }
    CHECK((receiver.receive(borrowed, patience) == Status::end && borrowed.empty()));
    CHECK(receiver.stats().datasets == count);
  }
}

TEST_CASE("in a flood, borrowed datasets are not copied, and the last still counts as received") {
  constexpr std::int64_t count = 4000;
  std::optional<Receiver> receiver(std::in_place, "", ReceiverOptions{.senders = 1});
  Sender sender(receiver->handle());
  BorrowedDataset dataset;
  // Whether they come quickly enough to be a flood depends on the clock, so there are many tries.
  bool is_lent = false;
  for (int tries = 0; tries < 100 && !is_lent; ++tries) {
    for (std::int64_t number = 0; number < count; ++number) send_number(sender, number);
    for (std::int64_t number = 0; number < count; ++number) {
      const std::uint64_t copied = receiver->stats().copied_bytes;
      expect(receiver->receive(dataset, no_wait) == Status::ok &&
                 dataset[0].as<std::int64_t>()[0] == number,
             "each is in its place");
      is_lent = receiver->stats().copied_bytes == copied;
    }
  }
  if (!is_lent) return skip("this build is too slow to make a flood");
  receiver.reset();
  CHECK_NOTHROW(sender.finish());
}

TEST_CASE(
    "datasets whose shapes, dtypes, names and counts change at random arrive as they were sent") {
  std::mt19937_64 random(19);
  const auto seldom = [&] { return random() % 12 == 0; };
  Receiver receiver("");
  Sender sender(receiver.handle());
  Dataset dataset;
  std::optional<std::pair<Tensor, Buffer>> kept;
  int reused = 0;
  for (std::uint64_t number = 0; number < 5000; ++number) {
    std::vector<Buffer> payloads(seldom() ? 3 : 2);
    std::vector<TensorView> tensors;
    StructureBuilder structure;
    structure.tuple(payloads.size() + 1).integer(seldom() ? 1 : 0);
    for (Buffer& payload : payloads) {
      const auto length = static_cast<std::int64_t>(seldom() ? 0 : random() % 90);
      payload = pattern(static_cast<std::size_t>(4 * length), random());
      structure.tensor(tensors.size());
      tensors.emplace_back(seldom() ? DType::float32 : DType::int32,
                           seldom() ? Shape{1, length} : Shape{length}, payload);
    }
    const DatasetView sent{tensors,
                           seldom()   ? ""
                           : seldom() ? "valid"
                                      : "train",
                           seldom() ? std::span<const std::byte>() : structure.encoded()};
    const std::byte* const before = dataset.empty() ? nullptr : dataset[0].bytes().data();
    sender.send(sent);
    REQUIRE(receiver.receive(dataset, no_wait) == Status::ok);
    reused += dataset[0].bytes().data() == before ? 1 : 0;

    const std::vector<TensorView> got(dataset.begin(), dataset.end());
    const auto got_structure =
        dataset.structure() ? dataset.structure()->encoded() : std::span<const std::byte>();
    REQUIRE((dataset.sequence() == number &&
             encode({got, dataset.name(), got_structure}) == encode(sent)));
    if (kept) REQUIRE(same(kept->first.bytes(), kept->second));
    if (seldom()) kept.emplace(dataset[1], payloads[1]);
  }
  CHECK(reused > 500);
}

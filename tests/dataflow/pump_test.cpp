#include <future>
#include <iterator>
#include <numeric>
#include <sstream>

#include <ringfeed/pump.hpp>

#include "deadline.hpp"
#include "device/drains.hpp"

namespace {

// The receivers of one name on devices 0 and 3.
struct TwoDevices {
  explicit TwoDevices(const ReceiverOptions& options = {.senders = 1}) {
    for (const std::uint32_t id : ids) receivers.emplace_back(device_channel(name, id), options);
  }

  void expect_numbers(const std::vector<std::int64_t>& numbers) {
    for (Receiver& receiver : receivers) {
      for (const std::int64_t number : numbers) CHECK(receive_number(receiver) == number);
    }
  }
  void expect_status(Status status) {
    for (Receiver& receiver : receivers) CHECK(status_of(receiver, no_wait) == status);
  }
  void expect_abort(std::string_view words) {
    for (Receiver& receiver : receivers) CHECK_FAILS(sender_aborted, words, status_of(receiver));
  }

  std::string name = unique_name();
  std::vector<std::uint32_t> ids{0, 3};
  std::vector<Receiver> receivers;
};

// 0, 1, 2 and so on, for ever or up to a failure.
PumpSource numbers_from(std::atomic<std::int64_t>& next, std::int64_t fails_at = -1) {
  return PumpSource([&next, fails_at](const PumpSource::Send& send) {
    if (next == fails_at) throw std::out_of_range("a bad sample");
    const std::array number{next++};
    send({TensorView(number)});
    return true;
  });
}

// A range that reads as it steps, and gives temporaries.
struct Words {
  struct Iterator : std::istream_iterator<std::int64_t> {
    using value_type = std::vector<std::int64_t>;
    using istream_iterator::istream_iterator;
    value_type operator*() const { return {istream_iterator::operator*()}; }
    Iterator& operator++() { return static_cast<Iterator&>(istream_iterator::operator++()); }
    void operator++(int) { ++*this; }
  };
  Iterator begin() { return Iterator(text); }
  static Iterator end() { return {}; }

  std::istringstream text;
};

// Runs the pump on another thread, and returns once it has an element that it has no room for.
std::future<Status> run_until_full(Pump& pump, std::atomic<std::int64_t>& next) {
  auto run = std::async(std::launch::async, [&] { return pump.run(numbers_from(next)); });
  while (next < 2) std::this_thread::sleep_for(1ms);
  std::this_thread::sleep_for(20ms);
  return run;
}

}  // namespace

TEST_CASE_FIXTURE(TwoDevices, "a count stops with no marker and no read-ahead") {
  Words words{std::istringstream("1 2 3")};
  PumpSource source(words);
  Pump pump(name, ids);
  CHECK(pump.run(source, 2) == Status::ok);
  CHECK(words.text.tellg() == 3);
  expect_numbers({1, 2});
  expect_status(Status::empty);

  CHECK(pump.run(source, 1) == Status::ok);
  CHECK(pump.run(source, 5) == Status::end);
  expect_numbers({3});
  expect_status(Status::end);
  CHECK(pump.run(source) == Status::end);
  pump = Pump(name);
  expect_status(Status::end);
  expect_status(Status::empty);
}

TEST_CASE("a pump takes lists, dicts, single tensors and what was received") {
  Receiver first("");
  Pump pump(first.handle());
  const std::vector<float> values{1, 2};
  pump.run(std::vector<std::vector<std::vector<float>>>{{values, {}}});
  pump.run(std::vector<std::vector<TensorView>>{{TensorView(values)}});
  pump.run(std::array{TensorView(values, {2, 1})});
  pump.run(std::vector<std::vector<Named<TensorView>>>{{{"x", TensorView(values)}}});
  CHECK(receive(first).size() == 2);
  CHECK(receive(first)[0].shape() == Shape{2});
  CHECK(receive(first)[0].shape() == Shape{2, 1});

  Drain second("", open_device("host"));
  Pump(second.handle()).run(std::vector{receive(first)});
  CHECK(receive(second)["x"].to_vector<float>() == values);
}

TEST_CASE("a pump in another process waits for its devices, and while they are full") {
  const std::string name = unique_name();
  Child pumping([&] {
    std::vector<std::vector<std::int64_t>> elements;
    for (std::int64_t number = 0; number < 50; ++number) elements.emplace_back(9000, number);
    expect(Pump(name, {0, 1}).run(elements) == Status::end, "the source runs out");
  });
  std::this_thread::sleep_for(150ms);
  std::vector<Drain> drains;
  for (const std::uint32_t id : {0U, 1U}) {
    drains.emplace_back(device_channel(name, id), open_device("host"),
                        ReceiverOptions{.senders = 1, .depth = 1});
  }
  for (std::int64_t number = 0; number < 50; ++number) {
    for (Drain& drain : drains) {
      REQUIRE(receive(drain)[0].to_vector<std::int64_t>() == std::vector(9000, number));
    }
  }
  for (Drain& drain : drains) CHECK(status_of(drain) == Status::end);
  CHECK(pumping.join() == 0);
}

TEST_CASE_FIXTURE(TwoDevices, "a source's error reaches every device, and a later run goes on") {
  std::atomic<std::int64_t> next = 0;
  Pump pump(name, ids);
  CHECK_THROWS_AS(pump.run(numbers_from(next, 2)), std::out_of_range);
  expect_numbers({0, 1});
  expect_abort("a bad sample");
  CHECK(pump.run(std::vector<std::vector<std::int64_t>>{{7}}) == Status::end);
  expect_numbers({7});
  expect_status(Status::end);
}

TEST_CASE_FIXTURE(TwoDevices, "a device that is lost or missing aborts the others") {
  std::atomic<std::int64_t> next = 0;
  PumpSource source = numbers_from(next);
  Pump pump(name, ids, {.timeout = 10ms});
  SUBCASE("in mid-stream") {
    pump.run(source, 1);
    expect_numbers({0});
    receivers.erase(receivers.begin());
    CHECK_THROWS_AS(pump.run(source), ReceiverGone);
    expect_abort("has closed");
  }
  SUBCASE("from the start") {
    receivers.erase(receivers.begin());
    CHECK_FAILS(no_channel, "does not exist", pump.run(source));
    CHECK(next == 0);
    expect_abort("does not exist");
  }
  SUBCASE("when registering") {
    receivers.pop_back();
    CHECK_FAILS(no_channel, ".3", register_channel(name, ids, {.timeout = no_wait}));
    CHECK_FALSE(unregister_channel(name));
    expect_abort("does not exist");
  }
}

TEST_CASE("cancelling wakes a pump, and closes the channels only if they are its own") {
  for (const bool borrowed : {false, true}) {
    TwoDevices devices({.senders = 1, .depth = 1});
    if (borrowed) register_channel(devices.name, devices.ids);
    std::atomic<std::int64_t> next = 0;
    Pump pump(devices.name, devices.ids);
    std::future<Status> run = run_until_full(pump, next);
    pump.cancel();
    CHECK_FAILS(stopped, "cancelled", run.get());
    CHECK_FAILS(stopped, "cancelled", pump.run(numbers_from(next)));
    CHECK(next == 2);
    devices.expect_numbers({0});
    if (!borrowed) {
      devices.expect_abort("the pump was cancelled");
      continue;
    }
    devices.expect_status(Status::empty);
    CHECK(Pump(devices.name, devices.ids).run(std::vector<TensorView>()) == Status::end);
    devices.expect_status(Status::end);
    CHECK(unregister_channel(devices.name));
    devices.expect_status(Status::empty);
  }
}

TEST_CASE_FIXTURE(TwoDevices, "cancelling does not wait for a slow source") {
  Pump pump(name, ids);
  CHECK_THROWS_AS(pump.run(PumpSource([&](const PumpSource::Send& /*send*/) {
    std::jthread([&] { pump.cancel(); }).join();
    expect_abort("cancelled");
    return false;
  })),
                  Stopped);
}

TEST_CASE("a pump that waits for a channel calls the thread's wait hook, and can be cancelled") {
  static Pump* waiting = nullptr;
  Pump pump(unique_name(), {}, {.timeout = forever});
  waiting = &pump;
  const detail::WaitHook hook([] { waiting->cancel(); });
  CHECK_THROWS_AS(pump.run(std::vector<TensorView>()), Stopped);
}

TEST_CASE("unregistering a name ends the one run that is using it") {
  TwoDevices devices({.senders = 1, .depth = 1});
  register_channel(devices.name, devices.ids);
  CHECK_FAILS(invalid_argument, "registered already", register_channel(devices.name, devices.ids));
  std::atomic<std::int64_t> next = 0;
  CHECK_FAILS(invalid_argument, "other devices", Pump(devices.name, {0}).run(numbers_from(next)));

  Pump pump(devices.name, devices.ids);
  std::future<Status> run = run_until_full(pump, next);
  CHECK_FAILS(invalid_argument, "another run",
              Pump(devices.name, devices.ids).run(numbers_from(next)));
  CHECK(unregister_channel(devices.name));
  CHECK_FAILS(stopped, "unregistered", run.get());
  devices.expect_numbers({0});
  devices.expect_abort("unregistered");
}

TEST_CASE_FIXTURE(TwoDevices, "bad arguments send nothing, and a pump that stops short says so") {
  std::atomic<std::int64_t> next = 0;
  PumpSource source = numbers_from(next);
  CHECK_FAILS(bad_name, "needs a channel's name", Pump(""));
  CHECK_FAILS(invalid_argument, "listed twice", Pump(name, {1, 1}));
  CHECK_FAILS(invalid_argument, "count is -1", Pump(name, ids).run(source, -1));
  expect_status(Status::empty);
  CHECK(Pump(name, ids).run(source, 1) == Status::ok);
  expect_numbers({0});
  expect_abort("destroyed before its source ended");
}

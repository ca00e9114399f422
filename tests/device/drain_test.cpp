#include <filesystem>
#include <fstream>

#include "cpu_pin.hpp"
#include "device/drains.hpp"
#include "support/sandbox.hpp"

namespace {

// The CPUs that each drain thread in this process may run on.
std::vector<std::vector<int>> affinities_of_drains() {
  std::vector<std::vector<int>> affinities;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    std::ifstream status(task.path() / "status");
    for (std::string word; name == "ringfeed-drain" && status >> word;) {
      if (word == "Cpus_allowed_list:" && status >> word)
        affinities.push_back(detail::parse_cpu_list(word));
    }
  }
  return affinities;
}

}  // namespace

TEST_CASE("the drain's thread is pinned, and no other") {
  const std::vector<int> allowed = detail::allowed_cpus();
  SUBCASE("to a CPU of its choosing") {
    const Drain drain("", open_device("host"));
    CHECK(affinities_of_drains() == std::vector(1, std::vector{drain.cpu().value()}));
  }
  SUBCASE("to the one asked for") {
    const Drain drain("", open_device("host"), {}, {.cpu = allowed.front()});
    CHECK(affinities_of_drains() == std::vector(1, std::vector{allowed.front()}));
  }
  SUBCASE("or not at all") {
    const Drain drain("", open_device("host"), {}, {.pin = false});
    CHECK_FALSE(drain.cpu());
    CHECK(affinities_of_drains() == std::vector(1, allowed));
  }
  CHECK(detail::allowed_cpus() == allowed);
}

TEST_CASE("the choice of CPU follows the mask, the device and other drains") {
  const std::vector<int> allowed = detail::allowed_cpus();
  if (allowed.size() < 2) {
    test::skip("it needs two CPUs");
    return;
  }
  const auto pin_and_keep = [](std::optional<detail::CpuPin>& pin, const std::vector<int>& nearby) {
    std::jthread([&] { pin.emplace(std::nullopt, nearby); }).join();
    return pin->cpu();
  };
  std::optional<detail::CpuPin> first;
  std::optional<detail::CpuPin> second;
  CHECK(pin_and_keep(first, {allowed.front(), 5000}) == allowed.front());
  CHECK(pin_and_keep(second, {allowed.front()}) != allowed.front());

  std::jthread([] {
    pin_to_one_cpu();
    CHECK(Drain("", open_device("host")).cpu() == detail::allowed_cpus().at(0));
  }).join();
}

TEST_CASE("CPU lists are read as the kernel writes them") {
  CHECK(detail::parse_cpu_list("0-2,8,10-11") == std::vector{0, 1, 2, 8, 10, 11});
  CHECK(detail::parse_cpu_list("").empty());
  CHECK(detail::parse_cpu_list("1,x") == std::vector{1});
}

TEST_CASE("a drain prefetches no more than it is told") {
  Drain drain("", open_device("host"), {.depth = 1}, {.prefetch = 2});
  Sender sender(drain.handle());
  for (int number = 0; number < 3; ++number) send_number(sender, number);
  CHECK_FALSE(sender.reserve({bytes_spec(1)}, 50ms));
  CHECK(drain.stats().datasets == 2);
  CHECK(receive(drain).sequence() == 0);
  CHECK(sender.reserve({bytes_spec(1)}, patience));
}

TEST_CASE("a sender can finish after the drain has gone only if all it sent was received") {
  for (const bool received : {true, false}) {
    std::optional<Drain> drain(std::in_place, "", open_device("host"));
    Sender sender(drain->handle());
    send_number(sender, 1);
    while (sender.size() != 0) std::this_thread::yield();
    if (received) receive(*drain);
    drain.reset();
    if (received) CHECK_NOTHROW(sender.finish());
    if (!received) CHECK_THROWS_AS(sender.finish(), ReceiverGone);
  }
}

TEST_CASE("bad options and unknown devices are refused, and leave no channel") {
  const std::string name = unique_name();
  const auto host = open_device("host");
  CHECK_FAILS(invalid_argument, "affinity mask", Drain(name, host, {}, {.cpu = 5000}));
  CHECK_FAILS(invalid_argument, "prefetch is 0", Drain(name, host, {}, {.prefetch = 0}));
  CHECK_FAILS(invalid_argument, "chunk is 0", Drain(name, host, {}, {.chunk = 0}));
  CHECK_FAILS(invalid_argument, "needs a device", Drain(name, nullptr));
  CHECK_FALSE(std::filesystem::exists(path_of(name)));
  for (const char* device :
       {"", "gpu", "cuda:", "cuda:-1", "cuda:0x", "cuda:99999999999", "opencl0", "opencl:x"}) {
    CHECK_FAILS(no_device, "use host, cuda:N, opencl:N or auto", open_device(device));
  }
  CHECK_FAILS(no_device, "OpenCL", open_device("opencl:99"));
}

TEST_CASE("a drain's fileno is readable while there is a dataset, an end or an error") {
  Drain drain("", open_device("host"), {.senders = 1});
  const int fd = drain.fileno();
  CHECK_FALSE(readable(fd, 50ms));
  Sender sender(drain.handle());
  send_pattern(sender, 100, 1);
  REQUIRE(readable(fd, 60s));
  CHECK(got(drain, 100, 1));

  sender.abort("no more");
  const auto next_ending = [&] {
    while (readable(fd, 60s) && status_of(drain, no_wait) == Status::empty) {
    }
    return 0;
  };
  CHECK_FALSE(caught<SenderAborted>(next_ending).ends_epoch());
  CHECK(caught<SenderAborted>(next_ending).ends_epoch());
}

TEST_CASE("an event loop is woken to ask for a dataset that there was no memory to prefetch") {
  Drain drain("", open_device("host"), {}, {.device_memory = 3 * mib / 2});
  Sender sender(drain.handle());
  for (std::uint64_t seed = 0; seed < 3; ++seed) send_pattern(sender, mib, seed);
  DeviceDataset dataset;
  for (std::uint64_t seed = 0; seed < 3; ++seed) {
    do {
      REQUIRE(readable(drain.fileno(), 60s));
    } while (drain.receive(dataset, no_wait) == Status::empty);
    CHECK(is_pattern(read_back(dataset[0]), mib, seed));
  }
}

TEST_CASE("a tensor of bools is read back as a vector") {
  Drain drain("", open_device("host"));
  Sender sender(drain.handle());
  const std::array mask{true, false, true};
  sender.send({TensorView(mask)});
  CHECK(receive(drain)[0].to_vector<bool>() == std::vector{true, false, true});
}

#include <sys/resource.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <future>
#include <random>
#include <thread>
#include <utility>

#include "capi/acltdt.hpp"
#include "support/sandbox.hpp"

namespace {

std::filesystem::path file_of(const std::string& name) {
  return std::filesystem::path(path_of(name)).replace_filename("ringfeed-acltdt.0." + name);
}

std::size_t waiting_in(acltdtChannelHandle* handle) {
  std::size_t size = 0;
  expect(acltdtQueryChannelSize(handle, &size) == ACL_SUCCESS, "the size is known");
  return size;
}

aclError try_receive(acltdtChannelHandle* handle, std::int32_t timeout) {
  return acltdtReceiveTensor(handle, Own(acltdtCreateDataset()), timeout);
}

// Returns once `call` is asleep on another thread.
std::future<aclError> blocked(const std::function<aclError()>& call) {
  std::promise<pid_t> thread;
  std::future<pid_t> id = thread.get_future();
  auto result = std::async(std::launch::async, [call, thread = std::move(thread)]() mutable {
    thread.set_value(gettid());
    return call();
  });
  await_sleep(id.get());
  std::this_thread::sleep_for(20ms);
  return result;
}

}  // namespace

TEST_CASE("a channel holds exactly its capacity, until its last handle is destroyed") {
  for (const std::size_t capacity : {2U, 8192U}) {
    const std::string name = unique_name();
    auto first = open_channel(name, capacity);
    for (std::int64_t seed = 0; waiting_in(first) < capacity; ++seed) {
      REQUIRE(send_seed(first, seed, 0) == ACL_SUCCESS);
    }
    auto second = open_channel(name, 5);
    first.reset();
    CHECK(send_seed(second, 9, 0) == ACL_ERROR_RT_QUEUE_FULL);
    CHECK(send_seed(second, 9, 20) == ACL_ERROR_RT_QUEUE_FULL);
    CHECK(waiting_in(second) == capacity);
    CHECK(receive_seed(second, 0) == 0);
    CHECK(acltdtCleanChannel(second) == ACL_SUCCESS);
    CHECK(try_receive(second, 20) == ACL_ERROR_RT_QUEUE_EMPTY);
    CHECK(send_seed(second, 7, 0) == ACL_SUCCESS);
    second.reset();
    CHECK_FALSE(std::filesystem::exists(file_of(name)));
    CHECK(waiting_in(open_channel(name, 2)) == 0);
  }
}

TEST_CASE("a name may be any bytes, and each device has its own channel") {
  const std::string stem = unique_name();
  CHECK(acltdtCreateChannelWithCapacity(0, stem.c_str(), 1) == nullptr);
  CHECK(acltdtCreateChannelWithCapacity(0, stem.c_str(), 8193) == nullptr);
  CHECK(acltdtCreateChannelWithCapacity(0, std::string(128, 'a').c_str(), 2) == nullptr);

  const std::string slashes = stem + std::string(126 - stem.size(), '/');
  std::vector<Own<acltdtChannelHandle>> handles;
  handles.emplace_back(acltdtCreateChannelWithCapacity(1, stem.c_str(), 2));
  for (const std::string& name :
       {stem, stem + "/../\n\xff", stem + "/", stem + "%2f", slashes + "a", slashes + "b"}) {
    handles.push_back(open_channel(name, 2));
  }
  for (const auto& handle : handles) {
    CHECK(send_seed(handle, 1, 0) == ACL_SUCCESS);
    CHECK(waiting_in(handle) == 1);
  }
}

TEST_CASE("plain handles wait for ever, and receive only under their prefix") {
  const std::string name = unique_name() + std::string(300, 'n');
  const Own sending(acltdtCreateChannel(0, name.c_str()));
  const Own receiving(acltdtCreateChannel(0, ("TF_RECEIVE_" + name).c_str()));
  CHECK(send_seed(sending, 1, 3000) == ACL_ERROR_INVALID_PARAM);
  for (const std::int64_t seed : {1, 2}) CHECK(send_seed(sending, seed, -1) == ACL_SUCCESS);
  CHECK(try_receive(sending, -1) == ACL_ERROR_INVALID_PARAM);
  CHECK(try_receive(receiving, 0) == ACL_ERROR_INVALID_PARAM);
  const Own dataset(acltdtCreateDataset());
  CHECK(acltdtReceiveTensor(receiving, dataset, -1) == ACL_SUCCESS);
  CHECK(acltdtReceiveTensor(receiving, dataset, -1) == ACL_ERROR_INVALID_PARAM);
  CHECK(seed_in(dataset) == 1);
  CHECK(receive_seed(receiving, -1) == 2);
  std::size_t size = 0;
  CHECK(acltdtQueryChannelSize(sending, &size) == ACL_ERROR_FEATURE_UNSUPPORTED);
  CHECK(acltdtCleanChannel(receiving) == ACL_ERROR_FEATURE_UNSUPPORTED);
}

TEST_CASE("a capacity counts even if a plain handle came first") {
  const std::string name = unique_name();
  const Own plain(acltdtCreateChannel(0, name.c_str()));
  const auto bounded = open_channel(name, 2);
  for (const std::int64_t seed : {1, 2}) CHECK(send_seed(plain, seed, -1) == ACL_SUCCESS);
  CHECK(send_seed(bounded, 3, 0) == ACL_ERROR_RT_QUEUE_FULL);
}

TEST_CASE("stopping or destroying a handle wakes the calls on it, and no others") {
  const std::string name = unique_name();
  const auto other = open_channel(name, 2);
  auto bystander = blocked([&] { return try_receive(other, -1); });
  for (const auto wake : {acltdtStopChannel, acltdtDestroyChannel}) {
    const auto handle = open_channel(name, 2);
    auto receiving = blocked([&] { return try_receive(handle, -1); });
    CHECK(wake(handle) == ACL_SUCCESS);
    CHECK(receiving.get() == ACL_ERROR_FAILURE);
    CHECK(try_receive(handle, -1) ==
          (wake == acltdtStopChannel ? ACL_ERROR_FAILURE : ACL_ERROR_INVALID_PARAM));
  }
  CHECK(send_seed(other, 0) == ACL_SUCCESS);
  CHECK(bystander.get() == ACL_SUCCESS);

  for (const std::int64_t seed : {1, 2}) send_seed(other, seed);
  auto sending = blocked([&] { return send_seed(other, 3, -1); });
  acltdtStopChannel(other);
  CHECK(sending.get() == ACL_ERROR_FAILURE);
  CHECK(receive_seed(other) == 1);
}

TEST_CASE("processes and threads share a channel: each dataset arrives once, whole and in order") {
  constexpr std::int64_t senders = 3;
  constexpr std::int64_t each = 400;
  const std::string name = unique_name();
  const auto channel = open_channel(name, 3);
  std::vector<Child> children;
  for (std::int64_t sender = 0; sender < senders; ++sender) {
    children.emplace_back([&] {
      const auto own = open_channel(name, 3);
      std::mt19937 random(static_cast<unsigned>(sender));
      for (std::int64_t seed = sender; seed < senders * each; seed += senders) {
        // One uses the handle that it inherited.
        expect(send_seed(sender == 0 ? channel : own, seed, a_minute, random() % (64 * kib)) ==
                   ACL_SUCCESS,
               "a send succeeds");
      }
    });
  }
  const auto receive_half = [&] {
    const Own dataset(acltdtCreateDataset());
    std::vector<std::int64_t> seeds;
    std::vector<std::int64_t> last(senders, -1);
    while (std::ssize(seeds) < senders * each / 2) {
      expect(acltdtReceiveTensor(channel, dataset, a_minute) == ACL_SUCCESS, "a dataset arrives");
      const std::int64_t seed = seeds.emplace_back(seed_in(dataset));
      expect(std::exchange(last[static_cast<std::size_t>(seed % senders)], seed) < seed, "order");
    }
    return seeds;
  };
  auto other_half = std::async(std::launch::async, receive_half);
  std::vector<std::int64_t> seeds = receive_half();
  std::ranges::copy(other_half.get(), std::back_inserter(seeds));
  std::ranges::sort(seeds);
  CHECK(std::ranges::adjacent_find(seeds) == seeds.end());
  CHECK(seeds.back() == senders * each - 1);
  CHECK(std::filesystem::file_size(file_of(name)) < mib);  // Its room is used again.
  for (Child& child : children) CHECK(child.join() == 0);
}

TEST_CASE("a process may be killed at any moment of a send or a receive") {
  const std::string name = unique_name();
  const auto channel = open_channel(name, 4);
  std::mt19937 random(5);
  for (int round = 0; round < 30; ++round) {
    const Gate started;
    Child doomed([&] {
      const auto own = open_channel(name, 4);
      const Own dataset(acltdtCreateDataset());
      send_seed(own, round, a_minute, 2 * mib);
      started.open();
      while (true) {
        acltdtReceiveTensor(own, dataset, 0);
        acltdtSendTensor(own, dataset, 0);
      }
    });
    started.wait();
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 3000));
    doomed.kill();
    REQUIRE(waiting_in(channel) <= 1);
    if (waiting_in(channel) == 1) REQUIRE(receive_seed(channel) == round);
    REQUIRE(send_seed(channel, 99) == ACL_SUCCESS);
    REQUIRE(receive_seed(channel) == 99);
  }
}

TEST_CASE("what the last process leaves is removed when it exits, or else when it is reopened") {
  const std::string name = unique_name();
  for (const bool killed : {false, true}) {
    Child([&] {
      send_seed(open_channel(name, 2).release(), 1);
      if (killed) raise(SIGKILL);
      std::exit(0);
    }).join();
    CHECK(std::filesystem::exists(file_of(name)) == killed);
    CHECK(waiting_in(open_channel(name, 2)) == 0);
  }
  CHECK_FALSE(std::filesystem::exists(file_of(name)));
}

TEST_CASE("running out of room is an error that loses nothing") {
  const auto overflow = [](const char* remedy) {
    const auto channel = open_channel(unique_name(), 4);
    expect(send_seed(channel, 1) == ACL_SUCCESS, "a small dataset fits");
    expect(send_seed(channel, 2, 0, 2 * mib) == ACL_ERROR_BAD_ALLOC, "a large one does not");
    expect(last_error_says(remedy), "the remedy is named");
    expect(waiting_in(channel) == 1 && receive_seed(channel) == 1, "the first is still there");
  };
  with_small_shm("1m", [&] { overflow("--shm-size"); });
  CHECK(Child([&] {
          const rlimit limit{mib, mib};
          setrlimit(RLIMIT_FSIZE, &limit);
          overflow("ulimit -f");
        }).join() == 0);
}

TEST_CASE("whatever is written over the file, calls return") {
  const std::string name = unique_name();
  std::mt19937_64 random(6);
  int failures = 0;
  for (int round = 0; round < 300; ++round) {
    const auto channel = open_channel(name, 4);
    send_seed(channel, 1);
    // One of the header's first words, or of the message's.
    const std::size_t message = std::filesystem::file_size(file_of(name)) - 64 - 100;
    const std::uint64_t word = random() >> random() % 64;
    std::fstream(file_of(name), std::ios::in | std::ios::out | std::ios::binary)
        .seekp(static_cast<std::streamoff>(random() % 2 * message + random() % 7 * 8))
        .write(reinterpret_cast<const char*>(&word), sizeof word);
    const aclError code = try_receive(channel, 0);
    REQUIRE(
        (code == ACL_SUCCESS || code == ACL_ERROR_RT_QUEUE_EMPTY || last_error_says("corrupt")));
    failures += code == ACL_ERROR_FAILURE ? 1 : 0;
    send_seed(channel, 2, 0);
  }
  CHECK(failures > 50);
}

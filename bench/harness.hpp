// Each benchmark is a number of rounds. A round runs ringfeed and its baselines back to back, so
// that their ratio is taken under the same conditions.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include <benchmark/benchmark.h>

namespace bench {

inline constexpr std::size_t mib = std::size_t{1} << 20U;

/// A stream of messages, of which the first `warm_up` are not timed.
struct Work {
  std::size_t size;
  std::size_t warm_up;
  std::size_t timed;

  std::size_t total() const { return warm_up + timed; }
};

/// A process on the second of our CPUs. While it lasts, this thread keeps to the first.
class Peer {
 public:
  explicit Peer(const std::function<void()>& body);
  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;
  ~Peer();

 private:
  pid_t pid_;
};

/// Zeroed memory that a Peer shares.
class SharedMemory {
 public:
  explicit SharedMemory(std::size_t size);
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::span<std::byte> bytes_;
};

/// The sum of every 64-bit word: how each receiver reads each byte.
std::uint64_t sum_words(std::span<const std::byte> bytes);

/// Words that are all 1, but for the first, which is the message's number.
class Payload {
 public:
  explicit Payload(std::size_t size) : words_(size / sizeof(std::uint64_t), 1) {}

  std::span<const std::byte> numbered(std::uint64_t number) {
    words_[0] = number;
    return std::as_bytes(std::span(words_));
  }

 private:
  std::vector<std::uint64_t> words_;
};

void require(bool condition, const char* otherwise);

/// Calls `step(number)` for all of the work, and returns the timed steps a second.
template <class Step>
double rate_of(const Work& work, Step step) {
  std::size_t number = 0;
  for (; number < work.warm_up; ++number) step(number);
  const auto start = std::chrono::steady_clock::now();
  for (; number < work.total(); ++number) step(number);
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  return static_cast<double>(work.timed) / seconds.count();
}

/// The same for `receive()`, which returns the sum_words() of the next Payload. Each is checked.
template <class Receive>
double receiving_rate(const Work& work, Receive receive) {
  return rate_of(work, [&](std::size_t number) {
    if (receive() != number + work.size / sizeof(std::uint64_t) - 1)
      require(false, "wrong bytes arrived");
  });
}

template <class Send>
void send_all(const Work& work, Send send) {
  Payload payload(work.size);
  for (std::size_t number = 0; number < work.total(); ++number) send(payload.numbered(number));
}

struct Contender {
  std::string name;
  std::function<double()> rate;
};

/// Runs one round, starting with another contender each time. Reports each rate, and the first
/// contender's as a ratio to each of the others.
void compare(benchmark::State& state, const std::vector<Contender>& contenders);

/// Makes a benchmark report the median and the range of its rounds.
void in_rounds(benchmark::internal::Benchmark* benchmark);

}  // namespace bench

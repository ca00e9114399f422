// What most tests need.
#pragma once

#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <doctest/doctest.h>
#include <ringfeed/error.hpp>
#include <ringfeed/timeout.hpp>

#include "support/process.hpp"

using namespace std::chrono_literals;
using namespace ringfeed;
using namespace test;

#if defined(__GLIBC__) && __GLIBC_MINOR__ < 30
inline pid_t gettid() { return static_cast<pid_t>(syscall(SYS_gettid)); }
#endif

namespace test {

using Buffer = std::vector<std::byte>;

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = 1024 * kib;

/// For a wait that must succeed: long enough for any machine, short enough to end a hang.
inline constexpr Timeout patience = 60s;

/// Bytes that differ with the seed and from place to place.
inline void fill(std::span<std::byte> bytes, std::uint64_t seed) {
  std::uint64_t word = (seed + 1) * 0x9e37'79b9'7f4a'7c15;
  for (std::size_t offset = 0; offset < bytes.size(); offset += sizeof word) {
    word = word * 6364136223846793005 + 1442695040888963407;
    if (bytes.size() - offset >= sizeof word) {
      std::memcpy(bytes.data() + offset, &word, sizeof word);
    } else {
      std::memcpy(bytes.data() + offset, &word, bytes.size() - offset);
    }
  }
}

inline Buffer pattern(std::size_t size, std::uint64_t seed) {
  Buffer bytes(size);
  fill(bytes, seed);
  return bytes;
}

inline bool same(std::span<const std::byte> left, std::span<const std::byte> right) {
  return left.size() == right.size() &&
         (left.empty() || std::memcmp(left.data(), right.data(), left.size()) == 0);
}

inline bool is_pattern(std::span<const std::byte> bytes, std::size_t size, std::uint64_t seed) {
  return same(bytes, pattern(size, seed));
}

inline bool readable(int fd, std::chrono::milliseconds within) {
  pollfd request{.fd = fd, .events = POLLIN, .revents = 0};
  return poll(&request, 1, static_cast<int>(within.count())) == 1;
}

/// The error of that class that `action` throws. Anything else fails the test.
template <class Thrown = Error, class Action>
Thrown caught(Action action) {
  try {
    static_cast<void>(action());
  } catch (const Thrown& error) {
    return error;
  }
  throw std::runtime_error("expected an error, and none came");
}

/// Whether `action` throws an Error with this code, whose message has these words.
template <class Action>
bool fails(Errc code, std::string_view words, Action action) {
  const Error error = caught(action);
  if (error.code() == code &&
      std::string_view(error.what()).find(words) != std::string_view::npos) {
    return true;
  }
  std::fprintf(stderr, "got error %d: %s\n", static_cast<int>(error.code()), error.what());
  return false;
}

}  // namespace test

#define CHECK_FAILS(code, words, ...) CHECK(fails(Errc::code, words, [&] { return __VA_ARGS__; }))

// What is sent, and how it is checked. Each message is a window on one array of the numbers 0, 1,
// 2 ..., a cache line further on than the one before. So it costs nothing to make, differs from its
// neighbours in every word, and its first word tells its sender and what its sum must be.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "trial.hpp"

namespace bench {

/// The sum of every 64-bit word, with AVX2 where there is that.
std::uint64_t sum_words(Bytes bytes);

/// Fails unless words from all over a message are in their places, which no sum can tell.
void check_places(Bytes message);

/// What a receiver makes of a message, by reading every byte.
struct Digest {
  explicit Digest(Bytes message) : sum(sum_words(message)) {
    std::memcpy(&first, message.data(), sizeof first);
    if (message.size() > 4096) check_places(message);
  }

  std::uint64_t first = 0;
  std::uint64_t sum;
};

class Payloads {
 public:
  explicit Payloads(const Trial& trial);

  /// One sender's messages.
  class Stream {
   public:
    Stream(const Payloads& payloads, std::size_t sender)
        : start_(payloads.start_ + sender * sender_words), words_(payloads.words_) {}

    Bytes next() { return window(advance(window_)); }
    Bytes last() const { return window(last_window); }

   private:
    Bytes window(std::size_t index) const {
      return std::as_bytes(std::span(start_ + index * line_words, words_));
    }

    const std::uint64_t* start_;
    std::size_t words_;
    std::size_t window_ = 0;
  };

  /// Fails unless each sender's messages come whole and in order.
  class Checker {
   public:
    explicit Checker(const Trial& trial) : words_(trial.size / 8), windows_(trial.senders) {}

    /// Returns whether it was its sender's last.
    bool check(const Digest& digest) {
      const std::size_t sender = digest.first / sender_words;
      const std::size_t window = digest.first % sender_words / line_words;
      require(sender < windows_.size() &&
                  digest.sum == words_ * digest.first + words_ * (words_ - 1) / 2,
              "wrong bytes arrived");
      if (window == last_window) return true;
      require(window == advance(windows_[sender]), "a message was lost or repeated");
      ++count_;
      return false;
    }

    std::size_t count() const { return count_; }

   private:
    std::size_t words_;
    std::vector<std::size_t> windows_;
    std::size_t count_ = 0;
  };

 private:
  static constexpr std::size_t line_words = 8;
  static constexpr std::size_t cycle = 61;  // A prime, so that no ring's length is a multiple.
  static constexpr std::size_t last_window = 63;
  static constexpr std::size_t sender_words = (last_window + 1) * line_words;

  static std::size_t advance(std::size_t& window) {
    const std::size_t current = window;
    window = current + 1 == cycle ? 0 : current + 1;
    return current;
  }

  std::size_t words_;
  std::vector<std::uint64_t> memory_;
  std::uint64_t* start_;
};

}  // namespace bench

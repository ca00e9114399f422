#include "payload.hpp"

#include <numeric>

namespace bench {

#if defined(__x86_64__)
[[gnu::target_clones("avx2", "default")]]
#endif
std::uint64_t
sum_words(Bytes bytes) {
  std::uint64_t sum = 0;
  for (std::size_t index = 0; index < bytes.size() / sizeof sum; ++index) {
    std::uint64_t word = 0;
    std::memcpy(&word, bytes.data() + index * sizeof word, sizeof word);
    sum += word;
  }
  return sum;
}

void check_places(Bytes message) {
  const auto word = [&](std::size_t index) {
    std::uint64_t value = 0;
    std::memcpy(&value, message.data() + index * sizeof value, sizeof value);
    return value;
  };
  const std::size_t words = message.size() / 8;
  for (std::size_t index = 0; index < words; index += words / 16 + 1) {
    require(word(index) == word(0) + index, "bytes arrived in the wrong places");
  }
}

Payloads::Payloads(const Trial& trial)
    : words_(trial.size / 8), memory_(words_ + trial.senders * sender_words + line_words) {
  const auto word = reinterpret_cast<std::uintptr_t>(memory_.data()) / 8;
  start_ = memory_.data() + (line_words - word % line_words);  // On a cache line.
  std::iota(start_, memory_.data() + memory_.size(), std::uint64_t{0});
}

}  // namespace bench

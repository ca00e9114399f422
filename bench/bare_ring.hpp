#pragma once

#include <atomic>
#include <new>

#include "harness.hpp"

namespace bench {

/// The limit for a transport between two processes: fixed slots that are used again and again, two
/// cached cursors, and spinning. It checks nothing, and notices no death.
class BareRing {
 public:
  /// `slots` is a power of two. A side that finds the ring full or empty keeps away for `pause`.
  BareRing(std::size_t slot_size, std::size_t slots, std::chrono::nanoseconds pause)
      : memory_(cursors_size + slot_size * slots),
        cursors_(*new (memory_.bytes().data()) Cursors),
        slot_size_(slot_size),
        slots_(slots),
        pause_(pause) {}

  double rate(const Work& work) {
    const Peer sender([&] { send_all(work, [&](auto bytes) { write(bytes); }); });
    return receiving_rate(work, [&] { return read(); });
  }

 private:
  static constexpr std::size_t cursors_size = 4096;

  struct Cursors {
    alignas(128) std::atomic<std::size_t> head{0};
    alignas(128) std::atomic<std::size_t> tail{0};
  };

  std::span<std::byte> slot() const {
    return memory_.bytes().subspan(cursors_size + (own_ & (slots_ - 1)) * slot_size_, slot_size_);
  }

  template <class Ready>
  void await(const std::atomic<std::size_t>& cursor, Ready ready) {
    while (!ready()) {
      other_ = cursor.load(std::memory_order_acquire);
      if (ready()) return;
      const auto until = std::chrono::steady_clock::now() + pause_;
      while (std::chrono::steady_clock::now() < until) {
      }
    }
  }

  void write(std::span<const std::byte> bytes) {
    await(cursors_.tail, [&] { return own_ - other_ < slots_; });
    std::memcpy(slot().data(), bytes.data(), bytes.size());
    cursors_.head.store(++own_, std::memory_order_release);  // Pairs with the reader's await().
  }

  std::uint64_t read() {
    await(cursors_.head, [&] { return own_ < other_; });
    const std::uint64_t sum = sum_words(slot());
    cursors_.tail.store(++own_, std::memory_order_release);  // Pairs with the writer's await().
    return sum;
  }

  SharedMemory memory_;
  Cursors& cursors_;
  std::size_t slot_size_;
  std::size_t slots_;
  std::chrono::nanoseconds pause_;
  std::size_t own_ = 0;
  std::size_t other_ = 0;
};

}  // namespace bench

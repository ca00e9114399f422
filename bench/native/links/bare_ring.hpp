#pragma once

#include <atomic>
#include <bit>

#include "../parties.hpp"
#include "../payload.hpp"

namespace bench {

/// The least that a transport between two processes can do: memcpy into fixed slots, two cached
/// cursors, and spinning. It checks nothing, and notices no death.
class BareRing {
 public:
  static constexpr Parties::Kind parties = Parties::Kind::processes;

  explicit BareRing(const Trial& trial)
      : size_(trial.size), depth_(trial.depth), pause_(trial.pause_ns), slots_(size_ * depth_) {
    require(trial.senders == 1 && std::has_single_bit(depth_),
            "the bare ring has one sender, and a depth that is a power of two");
  }

 private:
  struct Cursors {
    alignas(128) std::atomic<std::size_t> head;
    alignas(128) std::atomic<std::size_t> tail;
  };

  struct End {
    explicit End(const BareRing& ring)
        : cursors(*ring.cursors_),
          slots(ring.slots_.bytes().data()),
          size(ring.size_),
          depth(ring.depth_),
          pause(ring.pause_) {}

    std::byte* slot() const { return slots + (own & (depth - 1)) * size; }

    template <class Ready>
    void await(const std::atomic<std::size_t>& cursor, Ready ready) {
      while (!ready()) {
        other = cursor.load(std::memory_order_acquire);
        if (pause.count() == 0 || ready()) continue;
        const auto until = Clock::now() + pause;
        while (Clock::now() < until) {
        }
      }
    }

    Cursors& cursors;
    std::byte* slots;
    std::size_t size;
    std::size_t depth;
    std::chrono::nanoseconds pause;
    std::size_t own = 0;
    std::size_t other = 0;
  };

 public:
  class Rx {
   public:
    explicit Rx(BareRing& ring) : end_(ring) {}

    Digest receive() {
      end_.await(end_.cursors.head, [&] { return end_.own < end_.other; });
      const Digest digest({end_.slot(), end_.size});
      end_.cursors.tail.store(++end_.own, std::memory_order_release);  // Pairs with Tx's await().
      return digest;
    }

   private:
    End end_;
  };

  class Tx {
   public:
    Tx(BareRing& ring, std::size_t /*number*/) : end_(ring) {}

    void send(Bytes message) {
      end_.await(end_.cursors.tail, [&] { return end_.own - end_.other < end_.depth; });
      std::memcpy(end_.slot(), message.data(), message.size());
      end_.cursors.head.store(++end_.own, std::memory_order_release);  // Pairs with Rx's await().
    }

   private:
    End end_;
  };

 private:
  std::size_t size_;
  std::size_t depth_;
  std::chrono::nanoseconds pause_;
  SharedMemory slots_;
  Shared<Cursors> cursors_;
};

}  // namespace bench

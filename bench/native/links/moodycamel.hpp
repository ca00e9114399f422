#pragma once

#include <array>
#include <memory>

#include <concurrentqueue.h>

#include "../parties.hpp"
#include "../payload.hpp"

namespace bench {

// moodycamel's ConcurrentQueue, between the threads of one process. Both links use its tokens, and
// poll.

template <class T>
class TokenQueue {
 public:
  TokenQueue(std::size_t depth, std::size_t producers) : queue_(depth, producers, 0) {}

  class Producer {
   public:
    explicit Producer(TokenQueue& owner) : queue_(owner.queue_), token_(queue_) {}

    void push(const T& value) {
      while (!queue_.try_enqueue(token_, value)) std::this_thread::yield();
    }

   private:
    moodycamel::ConcurrentQueue<T>& queue_;
    moodycamel::ProducerToken token_;
  };

  class Consumer {
   public:
    explicit Consumer(TokenQueue& owner) : queue_(owner.queue_), token_(queue_) {}

    const T& pop() {
      while (next_ == count_) {
        count_ = queue_.try_dequeue_bulk(token_, bulk_.begin(), bulk_.size());
        next_ = 0;
      }
      return bulk_[next_++];
    }

   private:
    moodycamel::ConcurrentQueue<T>& queue_;
    moodycamel::ConsumerToken token_;
    std::array<T, 32> bulk_{};
    std::size_t next_ = 0;
    std::size_t count_ = 0;
  };

 private:
  moodycamel::ConcurrentQueue<T> queue_;
};

/// The queue holds the messages, which are of one cache line.
class MoodycamelValues {
  using Message = std::array<std::byte, 64>;

 public:
  static constexpr Parties::Kind parties = Parties::Kind::threads;

  explicit MoodycamelValues(const Trial& trial) : queue_(trial.depth, trial.senders) {
    require(trial.size == sizeof(Message), "the messages are not of 64 bytes");
  }

  class Rx {
   public:
    explicit Rx(MoodycamelValues& link) : messages_(link.queue_) {}

    Digest receive() { return Digest(messages_.pop()); }

   private:
    TokenQueue<Message>::Consumer messages_;
  };

  class Tx {
   public:
    Tx(MoodycamelValues& link, std::size_t /*number*/) : messages_(link.queue_) {}

    void send(Bytes message) { messages_.push(*reinterpret_cast<const Message*>(message.data())); }

   private:
    TokenQueue<Message>::Producer messages_;
  };

 private:
  TokenQueue<Message> queue_;
};

/// One queue holds pointers to full buffers, and another takes them back.
class MoodycamelPointers {
  using Pointers = TokenQueue<std::byte*>;

 public:
  static constexpr Parties::Kind parties = Parties::Kind::threads;

  explicit MoodycamelPointers(const Trial& trial)
      : trial_(trial),
        buffers_(trial.size * trial.depth),
        full_(trial.depth, 1),
        empty_(trial.depth, 1) {
    require(trial.senders == 1, "there is more than one sender");
  }

  class Rx {
   public:
    explicit Rx(MoodycamelPointers& link)
        : size_(link.trial_.size), full_(link.full_), empty_(link.empty_) {
      for (std::size_t index = 0; index < link.trial_.depth; ++index) {
        empty_.push(link.buffers_.bytes().data() + index * size_);
      }
    }

    Digest receive() {
      std::byte* const buffer = full_.pop();
      const Digest digest({buffer, size_});
      empty_.push(buffer);
      return digest;
    }

   private:
    std::size_t size_;
    Pointers::Consumer full_;
    Pointers::Producer empty_;
  };

  class Tx {
   public:
    Tx(MoodycamelPointers& link, std::size_t /*number*/) : full_(link.full_), empty_(link.empty_) {}

    void send(Bytes message) {
      std::byte* const buffer = empty_.pop();
      std::memcpy(buffer, message.data(), message.size());
      full_.push(buffer);
    }

   private:
    Pointers::Producer full_;
    Pointers::Consumer empty_;
  };

 private:
  Trial trial_;
  SharedMemory buffers_;
  Pointers full_;
  Pointers empty_;
};

}  // namespace bench

#pragma once

#include <unistd.h>

#include <boost/interprocess/ipc/message_queue.hpp>

#include "../parties.hpp"
#include "../payload.hpp"

namespace bench {

/// Boost.Interprocess's message_queue, with its blocking calls and one priority.
class MessageQueueLink {
 public:
  static constexpr Parties::Kind parties = Parties::Kind::processes;

  explicit MessageQueueLink(const Trial& trial)
      : name_("ringfeed-bench-" + std::to_string(getpid())),
        queue_(boost::interprocess::create_only, name_.c_str(), trial.depth, trial.size,
               boost::interprocess::permissions(0600)) {
    Queue::remove(name_.c_str());  // The senders inherit the mapping.
  }

  using Queue = boost::interprocess::message_queue;

  class Rx {
   public:
    explicit Rx(MessageQueueLink& link) : queue_(link.queue_), buffer_(queue_.get_max_msg_size()) {}

    Digest receive() {
      std::size_t size = 0;
      unsigned priority = 0;
      queue_.receive(buffer_.data(), buffer_.size(), size, priority);
      return Digest({buffer_.data(), size});
    }

   private:
    Queue& queue_;
    std::vector<std::byte> buffer_;
  };

  class Tx {
   public:
    Tx(MessageQueueLink& link, std::size_t /*number*/) : queue_(link.queue_) {}

    void send(Bytes message) { queue_.send(message.data(), message.size(), 0); }

   private:
    Queue& queue_;
  };

 private:
  std::string name_;
  Queue queue_;
};

}  // namespace bench

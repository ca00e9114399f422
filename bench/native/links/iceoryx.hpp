#pragma once

#include <unistd.h>

extern "C" {
#include <iceoryx_binding_c/log.h>
#include <iceoryx_binding_c/publisher.h>
#include <iceoryx_binding_c/runtime.h>
#include <iceoryx_binding_c/subscriber.h>
#include <iceoryx_binding_c/wait_set.h>
}

#include "../parties.hpp"
#include "../payload.hpp"

namespace bench {

enum class Waiting { polling, wait_set };

/// Loaned chunks, and a publisher that waits for its subscriber. RouDi must be running.
template <Waiting waiting>
class IceoryxLink {
 public:
  static constexpr Parties::Kind parties = Parties::Kind::processes;

  explicit IceoryxLink(const Trial& trial) : trial_(trial) {
    static int links = 0;
    event_ = std::to_string(getpid()) + "-" + std::to_string(links++);
  }

  class Rx {
   public:
    explicit Rx(IceoryxLink& link) : size_(link.trial_.size) {
      join_roudi();
      iox_sub_options_t options;
      iox_sub_options_init(&options);
      options.queueCapacity = link.trial_.depth;
      options.queueFullPolicy = QueueFullPolicy_BLOCK_PRODUCER;
      subscriber_ = iox_sub_init(&storage_, "ringfeed", "bench", link.event_.c_str(), &options);
      if (waiting == Waiting::polling) return;
      wait_set_ = iox_ws_init(&wait_set_storage_);
      iox_ws_attach_subscriber_state(wait_set_, subscriber_, SubscriberState_HAS_DATA, 0, nullptr);
    }
    Rx(const Rx&) = delete;
    Rx& operator=(const Rx&) = delete;
    ~Rx() {
      if (wait_set_ != nullptr) iox_ws_deinit(wait_set_);
      iox_sub_deinit(subscriber_);
    }

    Digest receive() {
      const void* chunk = nullptr;
      while (iox_sub_take_chunk(subscriber_, &chunk) != ChunkReceiveResult_SUCCESS) {
        iox_notification_info_t notification = nullptr;
        std::uint64_t missed = 0;
        if (waiting == Waiting::wait_set) iox_ws_wait(wait_set_, &notification, 1, &missed);
      }
      const Digest digest({static_cast<const std::byte*>(chunk), size_});
      iox_sub_release_chunk(subscriber_, chunk);
      return digest;
    }

   private:
    std::size_t size_;
    iox_sub_storage_t storage_{};
    iox_sub_t subscriber_;
    iox_ws_storage_t wait_set_storage_{};
    iox_ws_t wait_set_ = nullptr;
  };

  class Tx {
   public:
    Tx(IceoryxLink& link, std::size_t /*number*/) {
      join_roudi();
      iox_pub_options_t options;
      iox_pub_options_init(&options);
      options.subscriberTooSlowPolicy = ConsumerTooSlowPolicy_WAIT_FOR_CONSUMER;
      publisher_ = iox_pub_init(&storage_, "ringfeed", "bench", link.event_.c_str(), &options);
      while (!iox_pub_has_subscribers(publisher_)) usleep(1000);
    }
    Tx(const Tx&) = delete;
    Tx& operator=(const Tx&) = delete;
    ~Tx() { iox_pub_deinit(publisher_); }

    void send(Bytes message) {
      void* chunk = nullptr;
      require(
          iox_pub_loan_aligned_chunk(publisher_, &chunk, static_cast<std::uint32_t>(message.size()),
                                     64) == AllocationResult_SUCCESS,
          "iceoryx has no chunk to loan");
      std::memcpy(chunk, message.data(), message.size());
      iox_pub_publish_chunk(publisher_, chunk);
    }

   private:
    iox_pub_storage_t storage_{};
    iox_pub_t publisher_;
  };

 private:
  static void join_roudi() {
    iox_set_loglevel(Iceoryx_LogLevel_Error);
    iox_runtime_init(("ringfeed-bench-" + std::to_string(getpid())).c_str());
  }

  Trial trial_;
  std::string event_;
};

}  // namespace bench

// ringfeed, with its default options.
#pragma once

#include <unistd.h>

#include <array>

#include <ringfeed/receiver.hpp>
#include <ringfeed/ring.hpp>
#include <ringfeed/sender.hpp>

#include "../parties.hpp"
#include "../payload.hpp"

namespace bench {

/// Carries a receiver's handle to its senders.
class RingfeedLink {
 public:
  static constexpr Parties::Kind parties = Parties::Kind::processes;

  explicit RingfeedLink(const Trial& trial) : trial_(trial) {}

 protected:
  std::uint32_t senders() const { return static_cast<std::uint32_t>(trial_.senders); }
  std::string name() const { return trial_.named ? "bench-" + std::to_string(getpid()) : ""; }
  void publish(const std::string& handle) { handle.copy(handle_->data(), handle_->size() - 1); }
  const char* handle() const { return handle_->data(); }

  Trial trial_;

 private:
  Shared<std::array<char, 256>> handle_;
};

/// Records of bytes.
struct RingLink : RingfeedLink {
  using RingfeedLink::RingfeedLink;

  class Rx {
   public:
    explicit Rx(RingLink& link) : reader_(link.name(), {.senders = link.senders()}) {
      link.publish(reader_.handle());
    }

    Digest receive() {
      const ringfeed::ring::Entry* entry = reader_.peek();
      for (; entry->kind != ringfeed::ring::Entry::Kind::record; entry = reader_.peek()) {
        reader_.pop();
      }
      const Digest digest(entry->bytes);
      reader_.pop();
      return digest;
    }

   private:
    ringfeed::ring::Reader reader_;
  };

  class Tx {
   public:
    Tx(RingLink& link, std::size_t /*number*/) : writer_(link.handle()) {}

    void send(Bytes message) { static_cast<void>(writer_.write(message)); }

   private:
    ringfeed::ring::Writer writer_;
  };
};

/// Datasets of one tensor, or of the message cut into several.
template <class Received>
struct BasicChannelLink : RingfeedLink {
  using RingfeedLink::RingfeedLink;

  class Rx {
   public:
    explicit Rx(BasicChannelLink& link) : receiver_(link.name(), {.senders = link.senders()}) {
      link.publish(receiver_.handle());
    }

    Digest receive() {
      require(receiver_.receive(dataset_) == ringfeed::Status::ok, "the stream ended early");
      Digest digest(dataset_[0].bytes());
      for (std::size_t index = 1; index < dataset_.size(); ++index) {
        digest.sum += sum_words(dataset_[index].bytes());
      }
      return digest;
    }

   private:
    ringfeed::Receiver receiver_;
    Received dataset_;
  };

  class Tx {
   public:
    Tx(BasicChannelLink& link, std::size_t /*number*/)
        : sender_(link.handle()),
          size_(link.trial_.size / link.trial_.tensors),
          shapes_(static_cast<std::int64_t>(link.trial_.shapes)),
          is_plain_(link.trial_.tensors == 1 && shapes_ == 1),
          shape_{static_cast<std::int64_t>(size_)} {}

    void send(Bytes message) {
      if (!is_plain_) return send_in_pieces(message);
      sender_.send({{ringfeed::DType::uint8, shape_, message}});
    }

   private:
    [[gnu::noinline]] void send_in_pieces(Bytes message) {
      const std::int64_t rows = std::int64_t{1} << (sent_++ % shapes_);
      shape_ = {rows, static_cast<std::int64_t>(size_) / rows};
      tensors_.clear();
      for (; !message.empty(); message = message.subspan(size_)) {
        tensors_.emplace_back(ringfeed::DType::uint8, shape_, message.first(size_));
      }
      sender_.send(tensors_);
    }

    ringfeed::Sender sender_;
    std::size_t size_;
    std::int64_t shapes_;
    std::int64_t sent_ = 0;
    bool is_plain_;
    ringfeed::Shape shape_;
    std::vector<ringfeed::TensorView> tensors_;
  };
};

using ChannelLink = BasicChannelLink<ringfeed::Dataset>;
using InPlaceLink = BasicChannelLink<ringfeed::BorrowedDataset>;

}  // namespace bench

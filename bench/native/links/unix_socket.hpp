#pragma once

#include <poll.h>
#include <sys/socket.h>

#include <array>

#include "../parties.hpp"
#include "../payload.hpp"

namespace bench {

/// A stream socket for each sender, with buffers as large as the system allows. The receiver takes
/// up to 256 KiB of small messages with each call.
class SocketLink {
 public:
  static constexpr Parties::Kind parties = Parties::Kind::processes;

  explicit SocketLink(const Trial& trial) : size_(trial.size), pairs_(trial.senders) {
    for (auto& pair : pairs_) {
      const int buffer = 4 << 20;
      require(socketpair(AF_UNIX, SOCK_STREAM, 0, pair.data()) == 0 &&
                  setsockopt(pair[1], SOL_SOCKET, SO_SNDBUF, &buffer, sizeof buffer) == 0,
              "cannot make a socket");
    }
  }

  class Rx {
   public:
    explicit Rx(SocketLink& link)
        : size_(link.size_), buffer_(std::max<std::size_t>((256 << 10) / size_, 1) * size_) {
      for (const auto& pair : link.pairs_) sockets_.push_back({pair[0], POLLIN, 0});
    }

    Digest receive() {
      if (unread_.empty()) refill(next_readable());
      const Digest digest(unread_.first(size_));
      unread_ = unread_.subspan(size_);
      return digest;
    }

   private:
    int next_readable() {
      if (sockets_.size() == 1) return sockets_[0].fd;
      for (;; ++turn_) {
        if (turn_ == sockets_.size()) {
          poll(sockets_.data(), sockets_.size(), -1);
          turn_ = 0;
        }
        if (sockets_[turn_].revents != 0) return sockets_[turn_++].fd;
      }
    }

    void refill(int socket) {
      std::size_t have = 0;
      do {
        const bool any_amount = have == 0 && buffer_.size() > size_;
        const ssize_t got =
            recv(socket, buffer_.data() + have, any_amount ? buffer_.size() : size_ - have % size_,
                 any_amount ? 0 : MSG_WAITALL);
        require(got > 0, "recv failed");
        have += static_cast<std::size_t>(got);
      } while (have % size_ != 0);
      unread_ = {buffer_.data(), have};
    }

    std::size_t size_;
    std::vector<std::byte> buffer_;
    Bytes unread_;
    std::vector<pollfd> sockets_;
    std::size_t turn_ = 0;
  };

  class Tx {
   public:
    Tx(SocketLink& link, std::size_t number) : socket_(link.pairs_[number][1]) {}

    void send(Bytes message) const {
      require(::send(socket_, message.data(), message.size(), 0) == std::ssize(message),
              "send failed");
    }

   private:
    int socket_;
  };

 private:
  std::size_t size_;
  std::vector<std::array<int, 2>> pairs_;
};

}  // namespace bench

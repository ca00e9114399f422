#pragma once

#include <unistd.h>

#include <zmq.h>

#include "../parties.hpp"
#include "../payload.hpp"

namespace bench {

/// PUSH and PULL over ipc. The receiver reads each message where ZeroMQ put it.
class ZeroMqLink {
 public:
  static constexpr Parties::Kind parties = Parties::Kind::processes;

  explicit ZeroMqLink(const Trial& trial) : depth_(static_cast<int>(trial.depth)) {
    static int links = 0;
    // An abstract name leaves no file behind.
    address_ = "ipc://@ringfeed-bench-" + std::to_string(getpid()) + "-" + std::to_string(links++);
  }

 private:
  class Socket {
   public:
    Socket(const ZeroMqLink& link, int type) : socket_(zmq_socket(context_, type)) {
      const int linger = 0;
      zmq_setsockopt(socket_, ZMQ_LINGER, &linger, sizeof linger);
      zmq_setsockopt(socket_, ZMQ_SNDHWM, &link.depth_, sizeof link.depth_);
      zmq_setsockopt(socket_, ZMQ_RCVHWM, &link.depth_, sizeof link.depth_);
      const auto join = type == ZMQ_PULL ? zmq_bind : zmq_connect;
      require(join(socket_, link.address_.c_str()) == 0, zmq_strerror(zmq_errno()));
    }
    Socket(const Socket&) = delete;
    Socket& operator=(const Socket&) = delete;
    ~Socket() {
      zmq_close(socket_);
      zmq_ctx_term(context_);
    }

    void* get() const { return socket_; }

   private:
    void* context_ = zmq_ctx_new();
    void* socket_;
  };

 public:
  class Rx {
   public:
    explicit Rx(ZeroMqLink& link) : socket_(link, ZMQ_PULL) { zmq_msg_init(&message_); }
    ~Rx() { zmq_msg_close(&message_); }

    Digest receive() {
      require(zmq_msg_recv(&message_, socket_.get(), 0) >= 0, "zmq_msg_recv failed");
      return Digest({static_cast<std::byte*>(zmq_msg_data(&message_)), zmq_msg_size(&message_)});
    }

   private:
    Socket socket_;
    zmq_msg_t message_{};
  };

  class Tx {
   public:
    Tx(ZeroMqLink& link, std::size_t /*number*/) : socket_(link, ZMQ_PUSH) {}

    void send(Bytes message) {
      require(zmq_send(socket_.get(), message.data(), message.size(), 0) >= 0, "zmq_send failed");
    }

   private:
    Socket socket_;
  };

 private:
  int depth_;
  std::string address_;
};

}  // namespace bench

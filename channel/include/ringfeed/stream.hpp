// Streams of frames, for cameras, sensors and model weights: the newest matters, and no one waits.
//
//     Publisher camera("front");
//     camera.send({{"image", image}});
//     if (Subscriber("front").latest(batch) == Status::ok) use(batch["image"]);
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string_view>

#include <ringfeed/dataset.hpp>
#include <ringfeed/sender.hpp>

namespace ringfeed {

/// Fixed while the stream has any user. keep + max_subscribers * (borrow + 1) is less than 192.
struct PublisherOptions {
  /// How many of the last frames can still be received, 1 to 64.
  std::uint32_t keep = 1;
  /// How many frames each subscriber may hold in place. Any more that it takes are copies.
  std::uint32_t borrow = 2;
  /// The most subscribers at once, 1 to 16.
  std::uint32_t max_subscribers = 16;
  /// The permissions of the stream's file. A subscriber must be allowed to write to it.
  unsigned mode = 0600;
};

/// The owner of a stream. It never waits for a subscriber. Use it on one thread at a time.
class Publisher {
 public:
  /// Creates the stream `name`, or goes on with it for the subscribers of its last publisher.
  explicit Publisher(std::string_view name, const PublisherOptions& options = {});

  /// Copies a frame in, spelled as for Sender::send().
  void send(const detail::ViewContents& frame);
  /// Makes room for a frame to fill in place, as Sender::reserve() does.
  [[nodiscard]] Reservation reserve(const detail::SpecContents& frame);
  /// Ends the stream cleanly. Destroying a Publisher without this is reported as its death.
  void close();

 private:
  Sender sender_;
  bool is_closed_ = false;
};

/// How a Subscriber joins its stream.
struct SubscriberOptions {
  /// How long to wait for the stream to be created.
  Timeout timeout = std::chrono::seconds(30);
  /// If false, it refuses a stream that another user owns.
  bool trust_owner = true;
};

namespace detail {

class StreamReader;

/// What a Subscriber and a DeviceSubscriber have in common.
class SubscriberBase {
 public:
  /// How many frames were passed over, between the last one that was given and the one before it.
  std::uint64_t skipped() const noexcept;
  /// Whether a frame is there that has not been seen.
  bool has_frame() const noexcept;
  /// A descriptor for poll() or an event loop, owned by the subscriber. It is readable while there
  /// is a frame or an ending to give, and may also be after an error.
  int fileno();
  /// Makes this subscriber's calls, waiting or later, throw Stopped. Any thread may call it.
  void stop() noexcept;

 protected:
  SubscriberBase(std::string_view name, const SubscriberOptions& options);
  SubscriberBase(SubscriberBase&& other) noexcept;
  SubscriberBase& operator=(SubscriberBase&& other) noexcept;
  ~SubscriberBase();

  std::unique_ptr<StreamReader> reader_;
};

}  // namespace detail

/// One reader of a stream. Use it on one thread at a time. What it writes to a frame stays its own.
class Subscriber : public detail::SubscriberBase {
 public:
  /// Joins the stream `name`. The frames that are kept there can be had at once.
  explicit Subscriber(std::string_view name, const SubscriberOptions& options = {})
      : SubscriberBase(name, options) {}

  /// Clears `frame`, then fills it with the newest that has not been seen and returns `ok`; or
  /// returns `empty`. Its sequence() is the number of frames that went before it.
  ///
  /// It returns `end` once if the publisher has closed, and throws SenderDied once if that has
  /// died. Later calls are for the frames of a successor.
  [[nodiscard]] Status latest(Dataset& frame, Timeout timeout = forever);
  /// The same for the oldest frame that is still kept and has not been seen.
  [[nodiscard]] Status receive(Dataset& frame, Timeout timeout = forever);
};

}  // namespace ringfeed

// The sending end of a channel. It copies tensors in, or reserves room to make them in place.
//
//     Sender train("train");
//     train.send({{"image", image}});
//     train.finish();
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include <ringfeed/codec.hpp>
#include <ringfeed/error.hpp>
#include <ringfeed/sender_options.hpp>
#include <ringfeed/timeout.hpp>

namespace ringfeed {

/// One pair of a dict of tensors.
template <class T>
struct Named {
  std::string_view key;
  T tensor;
};

/// A dataset to reserve, with a name or a structure.
struct DatasetSpec {
  std::span<const TensorSpec> tensors{};
  std::string_view name{};
  std::span<const std::byte> structure{};
};

/// One of a channel's seats, as a sender sees it.
struct ReceiverStatus {
  enum class State { awaited, reading, closed, died };

  State state = State::awaited;
  int pid = 0;  ///< In its own PID namespace. Zero while it is awaited.
};

namespace detail {

class DatasetWriter;

/// The ways to spell a dataset in a call. It lasts only as long as that call.
template <class T, class Described>
struct Contents {
  Contents(std::initializer_list<T> tensors) : list{.tensors = tensors} {}
  Contents(std::initializer_list<Named<T>> pairs) : dict(pairs) {}
  Contents(const Described& dataset) : list(dataset) {}

  template <std::convertible_to<std::span<const T>> Range>
  Contents(const Range& tensors) : list{.tensors = tensors} {}
  template <std::convertible_to<std::span<const Named<T>>> Range>
  Contents(const Range& pairs) : dict(pairs) {}

  Described list;
  std::optional<std::span<const Named<T>>> dict;
};

using ViewContents = Contents<TensorView, DatasetView>;
using SpecContents = Contents<TensorSpec, DatasetSpec>;

}  // namespace detail

/// Tensors to fill in place. They start with whatever was in the lane, and may be written until the
/// commit. Destroying a reservation discards it. A forked child must not use views taken before.
class Reservation {
 public:
  Reservation(Reservation&& other) noexcept = default;
  Reservation& operator=(Reservation&& other) noexcept;
  ~Reservation() { discard(); }

  std::size_t size() const;
  const MutableTensorView& operator[](std::size_t index) const;
  const MutableTensorView& operator[](std::string_view key) const;

  /// Waits only for a dataset that has to be sliced.
  void commit();
  /// After `full`, it can be committed again.
  [[nodiscard]] Status commit(Timeout timeout);
  void discard() noexcept;

 private:
  friend class Sender;
  explicit Reservation(std::shared_ptr<detail::DatasetWriter> writer)
      : writer_(std::move(writer)) {}
  detail::DatasetWriter& open_writer() const;

  std::shared_ptr<detail::DatasetWriter> writer_;
};

/// One lane of a channel. Use it on one thread at a time; only stop() may be called from any.
///
/// Calls throw ReceiverGone or Stopped once sending is pointless. Destroying a Sender that has not
/// finished aborts it.
class Sender {
 public:
  /// `channel` is a name or a Receiver's handle().
  explicit Sender(std::string_view channel, const SenderOptions& options = {});
  Sender(Sender&& other) noexcept = default;
  Sender& operator=(Sender&& other) noexcept = default;
  ~Sender() = default;

  /// Copies a dataset in: `{image, label}`, `{{"image", image}, {"label", label}}`, a vector of
  /// TensorView or of Named<TensorView>, or a DatasetView.
  void send(const detail::ViewContents& dataset);
  /// Returns `ok` or `full`. With `no_wait`, a dataset that has to be sliced is an error.
  [[nodiscard]] Status send(const detail::ViewContents& dataset, Timeout timeout);

  /// Makes room for a dataset, spelled as for send() with TensorSpec in place of TensorView.
  [[nodiscard]] Reservation reserve(const detail::SpecContents& dataset);
  /// Returns nothing if the lane stayed full.
  [[nodiscard]] std::optional<Reservation> reserve(const detail::SpecContents& dataset,
                                                   Timeout timeout);

  /// Ends this lane's epoch. The Sender may go on with the next. A lane that is full of datasets
  /// has room for this, so it waits only when it is many epochs ahead of the receiver.
  void finish();
  [[nodiscard]] Status finish(Timeout timeout);

  /// Leaves the lane, and the receiver throws SenderAborted with the first 4,032 bytes of `reason`.
  /// It never waits, and does nothing the second time. If a Reservation is open, the lane is left
  /// when that is discarded.
  void abort(std::string_view reason) noexcept;

  /// Makes this Sender's calls, waiting or later, throw Stopped. Safe in a signal handler.
  void stop() noexcept;

  std::uint32_t lane() const noexcept;
  /// The datasets in this lane that have not been received.
  std::size_t size() const;
  /// What has become of each receiver. Sending goes on without those that closed or died.
  std::vector<ReceiverStatus> receivers() const;

 private:
  friend class detail::DatasetWriter;
  explicit Sender(std::shared_ptr<detail::DatasetWriter> writer) : writer_(std::move(writer)) {}

  std::shared_ptr<detail::DatasetWriter> writer_;  // Shared with an open Reservation.
};

}  // namespace ringfeed

#pragma once

#include <atomic>
#include <exception>

#include <ringfeed/sender.hpp>
#include <ringfeed/stream.hpp>

#include "deadline.hpp"
#include "drafts.hpp"
#include "mapping.hpp"

namespace ringfeed::detail {

class EntryWriter;
class LaneHost;
class RepeatSender;
class ReservedTensors;

/// A tensor this large gets a block of its own and is lent. A smaller one costs less to copy out
/// than to lend, and whoever keeps it then holds no block.
inline constexpr std::size_t large_tensor = 32 * kib;

/// False for a handle, or for no text at all. Throws for a name that no channel can have.
bool is_channel_name(std::string_view text);

/// Writes tensors into the lane that cannot simply be copied there, as those on a device.
class PayloadSource {
 public:
  /// Fills `place` from `offset` in a dataset's nth tensor. `block` is null for a small one.
  virtual void fetch(std::size_t tensor, std::size_t offset, MutableBytes place,
                     const std::shared_ptr<Mapping>* block) = 0;

 protected:
  ~PayloadSource() = default;
};

/// The one owner of a lane's stream of datasets: its drafts, its reservation and how it ends.
/// Sender, Outfeed and Python's senders are thin over it, and sender.hpp describes the calls.
class DatasetWriter {
 public:
  DatasetWriter(std::string_view channel, const SenderOptions& options);
  /// For a queue or a stream. A dataset that does not fit in one entry is an error there.
  explicit DatasetWriter(std::shared_ptr<LaneHost> host);
  ~DatasetWriter();

  static DatasetWriter& of(const Sender& sender) { return *sender.writer_; }
  /// The Sender inside a Publisher. Its finish() closes the stream.
  static Sender for_stream(std::string_view name, const PublisherOptions& options);

  Status send(const ViewContents& dataset, Deadline& deadline);
  /// The tensors' bytes come from `source`, if there is one. If that throws, nothing is sent.
  [[gnu::noinline]] Status send(const ViewContents& dataset, Deadline& deadline,
                                PayloadSource* source);

  Status reserve(const SpecContents& dataset, Deadline& deadline);
  const ReservedTensors& reserved() const;
  Status commit(Deadline& deadline);
  void discard() noexcept;

  Drafts& drafts() { return drafts_; }
  /// While `ahead` datasets wait, lets a lent block come back rather than have the next dataset, of
  /// this size, take new memory. With `ahead` above zero, no kept batch stalls it.
  void await_reuse(std::size_t bytes, std::size_t ahead);

  Status finish(Deadline& deadline);
  /// Whether no dataset has been sent since finish(). Any thread may ask.
  bool finished() const noexcept { return finished_.load(std::memory_order_relaxed); }
  void abort(std::string_view reason) noexcept;
  void stop() noexcept;

  std::uint32_t lane() const noexcept;
  std::size_t size() const;
  std::vector<ReceiverStatus> receivers() const;

 private:
  explicit DatasetWriter(std::unique_ptr<LaneWriter> lane);
  Status note_sent(Status status) noexcept;
  void leave() noexcept;
  void require_idle() const;

  std::unique_ptr<LaneWriter> lane_;
  Drafts drafts_;
  std::unique_ptr<EntryWriter> entries_;
  std::unique_ptr<RepeatSender> repeats_;
  std::unique_ptr<ReservedTensors> reserved_;
  bool is_reserving_ = false;
  std::atomic<bool> finished_{false};
  int exceptions_at_start_ = std::uncaught_exceptions();
  std::vector<std::byte> farewell_room_;
  Bytes farewell_;  // The abnormal marker, once abort() has been called.
};

}  // namespace ringfeed::detail

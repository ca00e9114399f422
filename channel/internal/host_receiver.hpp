#pragma once

#include <deque>
#include <exception>
#include <memory>

#include "dataset_reader.hpp"

namespace ringfeed::detail {

class PollThread;

/// What a Receiver is, in C++ and in Python: a DatasetReader that gives datasets on the host, as
/// they are asked for.
class HostReceiver {
 public:
  using Filter = std::function<bool(const Dataset&)>;

  HostReceiver(std::string_view name, const ReceiverOptions& options);
  ~HostReceiver();

  /// For what any thread may ask of it.
  DatasetReader& reader() { return reader_; }

  [[gnu::noinline]] Status receive(LaneChoice lane, Dataset& dataset, Timeout timeout);
  /// The same from any lane, by the fast path if it can. Nothing may have been put back.
  Status receive(Dataset& dataset, Timeout timeout);
  Status receive(BorrowedDataset& dataset, Timeout timeout);

  /// Takes another dataset in the same step, so that those before it do not yet count as used.
  /// An ending, or a dataset that `wanted` refuses, is left for the next receive().
  enum class More { taken, none_yet, left };
  More receive_more(Dataset& dataset, Timeout timeout, const Filter& wanted);

  /// Makes a dataset that never reached the application the next to be received.
  void put_back(Dataset&& dataset);

  int fileno();
  std::size_t size();
  std::size_t clear();

  /// Makes its destruction leave a named channel to a successor, as its process's death would.
  void leave_to_successor() noexcept { has_failed_ = true; }

 private:
  template <class Use>
  auto with_reader(Use use);
  [[gnu::noinline]] Status receive_and_show(BorrowedDataset& dataset, Timeout timeout);
  bool look(Timeout timeout) noexcept;
  bool has_ending() const noexcept { return ended_ || error_; }
  More take(LaneChoice lane, Dataset& dataset, Timeout timeout, const Filter* wanted);
  DatasetReader::Taken take_record(Dataset& dataset, const Filter* wanted);

  Origin origin_;
  DatasetReader reader_;
  HostDestination destination_;
  std::unique_ptr<Refiller> refiller_;
  Dataset shown_;  // Behind a BorrowedDataset that is not in the ring.
  // What has left the reader but has yet to be given: first these, and then an ending.
  std::deque<Dataset> undelivered_;
  bool ended_ = false;
  std::exception_ptr error_;
  std::unique_ptr<PollThread> poll_thread_;  // Made by the first fileno().
  int exceptions_at_start_ = std::uncaught_exceptions();
  bool has_failed_ = false;
};

}  // namespace ringfeed::detail

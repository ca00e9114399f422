#pragma once

#include <deque>
#include <exception>
#include <memory>

#include "host_destination.hpp"
#include "lookout.hpp"
#include "refiller.hpp"
#include "trace.hpp"

namespace ringfeed::detail {

/// What a Receiver is, in C++ and in Python.
class HostReceiver {
 public:
  using Filter = Unpacker<HostDestination>::Filter;

  HostReceiver(std::string_view name, const ReceiverOptions& options);
  HostReceiver(const HostReceiver&) = delete;
  HostReceiver& operator=(const HostReceiver&) = delete;
  ~HostReceiver();

  Inbox& inbox() { return inbox_; }

  /// In a flood of datasets like the one that `dataset` holds, takes the next. Otherwise it takes
  /// nothing, but may spoil `dataset`.
  [[gnu::always_inline]] bool receive_quickly(Dataset& dataset, Timeout timeout) noexcept {
    if (lookout_ || trace::enabled || !refiller_.can_refill(dataset)) return false;
    const FullEntry* const record = inbox_.next_quickly(timeout);
    if (record == nullptr || !refiller_.refill(dataset, *record)) return false;
    inbox_.pop_quickly(*record);
    return true;
  }

  /// From `lane`, or any_lane.
  [[gnu::noinline]] Status receive(std::uint32_t lane, Dataset& dataset, Timeout timeout);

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
  auto with_inbox(Use use);
  bool look(Timeout timeout) noexcept;
  bool has_ending() const noexcept { return ended_ || error_; }
  More take(std::uint32_t lane, Dataset& dataset, Timeout timeout, const Filter* wanted);
  Taken unpack(const FullEntry& record, Dataset& dataset, const Filter* wanted);

  Origin origin_;
  Inbox inbox_;
  HostDestination destination_;
  Unpacker<HostDestination> unpacker_;
  Refiller refiller_;
  // What has left the inbox but has yet to be given: first these, and then an ending.
  std::deque<Dataset> undelivered_;
  bool ended_ = false;
  std::exception_ptr error_;
  std::unique_ptr<Lookout> lookout_;  // Made by the first fileno().
  int exceptions_at_start_ = std::uncaught_exceptions();
  bool has_failed_ = false;
};

}  // namespace ringfeed::detail

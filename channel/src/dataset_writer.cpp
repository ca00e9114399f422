#include "dataset_writer.hpp"

#include "entry_writer.hpp"
#include "fail.hpp"
#include "repeat_sender.hpp"
#include "reserved_tensors.hpp"
#include "text.hpp"

namespace ringfeed::detail {

bool is_channel_name(std::string_view text) { return Address(text).is_name(); }

DatasetWriter::DatasetWriter(std::string_view channel, const SenderOptions& options)
    : DatasetWriter(std::make_unique<LaneWriter>(channel, options)) {}

DatasetWriter::DatasetWriter(std::shared_ptr<LaneHost> host)
    : DatasetWriter(std::make_unique<LaneWriter>(std::move(host))) {}

DatasetWriter::DatasetWriter(std::unique_ptr<LaneWriter> lane)
    : lane_(std::move(lane)),
      drafts_(*lane_),
      entries_(std::make_unique<EntryWriter>(*lane_, drafts_)),
      repeats_(std::make_unique<RepeatSender>(*lane_, *entries_)),
      reserved_(std::make_unique<ReservedTensors>()),
      farewell_room_(LaneWriter::max_farewell_bytes) {}

DatasetWriter::~DatasetWriter() {
  if (std::uncaught_exceptions() > exceptions_at_start_) {
    abort("an exception destroyed the sender");
  } else if (!finished()) {
    abort("the sender was destroyed before finish()");
  }
}

Status DatasetWriter::send(const ViewContents& dataset, Deadline& deadline) {
  if (!is_reserving_ && repeats_->send_in_flood(dataset.list)) return note_sent(Status::ok);
  return send(dataset, deadline, nullptr);
}

[[gnu::flatten]] Status DatasetWriter::send(const ViewContents& dataset, Deadline& deadline,
                                            PayloadSource* source) {
  require_idle();
  if (source == nullptr) {
    if (const auto status = repeats_->send(dataset, deadline)) return note_sent(*status);
  }
  entries_->list(dataset);
  if (!entries_->plan()) return note_sent(entries_->send_in_slices(deadline, source));
  repeats_->learn();
  return note_sent(entries_->send_whole(deadline, source));
}

Status DatasetWriter::note_sent(Status status) noexcept {
  if (status == Status::ok) finished_.store(false, std::memory_order_relaxed);
  return status;
}

Status DatasetWriter::reserve(const SpecContents& dataset, Deadline& deadline) {
  require_idle();
  entries_->list(dataset);
  reserved_->clear();
  const ScopeExit unless_reserved([&] {
    if (!is_reserving_) discard();
  });
  if (entries_->plan()) {
    const auto keep = [&](const OutgoingItem& item, std::byte* at) { reserved_->add(item, at); };
    if (!entries_->reserve(deadline, keep)) return Status::full;
  } else {
    lane_->check_peers();
    entries_->check_sliceable(deadline);
    reserved_->stage(entries_->items());
  }
  is_reserving_ = true;
  return Status::ok;
}

const ReservedTensors& DatasetWriter::reserved() const {
  lane_->refuse_if_inherited();
  return *reserved_;
}

Status DatasetWriter::commit(Deadline& deadline) {
  assert(is_reserving_);
  if (!farewell_.empty())
    fail(Errc::invalid_argument, "the sender has aborted; discard the reservation");
  if (!reserved_->is_staged()) {
    lane_->check_peers();  // The filling may have taken long.
    entries_->commit("fill");
  } else if (entries_->send_in_slices(deadline, nullptr) == Status::full) {
    return Status::full;
  }
  reserved_->release();
  is_reserving_ = false;
  return note_sent(Status::ok);
}

void DatasetWriter::discard() noexcept {
  lane_->discard();
  reserved_->release();
  is_reserving_ = false;
  if (!farewell_.empty()) leave();
}

void DatasetWriter::await_reuse(std::size_t bytes, std::size_t ahead) {
  lane_->await_reuse(bytes, ahead);
}

Status DatasetWriter::finish(Deadline& deadline) {
  require_idle();
  std::array<std::byte, LaneWriter::max_marker_bytes> marker{};
  try {
    if (!lane_->mark(write_marker(ItemKind::end, {}, marker), deadline)) return Status::full;
  } catch (const ReceiverGone&) {
    // A receiver that took all it was sent need not stay for the end.
    if (!lane_->closed_after_all_read()) throw;
  }
  finished_.store(true, std::memory_order_relaxed);
  return Status::ok;
}

void DatasetWriter::abort(std::string_view reason) noexcept {
  if (!farewell_.empty()) return;
  reason = truncate_utf8(reason, farewell_room_.size() - sizeof(ItemInfo));
  farewell_ = write_marker(ItemKind::abnormal, reason, farewell_room_);
  // Reserved memory may still be written, so the lane cannot go to a successor yet.
  if (!is_reserving_) leave();
}

// A sender that gives up because the channel was stopped has not failed.
void DatasetWriter::leave() noexcept {
  lane_->close(lane_->channel_stopped() ? Bytes() : farewell_);
}

void DatasetWriter::stop() noexcept { lane_->stop(); }
std::uint32_t DatasetWriter::lane() const noexcept { return lane_->lane(); }
std::size_t DatasetWriter::size() const { return lane_->waiting_records(); }

std::vector<ReceiverStatus> DatasetWriter::receivers() const {
  using enum ReceiverStatus::State;
  std::vector<ReceiverStatus> seats;
  for (const LaneWriter::SeatState& seat : lane_->seat_states()) {
    seats.push_back({seat.closed   ? closed
                     : !seat.taken ? awaited
                     : seat.alive  ? reading
                                   : died,
                     seat.pid});
  }
  return seats;
}

void DatasetWriter::require_idle() const {
  lane_->refuse_if_inherited();  // Before any mutex, which the fork may have copied locked.
  if (is_reserving_)
    fail(Errc::invalid_argument, "a reservation is open; commit or discard it first");
}

}  // namespace ringfeed::detail

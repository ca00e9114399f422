#include "dataset_reader.hpp"

#include "fail.hpp"
#include "item_writer.hpp"
#include "lane_picker.hpp"
#include "takeover.hpp"
#include "trace.hpp"
#include "unpacker.hpp"

namespace ringfeed::detail {
namespace {

using Kind = ring::Entry::Kind;

static_assert(max_receivers == max_seats);

Succession succession_of(const ReceiverOptions& options, DatasetReader::Pace pace) {
  if (pace == DatasetReader::Pace::on_demand) {
    return options.take_over ? Succession::expected : Succession::possible;
  }
  if (options.take_over) {
    fail(Errc::invalid_argument,
         "take_over does not go with a device, as a drain consumes datasets before they are asked "
         "for; receive on the host, or leave it out");
  }
  return Succession::none;
}

Settings settings_of(const ReceiverOptions& options, DatasetReader::Pace pace) {
  return {.options = {.senders = options.senders,
                      .max_senders = options.max_senders,
                      .receivers = options.receivers,
                      .depth = options.depth,
                      .capacity = options.capacity,
                      .mode = options.mode},
          .ordered = options.ordered,
          .max_dataset = options.max_dataset,
          .succession = succession_of(options, pace),
          .must_own = !options.trust_owner,
          .counts_epochs = true};
}

// Without this, one flipped bit could turn a dataset into a clean end. A ring::Writer's is empty.
bool is_end_marker(Bytes marker) {
  std::array<std::byte, sizeof(ItemInfo)> room{};
  return marker.empty() || as_text(marker) == as_text(write_marker(ItemKind::end, {}, room));
}

auto changing_place(SeatReader& seat, const Epochs& epochs) {
  return seat.changing_place([&epochs](std::uint32_t lane) { return epochs.notes_on(lane); });
}

}  // namespace

DatasetReader::DatasetReader(std::string_view name, const ReceiverOptions& options, Pace pace)
    : seat_(std::make_unique<SeatReader>(name, settings_of(options, pace))),
      epochs_(std::make_unique<Epochs>(*seat_)),
      picker_(std::make_unique<LanePicker>(*seat_, *epochs_)),
      unpacker_(std::make_unique<Unpacker>(seat_->geometry().lanes, seat_->geometry().max_dataset,
                                           seat_->seat().deliveries)),
      takeover_(std::make_unique<Takeover>(*seat_, *epochs_)) {}

DatasetReader::~DatasetReader() = default;

// The seat throws LaneError for a corrupt lane, and that counts against the epoch like a death.
template <class Look>
decltype(auto) DatasetReader::reporting_corruption(Look look) {
  try {
    return look();
  } catch (const LaneError& error) {
    fail_lane(error.lane(), error.code(), error.what());
  }
}

void DatasetReader::check_lane(std::uint32_t lane) const {
  if (lane >= epochs_->lanes()) {
    fail(Errc::invalid_argument, "{} has no lane {}; choose one below {}", seat_->label(), lane,
         epochs_->lanes());
  }
}

Status DatasetReader::await(Deadline& deadline, LaneChoice lane) {
  assert(!lane || *lane < epochs_->lanes());
  const std::uint32_t only = lane.value_or(any_lane);
  if (takeover_->may_have_lost_some()) {
    reporting_corruption([&] { seat_->find_lanes(); });
    takeover_->report_lost(only);
  }
  while (true) {
    const FullEntry* const entry =
        reporting_corruption([&] { return picker_->next(deadline, only); });
    if (entry == nullptr) {
      if (!missed_whole_epoch()) return status_with_no_entry(only);
      end_epoch();
      continue;
    }
    const bool is_missed = seat_->current_is_missed();
    if (entry->kind == Kind::record) {
      if ((entry->part & last_part) != 0) epochs_->note_dataset(entry->lane);
      if (is_missed) [[unlikely]] {
        pop(*entry);
        continue;
      }
      if (!takeover_->ends_lost_dataset(*entry)) return Status::ok;
      pop(*entry);
      takeover_->fail_lost(entry->lane, entry->sequence);
    }
    // With no epochs, a lane's end marker is news only to someone who asks for that lane.
    const bool reports_marker = lane && !epochs_->exist() && !is_missed;
    if (reports_marker && entry->kind == Kind::marker) takeover_->hold(only);
    if (take_event(*entry) && reports_marker) return Status::end;
  }
}

DatasetReader::Taken DatasetReader::take(Destination& destination,
                                         const std::function<bool()>& wanted) {
  assert(seat_->current() != nullptr && seat_->current()->kind == Kind::record);
  const FullEntry& record = *seat_->current();
  const Nanoseconds start = trace::begin();
  try {
    const bool is_complete = unpacker_->unpack(record, destination);
    trace::end("unpack", start);
    if (is_complete && wanted && !wanted()) {
      destination.clear();
      return Taken::refused;
    }
    pop(record);
    if (is_complete) unpacker_->count_dataset();
    return is_complete ? Taken::dataset : Taken::slice;
  } catch (const std::exception& exception) {
    destination.clear();
    const auto* const error = dynamic_cast<const Error*>(&exception);
    if (error == nullptr ||
        (error->code() != Errc::malformed_message && error->code() != Errc::too_large)) {
      seat_->pass();
      throw;
    }
    unpacker_->drop_slices(record.lane);
    pop(record);
    fail(error->code(), "{} (dataset {} of lane {} was dropped; look at its sender)", error->what(),
         record.sequence, record.lane);
  }
}

void DatasetReader::pop(const FullEntry& record) noexcept {
  if ((record.part & last_part) != 0) {
    unpacker_->drop_slices(record.lane);
    picker_->note_dataset(record);
  }
  takeover_->pop(record);
}

Status DatasetReader::status_with_no_entry(std::uint32_t only) {
  if (epochs_->all_settled()) return end_epoch();
  if (only == any_lane || !epochs_->is_settled(only)) return Status::empty;
  if (!epochs_->has_finished(only)) epochs_->report_failure(only, false);
  return Status::end;
}

// Whether every sender had finished the epoch before this receiver came.
bool DatasetReader::missed_whole_epoch() const {
  if (!seat_->is_late() || !epochs_->all_settled()) return false;
  for (std::uint32_t lane = 0; lane < epochs_->lanes(); ++lane) {
    if (!epochs_->has_finished(lane) || !seat_->lane(lane)->is_catching_up()) return false;
  }
  return true;
}

// Takes an entry that is not a record. Returns whether it was an end marker.
bool DatasetReader::take_event(const FullEntry& entry) {
  const auto change = changing_place(*seat_, *epochs_);
  const std::uint32_t lane = entry.lane;
  const Kind kind = entry.kind;
  std::optional<Epochs::Failure> failure = epochs_->failure_in(entry);
  epochs_->note_event(lane, kind);
  unpacker_->drop_slices(lane);
  if (kind == Kind::marker && !is_end_marker(entry.bytes)) {
    const LaneError error = seat_->lane(lane)->refuse("a marker is not the end marker");
    fail_lane(lane, error.code(), error.what());
  }
  if (kind == Kind::marker && epochs_->exist()) {
    seat_->lane(lane)->set_paused(true);  // The marker stays unread until the epoch ends.
    epochs_->note_finish(lane);
    return true;
  }
  seat_->pop();
  if (failure) fail_lane(lane, failure->code, std::move(failure->detail));
  takeover_->pass_event(lane);
  return kind == Kind::marker;
}

void DatasetReader::fail_lane(std::uint32_t lane, Errc code, std::string detail) {
  const auto change = changing_place(*seat_, *epochs_);
  epochs_->note_failure(lane, {code, std::move(detail)});
  unpacker_->drop_slices(lane);
  takeover_->hold(lane);
  epochs_->report_failure(lane, false);
}

Status DatasetReader::end_epoch() {
  if (seat_->stopped() && epochs_->all_corrupt()) seat_->fail_stopped();
  const auto change = changing_place(*seat_, *epochs_);
  takeover_->hold_end_of_epoch();
  picker_->restart_turns();
  for (std::uint32_t lane = 0; lane < epochs_->lanes(); ++lane) {
    if (!epochs_->has_finished(lane)) continue;
    seat_->lane(lane)->set_paused(false);
    seat_->lane(lane)->pop();
  }
  if (const std::optional<std::uint32_t> failed = epochs_->begin_next())
    epochs_->report_failure(*failed, true);
  return Status::end;
}

DatasetReader::Backlog DatasetReader::backlog() {
  Backlog backlog;
  for (const LaneReader* lane : *reporting_corruption([&] { return &seat_->find_lanes(); })) {
    backlog.datasets += lane->waiting_records();
    backlog.entries += lane->waiting_entries();
  }
  return backlog;
}

std::size_t DatasetReader::clear() {
  std::size_t dropped = 0;
  reporting_corruption([&] { seat_->find_lanes(); });
  settle();
  for (std::uint32_t lane = 0; lane < epochs_->lanes(); ++lane) {
    if (seat_->lane(lane) == nullptr) continue;
    // Counted beforehand, which leaves alone a dataset whose slices are still coming.
    for (const std::size_t goal = dropped + seat_->lane(lane)->waiting_records(); dropped < goal;) {
      const FullEntry* const entry = reporting_corruption([&] { return picker_->peek_now(lane); });
      if (entry == nullptr || epochs_->failure_in(*entry)) break;
      if (entry->kind != Kind::record) {
        take_event(*entry);
        continue;
      }
      const bool was_waiting = entry->sequence >= seat_->lane(lane)->missed_records();
      if ((entry->part & last_part) != 0 && was_waiting) ++dropped;
      epochs_->note_dataset(lane);
      unpacker_->drop_slices(lane);
      takeover_->ends_lost_dataset(*entry);  // It is dropped either way.
      takeover_->pop(*entry);
      settle();
    }
  }
  return dropped;
}

void DatasetReader::settle() noexcept { takeover_->settle(); }
void DatasetReader::stop() noexcept { seat_->stop(); }
void DatasetReader::close() noexcept { seat_->close(); }
void DatasetReader::set_interrupted(bool interrupted) noexcept {
  seat_->set_interrupted(interrupted);
}
const std::string& DatasetReader::handle() const noexcept { return seat_->handle(); }
bool DatasetReader::is_broadcast() const noexcept { return seat_->geometry().seats > 1; }
bool DatasetReader::is_late() const noexcept { return seat_->is_late(); }

void DatasetReader::note_undelivered() noexcept {
  seat_->seat().abandoned.store(1, std::memory_order_relaxed);
}

void DatasetReader::leave_to_successor() noexcept {
  if (seat_->keeps_bookmarks() && !seat_->stopped()) seat_->abandon();
}

ReceiverStats DatasetReader::stats() const noexcept {
  const Deliveries& totals = seat_->seat().deliveries;
  return {totals.datasets, totals.payload_bytes, totals.copied_bytes, seat_->missed_records()};
}

Atomic64& DatasetReader::copied_bytes() noexcept { return seat_->seat().deliveries.copied_bytes; }

void DatasetReader::set_device_totals(const DeviceTotals& totals) noexcept {
  Deliveries& shown = seat_->seat().deliveries;
  shown.device_bytes.store(totals.bytes, std::memory_order_relaxed);
  shown.device_copies.store(totals.copies, std::memory_order_relaxed);
  shown.refused_pins.store(totals.refused_pins, std::memory_order_relaxed);
}

DeviceTotals DatasetReader::device_totals() const noexcept {
  const Deliveries& shown = seat_->seat().deliveries;
  return {shown.device_bytes, shown.device_copies, shown.refused_pins};
}

void DatasetReader::describe_drain(std::string_view device, std::optional<int> cpu) noexcept {
  Deliveries& totals = seat_->seat().deliveries;
  totals.drain_cpu = cpu ? static_cast<std::uint64_t>(*cpu) + 1 : 0;
  device.copy(totals.device_name.data(), totals.device_name.size() - 1);
}

}  // namespace ringfeed::detail

#include <ringfeed/ring.hpp>

#include "fail.hpp"
#include "fast_path.hpp"

namespace ringfeed::ring {
namespace {

using detail::FastPath;

// These are kept out of line, so that the fast paths need no stack frame.

[[gnu::noinline]] Status write_slowly(detail::LaneWriter& writer, detail::Bytes record,
                                      Timeout timeout) {
  const auto copy = [&](std::byte* place) { detail::copy_across(place, record); };
  if (FastPath::write(writer, record.size(), copy)) return Status::ok;
  detail::Deadline deadline(timeout);
  std::byte* const place = writer.reserve(record.size(), deadline);
  if (place == nullptr) return Status::full;
  copy(place);
  writer.commit();
  return Status::ok;
}

[[gnu::noinline]] const Entry* peek_slowly(detail::SeatReader& reader, Timeout timeout) {
  if (const Entry* entry =
          FastPath::await_answer(reader, timeout) ? FastPath::peek(reader) : nullptr)
    return entry;
  detail::Deadline deadline(timeout);
  if (const Entry* entry = reader.peek(deadline)) return entry;
  if (!reader.stopped()) {
    reader.require_reachable(detail::any_lane);
    return nullptr;
  }
  // This one cannot wait, and sees all that was committed before the stop.
  if (const Entry* entry = reader.peek(deadline)) return entry;
  reader.fail_stopped();
}

[[gnu::noinline]] void pop_slowly(detail::SeatReader& reader) {
  if (reader.current() == nullptr) {
    detail::fail(Errc::invalid_argument, "there is nothing to pop; peek first");
  }
  if (reader.current()->kind == Entry::Kind::record) return reader.pop();
  const auto change = reader.changing_place([](std::uint32_t) { return detail::EpochNotes{}; });
  reader.pop();
}

// For a reader that took a seat again. With no epochs to keep count of, it need read none of them.
void pass_missed_entries(detail::SeatReader& reader) {
  detail::Deadline at_once(no_wait);
  // A copy, as a peek may find more lanes.
  for (detail::LaneReader* lane : std::vector(reader.find_lanes())) {
    try {
      while (lane->is_catching_up() && reader.peek(at_once, lane->index()) != nullptr)
        pop_slowly(reader);
    } catch (const LaneError& error) {
      if (error.lane() != lane->index()) throw;
      lane->postpone_refusal();  // Reader::peek() reports it, and the other lanes go on.
    }
  }
}

}  // namespace

Writer::Writer(std::string_view channel, const SenderOptions& options)
    : writer_(std::make_unique<detail::LaneWriter>(channel, options)) {}
Writer::Writer(Writer&& other) noexcept = default;
Writer& Writer::operator=(Writer&& other) noexcept = default;
Writer::~Writer() = default;

std::optional<std::span<std::byte>> Writer::reserve(std::size_t size, Timeout timeout) {
  detail::Deadline deadline(timeout);
  std::byte* const place = writer_->reserve(size, deadline);
  if (place == nullptr) return std::nullopt;
  return std::span(place, size);
}

void Writer::commit() { writer_->commit(); }
void Writer::discard() noexcept { writer_->discard(); }

Status Writer::write(std::span<const std::byte> record, Timeout timeout) {
  detail::LaneWriter& writer = *writer_;
  const auto copy = [&](std::byte* place) { detail::copy_tiny(place, record); };
  if (detail::is_tiny(record.size()) && FastPath::write(writer, record.size(), copy))
    return Status::ok;
  return write_slowly(writer, record, timeout);
}

Status Writer::mark(Timeout timeout) {
  detail::Deadline deadline(timeout);
  return writer_->mark({}, deadline) ? Status::ok : Status::full;
}

void Writer::stop() noexcept { writer_->stop(); }
std::uint32_t Writer::lane() const noexcept { return writer_->lane(); }

Reader::Reader(std::string_view name, const Options& options)
    : reader_(std::make_unique<detail::SeatReader>(name, detail::Settings{.options = options})) {
  if (reader_->is_late()) pass_missed_entries(*reader_);
}
Reader::Reader(Reader&& other) noexcept = default;
Reader& Reader::operator=(Reader&& other) noexcept = default;
Reader::~Reader() = default;

const std::string& Reader::handle() const noexcept { return reader_->handle(); }

const Entry* Reader::peek(Timeout timeout) {
  if (const Entry* entry = FastPath::peek(*reader_)) return entry;
  return peek_slowly(*reader_, timeout);
}

Lease Reader::lease() const {
  const detail::FullEntry* const entry = reader_->current();
  if (entry == nullptr || !entry->keepable || !entry->record_lease) return {};
  return {detail::LentBlock::window(entry->record_lease, false), entry->bytes.size()};
}

void Reader::pop() {
  if (!FastPath::pop(*reader_)) pop_slowly(*reader_);
}

void Reader::stop() noexcept { reader_->stop(); }

}  // namespace ringfeed::ring

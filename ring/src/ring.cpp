#include <ringfeed/ring.hpp>

#include "fail.hpp"
#include "lane_writer.hpp"
#include "seat_reader.hpp"

namespace ringfeed::ring {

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
  detail::Deadline deadline(timeout);
  std::byte* const place = writer_->reserve(record.size(), deadline);
  if (place == nullptr) return Status::full;
  detail::copy_bytes(place, record);
  writer_->commit();
  return Status::ok;
}

Status Writer::mark(Timeout timeout) {
  detail::Deadline deadline(timeout);
  return writer_->mark({}, deadline) ? Status::ok : Status::full;
}

void Writer::stop() noexcept { writer_->stop(); }
std::uint32_t Writer::lane() const noexcept { return writer_->lane(); }

Reader::Reader(std::string_view name, const Options& options)
    : reader_(std::make_unique<detail::SeatReader>(name, detail::Settings{.options = options})) {}
Reader::Reader(Reader&& other) noexcept = default;
Reader& Reader::operator=(Reader&& other) noexcept = default;
Reader::~Reader() = default;

const std::string& Reader::handle() const noexcept { return reader_->handle(); }

const Entry* Reader::peek(Timeout timeout) {
  detail::Deadline deadline(timeout);
  if (const Entry* entry = reader_->peek(deadline)) return entry;
  if (!reader_->stopped()) return nullptr;
  // This one cannot wait, and sees all that was committed before the stop.
  if (const Entry* entry = reader_->peek(deadline)) return entry;
  reader_->fail_stopped();
}

Lease Reader::lease() const {
  const detail::FullEntry* const entry = reader_->current();
  if (entry == nullptr || !entry->keepable) return {};
  return {entry->record_lease, entry->bytes.size()};
}

void Reader::pop() {
  if (reader_->current() == nullptr) {
    detail::fail(Errc::invalid_argument, "there is nothing to pop; peek first");
  }
  reader_->pop();
}

void Reader::stop() noexcept { reader_->stop(); }

}  // namespace ringfeed::ring

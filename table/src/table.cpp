#include <fcntl.h>

#include <cassert>

#include <ringfeed/table.hpp>

#include "entries.hpp"
#include "fail.hpp"
#include "item_reader.hpp"
#include "item_writer.hpp"
#include "preamble.hpp"
#include "table_access.hpp"
#include "table_name.hpp"
#include "text.hpp"

namespace ringfeed {

using namespace detail;

constexpr std::size_t least_written = 16 * kib;  // By a system call.

struct Table::State {
  State(const Location& where, Descriptor opened, const TablePreamble& checked)
      : membership{where},
        preamble(checked),
        file(std::move(opened), where.label(), where.directory()),
        entries(file, preamble) {}

  /// Null if the name was taken meanwhile. `fill` writes the file's first `size` bytes.
  static std::shared_ptr<State> create(const Location& location, const TablePreamble& preamble,
                                       std::size_t size,
                                       const std::function<void(std::byte*)>& fill) {
    assert(size >= first_entry_offset(preamble));
    std::shared_ptr<State> state;
    const bool is_ours = location.create(0600, [&](Descriptor created) {
      become_user(created);
      state = std::make_shared<State>(location, std::move(created), preamble);
      state->is_creator = true;
      state->file.grow_to(size);
      state->file.fault_in(0, size);
      fill(state->file.at(0, size));
    });
    return is_ours ? state : nullptr;
  }

  static std::shared_ptr<State> open(const Location& location, Descriptor file) {
    const TablePreamble preamble = read_table_preamble(file, location.label());
    return std::make_shared<State>(location, std::move(file), preamble);
  }

  // First, so that it leaves after the file is closed.
  struct Membership {
    Location location;
    ~Membership() {
      if (location.is_name()) leave_name(location);
    }
  } membership;
  TablePreamble preamble;
  GrowingFile file;
  Entries entries;
  bool is_creator = false;
};

// FNV-1a, as every build must agree on it. Its low bits are weak, and are the ones used first.
void Table::Key::set_text(std::string_view text) {
  if (text.size() > max_key_bytes) {
    fail(Errc::too_large, "a key has {}, and the limit is {}; use a digest of it",
         format_size(text.size()), format_size(max_key_bytes));
  }
  hash_ = 0xcbf2'9ce4'8422'2325;
  for (const char byte : text) hash_ = (hash_ ^ static_cast<unsigned char>(byte)) * 0x100'0000'01b3;
  hash_ ^= hash_ >> 32U;
  text_ = text;
}

Table::Table(std::string_view address, const TableOptions& options) {
  const Location location(address, table_naming);
  if (location.is_handle()) {
    Descriptor file = location.find();
    if (!file) fail(Errc::no_channel, "the table with the handle {} is gone", quote(address));
    become_user(file);
    state_ = State::open(location, std::move(file));
  }
  while (!state_) {
    if (std::optional<Table> there = TableAccess::open_name(location, options)) {
      state_ = std::move(there->state_);
      break;
    }
    const TablePreamble preamble = plan_table(options, location);
    state_ = State::create(location, preamble, first_entry_offset(preamble), [&](std::byte* start) {
      std::memcpy(start, &preamble, sizeof preamble);
    });
  }
}

Table::Put Table::put(const Key& key, const DatasetView& value) {
  return TableAccess::put(*this, key, value, TableAccess::Writing::through_mapping);
}

Table::Put TableAccess::put(Table& table, const Table::Key& key, const DatasetView& value,
                            Writing writing) {
  Table::State& state = *table.state_;
  const bool is_mapped = writing == Writing::through_mapping;
  OutgoingItems outgoing;
  outgoing.assign(value);
  const std::span<const OutgoingItem> items = outgoing.all();
  assert(!items.empty());
  const bool is_message = items.size() > 1 || items[0].role != Role::structure;
  const std::size_t size =
      is_message ? message_bytes(items, Layout::aligned) : items[0].payload_bytes;
  const auto fill = [&](const OutgoingItem& item, std::byte* place) {
    if (is_mapped || item.payload_bytes < least_written) return copy_payload(item, place);
    state.file.write(state.file.offset_of(place), item.bytes());
  };
  const auto write = [&](std::byte* room) {
    is_message ? write_items(items, Layout::aligned, room, fill) : fill(items[0], room);
  };
  return state.entries.put(key_of(key), size, is_message, write, is_mapped);
}

std::optional<Table::Value> Table::find(const Key& key) const {
  std::optional<Value> found = TableAccess::peek(*this, key);
  TableAccess::count(*this, found.has_value());
  return found;
}

void TableAccess::count(const Table& table, bool is_hit) { table.state_->entries.count(is_hit); }

void TableAccess::uncount_entry(const Table& table) { table.state_->entries.uncount_entry(); }

void TableAccess::clear(Table& table, bool frees_pages) {
  Table::State& state = *table.state_;
  state.entries.clear();
  if (!frees_pages) return;
  fallocate(state.file.file().get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
            static_cast<off_t>(first_entry_offset(state.preamble)), max_table_capacity);
}

std::optional<Table::Value> TableAccess::peek(const Table& table, const Table::Key& key) {
  const std::optional<EntryValue> found = table.state_->entries.find(key_of(key));
  if (!found) return std::nullopt;
  Table::Value value;
  if (found->is_message) {
    static_cast<Message&>(value) = decode_shared(found->bytes, value.copies_);
  } else {
    value.copies_.assign(found->bytes.begin(), found->bytes.end());
    value.structure = Structure::parse(value.copies_, 0);
  }
  return value;
}

TableStats Table::stats() const { return stats_of(state_->entries.header(), state_->preamble); }

std::string Table::handle() const {
  return state_->membership.location.handle(state_->file.file());
}

const Descriptor& TableAccess::file(const Table& table) { return table.state_->file.file(); }

const std::string& TableAccess::path(const Table& table) {
  return table.state_->membership.location.path();
}

bool TableAccess::is_there(std::string_view name) {
  return static_cast<bool>(Location(name, table_naming).find());
}

bool TableAccess::is_creator(const Table& table) { return table.state_->is_creator; }

std::size_t TableAccess::offset_of(const Table& table, const std::byte* bytes) {
  return table.state_->file.offset_of(bytes);
}

EntryKey TableAccess::key_of(const Table::Key& key) { return {key.hash_, key.text_}; }

std::optional<Table> TableAccess::open_name(const Location& location, const TableOptions& options) {
  Descriptor file = location.is_name() ? join_name(location) : Descriptor();
  if (!file) return std::nullopt;
  Table table(Table::State::open(location, std::move(file)));
  require_agreement(table.state_->preamble, options, location.label());
  return table;
}

Table TableAccess::publish(const Table& built, const Location& location,
                           const TableOptions& options) {
  const Table::State& source = *built.state_;
  require_agreement(source.preamble, options, "the table that was built");
  const std::size_t size = first_entry_offset(source.preamble) + built.stats().bytes;
  while (true) {
    if (std::optional<Table> there = open_name(location, options)) return std::move(*there);
    auto state = Table::State::create(location, source.preamble, size, [&](std::byte* start) {
      copy_bytes(start, {source.file.at(0, size), size});
    });
    if (state) return Table(std::move(state));
  }
}

}  // namespace ringfeed

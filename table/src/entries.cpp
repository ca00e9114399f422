#include "entries.hpp"

#include <sched.h>

#include <cassert>

#include "copy.hpp"
#include "fail.hpp"
#include "item.hpp"

namespace ringfeed::detail {
namespace {

// One for each bit of a hash, and as many again for keys whose whole hashes are equal.
constexpr int deepest = 128;

std::size_t value_offset(std::size_t entry, const EntryFields& fields) {
  const std::size_t end_of_key = entry + sizeof(EntryHeader) + fields.key_bytes;
  return fields.is_message ? align_up(end_of_key, payload_alignment) : end_of_key;
}

}  // namespace

Entries::Search Entries::search(const EntryKey& key) const {
  const std::size_t root = key.hash & ((std::size_t{1} << preamble_.root_bits) - 1);
  auto* link =
      reinterpret_cast<Link*>(file_.at(sizeof(TableHeader) + root * sizeof(Link), sizeof(Link)));
  std::uint64_t turns = key.hash >> preamble_.root_bits;
  for (int depth = 0; depth < deepest; ++depth, turns >>= 1U) {
    // The acquire pairs with the release in put().
    const std::size_t entry = link->load(std::memory_order_acquire);
    if (entry == 0) return {link, std::nullopt};
    if (entry % alignof(EntryHeader) != 0) fail_corrupt("a link is not aligned");

    std::byte* const place = file_.at(entry, sizeof(EntryHeader));
    // A small record then costs one wait for memory, and not one for each of its lines.
    for (std::size_t line = 1; line <= 3; ++line) prefetch_to_read(place + line * cache_line);
    const auto fields = snapshot<EntryFields>(place + offsetof(EntryHeader, fields));
    if (fields.hash == key.hash && fields.has_text_key == key.text.has_value()) {
      const std::byte* const text = file_.at(entry + sizeof(EntryHeader), fields.key_bytes);
      if (!key.text || *key.text == as_text({text, fields.key_bytes})) {
        const std::byte* const value = file_.at(value_offset(entry, fields), fields.value_bytes);
        return {nullptr, EntryValue{{value, fields.value_bytes}, fields.is_message != 0}};
      }
    }
    link = &reinterpret_cast<EntryHeader*>(place)->children[turns & 1U];
  }
  fail_corrupt("its links go round in a circle");
}

std::optional<EntryValue> Entries::find(const EntryKey& key) const { return search(key).found; }

void Entries::count(bool is_hit) const {
  (is_hit ? tally().hits : tally().misses).fetch_add(1, std::memory_order_relaxed);
}

void Entries::uncount_entry() const { tally().entries.fetch_sub(1, std::memory_order_relaxed); }

// The roots go first, so that a kill leaves no entry in room that counts as free.
void Entries::clear() {
  const std::size_t size = first_entry_offset(preamble_) - sizeof(TableHeader);
  std::memset(file_.at(sizeof(TableHeader), size), 0, size);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  header().used.store(0, std::memory_order_relaxed);
}

Table::Put Entries::put(const EntryKey& key, std::size_t size, bool is_message,
                        const std::function<void(std::byte*)>& write, bool faults_in) {
  assert(key.text.value_or("").size() <= max_key_bytes);
  Search place = search(key);
  if (place.found) return Table::Put::present;
  if (size > preamble_.capacity) return Table::Put::full;

  const Bytes text = as_bytes(key.text.value_or(""));
  const EntryFields fields{.hash = key.hash,
                           .value_bytes = size & max_table_capacity,
                           .key_bytes = text.size() & (2 * max_key_bytes - 1),
                           .has_text_key = key.text.has_value(),
                           .is_message = is_message};
  assert(fields.value_bytes == size && fields.key_bytes == text.size());
  const std::optional<std::size_t> entry = take_room(fields, faults_in);
  if (!entry) return Table::Put::full;
  assert(*entry >= first_entry_offset(preamble_) && *entry % alignof(EntryHeader) == 0);

  const std::size_t before_value = value_offset(*entry, fields) - *entry;
  std::byte* const room = file_.at(*entry, before_value + size);
  assert(*entry + before_value + size <= first_entry_offset(preamble_) + preamble_.capacity);
  assert(!is_message || (*entry + before_value) % payload_alignment == 0);
  std::memset(room, 0, offsetof(EntryHeader, fields));  // The room may be from before a clear().
  std::memcpy(room + offsetof(EntryHeader, fields), &fields, sizeof fields);
  copy_bytes(room + sizeof(EntryHeader), text);
  write(room + before_value);

  assert(place.empty_link != nullptr);
  // The release pairs with the acquire in search().
  for (std::uint64_t none = 0; !place.empty_link->compare_exchange_strong(
           none, *entry, std::memory_order_release, std::memory_order_relaxed);
       none = 0) {
    place = search(key);
    if (place.found) return Table::Put::present;
  }
  tally().entries.fetch_add(1, std::memory_order_relaxed);
  return Table::Put::stored;
}

std::optional<std::size_t> Entries::take_room(const EntryFields& fields, bool faults_in) {
  Atomic64& used = header().used;
  const std::size_t first = first_entry_offset(preamble_);
  for (std::uint64_t before = used.load(std::memory_order_relaxed);;) {
    if (before > preamble_.capacity || before % alignof(EntryHeader) != 0) {
      fail_corrupt("its size is impossible");
    }
    const std::size_t end =
        align_up(value_offset(first + before, fields) + fields.value_bytes, alignof(EntryHeader));
    if (end - first > preamble_.capacity) return std::nullopt;
    file_.grow_to(end);
    std::uint64_t after = end - first;
    if (!used.compare_exchange_strong(before, after, std::memory_order_relaxed)) continue;
    try {
      if (faults_in) file_.fault_in(first + before, after - before);
      return first + before;
    } catch (const Error&) {
      used.compare_exchange_strong(after, before, std::memory_order_relaxed);  // If it is the last.
      throw;
    }
  }
}

Tally& Entries::tally() const {
  auto& tallies = header().tallies;
  return tallies[static_cast<unsigned>(sched_getcpu()) % tallies.size()];
}

void Entries::fail_corrupt(const char* what) const {
  fail(Errc::corrupt_segment, "{} is corrupt: {}; restart its users", file_.label(), what);
}

}  // namespace ringfeed::detail

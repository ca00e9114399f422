#include "table_file.hpp"

#include "fail.hpp"
#include "memory_budget.hpp"
#include "preamble.hpp"
#include "text.hpp"

namespace ringfeed::detail {
namespace {

constexpr std::size_t max_version_bytes = 200;
constexpr std::size_t fewest_roots = 64;
constexpr std::size_t most_guessed_roots = 32 * kib;

template <std::size_t size>
std::string text_in(const std::array<char, size>& field) {
  return {field.begin(), std::ranges::find(field, '\0')};
}

void set_text(std::span<char> field, const char* option, std::string_view text) {
  if (text.size() > field.size() || text.find('\0') != std::string_view::npos) {
    fail(Errc::invalid_argument, "{} is {}; make it at most {} bytes, none of them zero", option,
         quote(text), field.size());
  }
  std::ranges::copy(text, field.begin());
}

// A quarter, as a job often has two. Half of the directory is left for the stock loader's batches.
std::size_t default_table_capacity(const Location& location) {
  const std::size_t share = memory_limit() / 4;
  if (!location.is_name()) return share / local_ranks();
  return std::min(share, location.free_space().value_or(2 * share) / 2);
}

}  // namespace

TablePreamble plan_table(const TableOptions& options, const Location& location) {
  const std::size_t capacity =
      options.capacity ? *options.capacity : default_table_capacity(location);
  const std::size_t roots =
      options.entries != 0 ? options.entries : std::min(capacity / (4 * kib), most_guessed_roots);
  const auto root_bits = std::bit_width(std::max(roots, fewest_roots) - 1);
  TablePreamble preamble{
      .magic = table_magic,
      .layout_version = table_layout_version,
      .root_bits = std::min(static_cast<std::uint32_t>(root_bits), max_root_bits),
      .capacity = std::min(capacity, max_table_capacity),
      .kind = {},
      .version = {}};
  set_text(std::span(preamble.kind).first(preamble.kind.size() - 1), "kind", options.kind);
  set_text(std::span(preamble.version).first(max_version_bytes), "version", options.version);
  return preamble;
}

bool has_table_magic(const Descriptor& file) {
  std::uint64_t magic = 0;
  return pread(file.get(), &magic, sizeof magic, 0) == sizeof magic && magic == table_magic;
}

TablePreamble read_table_preamble(const Descriptor& file, const std::string& label) {
  TablePreamble preamble{};
  if (pread(file.get(), &preamble, sizeof preamble, 0) < 0 || preamble.magic != table_magic) {
    fail(Errc::not_a_segment, "{} is not a ringfeed table; remove it or choose another name",
         label);
  }
  if (preamble.layout_version != table_layout_version) {
    fail(Errc::wrong_version,
         "{} has layout version {}, and this ringfeed uses {}; run the same release in all its "
         "users",
         label, preamble.layout_version, table_layout_version);
  }
  if (preamble.root_bits > max_root_bits || preamble.capacity > max_table_capacity ||
      static_cast<std::size_t>(file.status().st_size) < first_entry_offset(preamble)) {
    fail(Errc::corrupt_segment, "the header of {} is corrupt; restart its users", label);
  }
  return preamble;
}

void require_agreement(const TablePreamble& preamble, const TableOptions& options,
                       const std::string& label) {
  if (text_in(preamble.kind) != options.kind) {
    fail(Errc::bad_name, "{} is in use as a {}, not a {}; choose another name", label,
         printable(text_in(preamble.kind)), printable(options.kind));
  }
  if (text_in(preamble.version) != options.version) {
    fail(Errc::wrong_version,
         "{} is in use with the version {}, not {}; give the same version if the values are the "
         "same, and otherwise another name",
         label, quote(text_in(preamble.version)), quote(options.version));
  }
}

TableStats stats_of(const TableHeader& header, const TablePreamble& preamble) {
  TableStats stats{.bytes = header.used.load(std::memory_order_relaxed),
                   .capacity = preamble.capacity};
  for (const Tally& tally : header.tallies) {
    stats.hits += tally.hits.load(std::memory_order_relaxed);
    stats.misses += tally.misses.load(std::memory_order_relaxed);
    stats.entries += tally.entries.load(std::memory_order_relaxed);
  }
  return stats;
}

TableSummary summarise_table(const Descriptor& file, const std::string& label) {
  const TablePreamble preamble = read_table_preamble(file, label);
  TableHeader header{};
  if (pread(file.get(), &header, sizeof header, 0) < 0) fail_system(errno, "read " + label);
  return {text_in(preamble.kind), text_in(preamble.version), stats_of(header, preamble)};
}

}  // namespace ringfeed::detail

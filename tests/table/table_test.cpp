#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>

#include <filesystem>
#include <fstream>
#include <thread>

#include "support/sandbox.hpp"
#include "table/values.hpp"
#include "table_access.hpp"
#include "table_layout.hpp"

namespace {

using Put = Table::Put;

std::string table_path(const std::string& name) {
  const std::string channel = path_of(name);
  return channel.substr(0, channel.rfind('/')) + "/ringfeed-table." + name;
}

template <class Value>
void overwrite(const Table& table, std::size_t offset, Value value) {
  const int file = detail::TableAccess::file(table).get();
  REQUIRE(pwrite(file, &value, sizeof value, static_cast<off_t>(offset)) == sizeof value);
}

TEST_CASE("a table gives back each dataset whole") {
  Table table;
  const std::vector<float> numbers{1, 2, 3};
  const auto strings = pack_strings(std::array<std::string_view, 2>{"a", "bc"});
  const std::array tensors{TensorView(numbers), TensorView(DType::string, {2}, strings)};
  StructureBuilder both;
  both.dict(2).text("x").tensor(0).text("s").tensor(1);
  StructureBuilder record;
  record.integer(7);
  CHECK(table.put("both", {tensors, "name", both.encoded()}) == Put::stored);
  CHECK(table.put(0, {.structure = record.encoded()}) == Put::stored);
  CHECK(table.put("", {}) == Put::stored);

  const Table::Value value = *table.find(std::string("both"));
  CHECK(value.name == "name");
  CHECK(value.tensors[(*value.structure)["x"].tensor()].as<float>()[2] == 3);
  CHECK(value.tensors[1].string(1) == "bc");
  CHECK(table.find(0)->structure->integer() == 7);
  CHECK(table.find("")->tensors.empty());
  CHECK(!table.find("0"));
  const TableStats stats = table.stats();
  CHECK(std::tuple(stats.hits, stats.misses, stats.entries) == std::tuple(3U, 1U, 3U));
}

TEST_CASE("a table that is cleared takes other values in the same room") {
  Table table("", {.capacity = 200 * kib, .entries = 1});
  for (std::uint64_t lap = 0; lap < 20; ++lap) {
    const std::size_t size = 100 + 37 * lap;  // So that headers fall on the last lap's payloads.
    for (std::uint64_t key = lap; key < lap + 150; ++key)
      REQUIRE(put_pattern(table, key, size, key + lap) == Put::stored);
    for (std::uint64_t key = 0; key < 200; ++key)
      CHECK(has_pattern(table, key, size, key + lap) == (key >= lap && key < lap + 150));
    detail::TableAccess::clear(table, false);
  }
  detail::TableAccess::clear(table, true);
  CHECK(detail::TableAccess::file(table).status().st_blocks * 512 <= 64 * kib);

  const Buffer bytes = pattern(150 * kib + 1, 7);
  const TensorView tensor(DType::uint8, {std::ssize(bytes)}, bytes);
  constexpr auto writing = detail::TableAccess::Writing::by_system_calls;
  CHECK(detail::TableAccess::put(table, 1, {.tensors = {&tensor, 1}}, writing) == Put::stored);
  CHECK(has_pattern(table, 1, bytes.size(), 7));
}

TEST_CASE("the first value stays, and a full table takes only what fits") {
  Table table("", {.capacity = 10 * kib});
  CHECK(put_pattern(table, 1, 6 * kib, 1) == Put::stored);
  CHECK(put_pattern(table, 1, 10, 2) == Put::present);
  CHECK(put_pattern(table, 2, 6 * kib, 2) == Put::full);
  CHECK(put_pattern(table, 3, 3 * kib, 3) == Put::stored);
  CHECK((has_pattern(table, 1, 6 * kib, 1) && !table.find(2) && table.stats().bytes <= 10 * kib));
}

TEST_CASE("a table holds far more keys than it expected, however alike") {
  Table table("", {.entries = 1});
  for (std::uint64_t key = 0; key < 3000; ++key) {
    REQUIRE(put_pattern(table, key << 52U, 8, key) == Put::stored);
    REQUIRE(put_pattern(table, std::to_string(key), 8, ~key) == Put::stored);
  }
  for (std::uint64_t key = 0; key < 3000; ++key) {
    REQUIRE(has_pattern(table, key << 52U, 8, key));
    REQUIRE(has_pattern(table, std::to_string(key), 8, ~key));
  }
}

TEST_CASE("a value stays where it is while the table grows") {
  Table table("", {.capacity = 200 * mib});
  put_pattern(table, 0, 100, 0);
  const Table::Value first = *table.find(0);
  CHECK(put_pattern(table, 1, 65 * mib, 1) == Put::stored);
  CHECK((is_pattern(first.tensors[0].bytes(), 100, 0) && has_pattern(table, 1, 65 * mib, 1)));
}

void fill_in_any_order(Table& table, std::uint64_t start) {
  for (std::uint64_t step = 0; step < 2000; ++step) {
    const std::uint64_t key = (start * 500 + step * (start % 2 == 0 ? 1 : 3)) % 2000;
    expect(put_pattern(table, key * 64, key, key) != Put::full, "there is room");
    expect(has_pattern(table, key * 64, key, key), "it is whole");
  }
}

TEST_CASE("threads and processes that put the same keys store each once") {
  Table table("", {.entries = 1});
  Child forked([&] { fill_in_any_order(table, 0); });
  Child by_handle([handle = table.handle()] {
    Table own(handle);
    fill_in_any_order(own, 1);
  });
  {
    const std::jthread other([&] { fill_in_any_order(table, 0); });
    fill_in_any_order(table, 0);
  }
  CHECK((forked.join() == 0 && by_handle.join() == 0 && table.stats().entries == 2000));
}

TEST_CASE("a name lasts as long as any user, forked ones too") {
  const std::string name = unique_name();
  std::optional<Table> table(std::in_place, name, TableOptions{.version = "1"});
  put_pattern(*table, 1, 100, 1);
  CHECK_FAILS(wrong_version, R"(version "1", not "2")", Table(name, {.version = "2"}));
  Child heir(sleep_until_killed);
  table.reset();
  CHECK(has_pattern(Table(name, {.version = "1"}), 1, 100, 1));

  heir.kill();
  CHECK(std::filesystem::exists(table_path(name)));
  CHECK(!Table(name, {.version = "2"}).find(1));
  CHECK(!std::filesystem::exists(table_path(name)));
}

TEST_CASE("a remover that stalls is not overtaken, so it removes no later table's name") {
  const std::string name = unique_name();
  const std::string path = table_path(name);
  const Gate gate;
  Child owner([&] {
    const Table table(name);
    gate.open();
    sleep_until_killed();
  });
  gate.wait();
  owner.kill();

  // Where any remover is, just before its unlink().
  Child remover([&] {
    expect(flock(open(path.c_str(), O_RDONLY), LOCK_EX | LOCK_NB) == 0, "the table has no user");
    gate.open();
    sleep_until_killed();
  });
  gate.wait();
  CHECK_FAILS(seat_taken, "stalled while removing table", Table(name));
  CHECK(std::filesystem::exists(path));
  remover.kill();
  CHECK(Table(name).stats().entries == 0);
  CHECK(!std::filesystem::exists(path));
}

TEST_CASE("what is not this table is refused, and left as it is") {
  const std::string name = unique_name();
  std::ofstream(table_path(name)) << "a user's notes";
  CHECK_FAILS(not_a_segment, "not a ringfeed table", Table(name));
  CHECK(std::filesystem::remove(table_path(name)));
  CHECK_FAILS(bad_name, "cannot name a table", Table("a/b"));
  CHECK_FAILS(no_channel, "is gone", Table(std::string(Table().handle()) + "0"));
  CHECK_FAILS(too_large, "digest", Table().find(std::string(mib + 1, 'k')));
  const Table later;
  overwrite(later, offsetof(detail::TablePreamble, layout_version), 99);
  CHECK_FAILS(wrong_version, "layout version 99", Table(later.handle()));
}

TEST_CASE("a corrupt link is an error") {
  Table table("", {.entries = 64});
  put_pattern(table, 0, 8, 0);
  const std::size_t entry = sizeof(detail::TableHeader) + 64 * sizeof(detail::Link);
  overwrite(table, entry, std::array{entry, entry});
  CHECK_FAILS(corrupt_segment, "circle", table.find(64));
  overwrite(table, sizeof(detail::TableHeader), ~std::size_t{7});
  CHECK_FAILS(corrupt_segment, "past its end", table.find(0));
}

TEST_CASE("a full /dev/shm is an error that loses nothing") {
  with_small_shm("1m", [] {
    Table table("small", {.capacity = 64 * mib});
    put_pattern(table, 0, 100, 0);
    fill_shm();
    const std::size_t before = table.stats().bytes;
    expect(fails(Errc::out_of_shared_memory, "--shm-size",
                 [&] { return put_pattern(table, 1, 200 * kib, 1); }),
           "it says what to do");
    expect(table.stats().bytes == before && has_pattern(table, 0, 100, 0), "nothing has changed");
    std::filesystem::remove("/dev/shm/filler");
    expect(put_pattern(table, 1, 200 * kib, 1) == Put::stored, "it goes on");
  });
}

TEST_CASE("a limit on a file's size is an error, and no signal") {
  CHECK(Child([] {
          const rlimit limit{mib, mib};
          setrlimit(RLIMIT_FSIZE, &limit);
          Table table;
          expect(put_pattern(table, 0, 100, 0) == Put::stored, "what fits is stored");
          expect(fails(Errc::out_of_shared_memory, "ulimit -f",
                       [&] { return put_pattern(table, 1, mib, 1); }),
                 "it says what to do");
        }).join() == 0);
}

TEST_CASE("a table that is built once is built again if its builder throws") {
  const std::string name = unique_name();
  const auto build = [](const TableOptions& options) {
    Table table("", options);
    put_pattern(table, "a", 100, 1);
    return table;
  };
  const auto refuse = [](const TableOptions&) -> Table { throw Error(Errc::system, "no disk"); };
  CHECK_FAILS(system, "no disk", Table::build_once(name, {}, refuse));
  const Table built = Table::build_once(name, {.version = "1"}, build);
  CHECK(has_pattern(Table::build_once(name, {.version = "1"}, refuse), "a", 100, 1));
}

}  // namespace

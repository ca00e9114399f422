// The input is a script that puts and finds, and changes any part of the table. A change may be
// made between calls, or inside one, at any of its loads.
#include <fuzzer/FuzzedDataProvider.h>
#include <unistd.h>

#include <array>

#include <ringfeed/table.hpp>

#include "loads.hpp"
#include "reading.hpp"
#include "table_access.hpp"
#include "table_layout.hpp"

namespace {

using namespace fuzz;
using detail::kib;

struct Change {
  int file = -1;
  std::size_t offset = 0;
  std::uint64_t value = 0;
  std::size_t size = 0;

  void make() const { require(pwrite(file, &value, size, static_cast<off_t>(offset)) >= 0); }
};

Change pending;

class Script {
 public:
  Script(const std::uint8_t* data, std::size_t size) : input_(data, size) {}

  void run() {
    for (int step = 0; step < 64 && input_.remaining_bytes() != 0; ++step) {
      const int action = input_.ConsumeIntegralInRange(0, 7);
      pending = choose_change();
      if (action == 0) pending.make();
      const unsigned loads = input_.ConsumeBool() ? input_.ConsumeIntegralInRange(1U, 400U) : 0;
      const std::size_t number = input_.ConsumeIntegralInRange(0UL, 5UL) * 32;
      const std::string text(number / 32, 'k');
      const Table::Key key = input_.ConsumeBool() ? Table::Key(number) : Table::Key(text);
      before_load(loads, [] { pending.make(); });
      try {
        if (action == 1) table_ = Table(table_.handle());
        if (action >= 2 && action <= 4) put(key, action);
        if (action >= 5) keep(key);
      } catch (const Error&) {
      }
      before_load(0, nullptr);
    }
    for (const auto& [table, value] : kept_) {
      for (const TensorView& tensor : value.tensors) read(tensor);
      if (value.structure) read(*value.structure, value.tensors.size());
    }
  }

 private:
  void put(const Table::Key& key, int shape) {
    static const std::vector<std::uint8_t> bytes(70 * kib);
    static const auto strings = pack_strings(std::array<std::string_view, 2>{"a", "bc"});
    const std::array tensors{TensorView(std::span(bytes).first(shape == 4 ? bytes.size() : 9)),
                             TensorView(DType::string, {2}, strings)};
    StructureBuilder structure;
    structure.dict(1).text("key").list(2).real(1);
    shape == 2 ? structure.text("text") : structure.tensor(1);
    table_.put(key, {std::span(tensors).first(shape == 2 ? 0 : 2), "", structure.encoded()});
  }

  void keep(const Table::Key& key) {
    if (auto found = table_.find(key)) kept_.emplace_back(table_, std::move(*found));
  }

  Change choose_change() {
    constexpr std::size_t roots = sizeof(detail::TableHeader);
    constexpr std::size_t entries = roots + 64 * sizeof(detail::Link);
    const auto [start, length] = input_.PickValueInArray<std::pair<std::size_t, std::size_t>>(
        {{0, 24}, {offsetof(detail::TableHeader, used), 8}, {roots, 512}, {entries, 2 * kib}});
    const std::size_t size = input_.PickValueInArray({1UL, 2UL, 4UL, 8UL});
    const std::size_t index = input_.ConsumeIntegralInRange(0UL, length / size - 1);
    const std::uint64_t value = input_.ConsumeBool() ? input_.ConsumeIntegral<std::uint16_t>()
                                                     : input_.ConsumeIntegral<std::uint64_t>();
    const std::size_t offset = start + index * size;
    // A table may rightly grow to its capacity, so that stays.
    const bool is_capacity = offset / 8 == offsetof(detail::TablePreamble, capacity) / 8;
    return {detail::TableAccess::file(first_).get(), offset, value, is_capacity ? 0 : size};
  }

  FuzzedDataProvider input_;
  Table first_{"", {.capacity = 512 * kib, .entries = 64}};
  Table table_ = first_;
  std::vector<std::pair<Table, Table::Value>> kept_;
};

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  Script(data, size).run();
  return 0;
}

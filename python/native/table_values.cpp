#include "table_values.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <vector>

#include "mapping.hpp"
#include "system.hpp"
#include "table_access.hpp"

namespace ringfeed::python {
namespace {

using detail::TableAccess;

// Copying 512 KiB into memory that malloc has kept takes a third as long as mapping and reading it.
// Fresh memory must be faulted in, which takes longer than either.
std::size_t least_mapped() { return keeps_freed_memory ? detail::mib : 128 * detail::kib; }

constexpr std::size_t most_read_ahead = 4 * detail::mib;

/// A copy of part of a table that costs nothing until it is written to.
struct LazyCopy : detail::Mapping {
  LazyCopy(const Table& table, std::size_t offset, std::size_t size)
      : Mapping(TableAccess::file(table), offset, size, detail::Access::copy_on_write) {
    if (size <= most_read_ahead) madvise(data(), size, detail::populate_read);
    ++count;
  }
  ~LazyCopy() { --count; }

  // Well under the mappings that Linux allows a process.
  static constexpr int most = 8192;
  static inline std::atomic<int> count{0};
};

// Whether Linux says that each page is still the file's, or has not been touched. Comparing the
// bytes would make reading a row of a large array cost as much as reading all of it.
bool shows_only_the_file(detail::Bytes bytes) {
  constexpr std::uint64_t present_or_swapped = 3ULL << 62;
  constexpr std::uint64_t of_a_file = 1ULL << 61;
  const auto start = reinterpret_cast<std::uintptr_t>(bytes.data());
  const std::size_t first = start / detail::page_size();
  std::vector<std::uint64_t> pages((start + bytes.size() - 1) / detail::page_size() + 1 - first);
  const detail::Descriptor map(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  const std::size_t size = pages.size() * sizeof pages[0];
  const auto offset = static_cast<off_t>(first * sizeof pages[0]);
  return pread(map.get(), pages.data(), size, offset) == static_cast<ssize_t>(size) &&
         std::ranges::all_of(pages, [](std::uint64_t page) {
           return (page & present_or_swapped) == 0 || (page & of_a_file) != 0;
         });
}

}  // namespace

Table::Key key_from(nb::handle key) {
  if (!PyBytes_Check(key.ptr())) return nb::cast<std::uint64_t>(key);
  return std::string_view(PyBytes_AS_STRING(key.ptr()), nb::len(key));
}

HeldTensor heap_copy(const TensorView& tensor) {
  const std::size_t size = tensor.bytes().size();
  const auto length = static_cast<std::int64_t>(size);
  const nb::object array = numpy_empty(DType::uint8, {&length, 1});
  detail::copy_bytes(numpy_data(array), tensor.bytes());
  return {{detail::Checked{}, tensor.dtype(), tensor.shape(), {numpy_data(array), size}}, array};
}

HeldTensor private_copy(const Table& table, const TensorView& tensor) {
  if (tensor.dtype() == DType::string) return {tensor, nb::none()};
  const std::size_t size = tensor.bytes().size();
  if (size < least_mapped() || LazyCopy::count >= LazyCopy::most) return heap_copy(tensor);
  const std::size_t offset = TableAccess::offset_of(table, tensor.bytes().data());
  const std::size_t before = offset % detail::page_size();
  auto* const copy = new LazyCopy(table, offset - before, before + size);
  return {{detail::Checked{}, tensor.dtype(), tensor.shape(), {copy->data() + before, size}},
          nb::capsule(copy, [](void* each) noexcept { delete static_cast<LazyCopy*>(each); })};
}

bool is_unchanged(const HeldTensor& copy, const std::byte* original) {
  const detail::Bytes bytes = copy.view.bytes();
  if (bytes.empty() || bytes.data() == original) return true;
  if (PyCapsule_CheckExact(copy.owner.ptr()) && shows_only_the_file(bytes)) return true;
  return std::memcmp(bytes.data(), original, bytes.size()) == 0;
}

}  // namespace ringfeed::python

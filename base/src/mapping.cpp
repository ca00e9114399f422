#include "mapping.hpp"

#include <sys/mman.h>

#include <array>
#include <cstdio>
#include <cstdlib>

#include <boost/interprocess/mapped_region.hpp>

#include "fail.hpp"
#include "system.hpp"
#include "text.hpp"

namespace ringfeed::detail {
namespace {

namespace ipc = boost::interprocess;

struct MappableFile {
  int fd;
  ipc::mapping_handle_t get_mapping_handle() const { return {fd, false}; }
};

}  // namespace

Mapping::Mapping(const Descriptor& file, std::size_t offset, std::size_t size, Access access)
    : offset_(offset), access_(access) {
  constexpr std::array modes{ipc::read_only, ipc::read_write, ipc::copy_on_write};
  try {
    region_ = std::make_unique<ipc::mapped_region>(MappableFile{file.get()},
                                                   modes[static_cast<std::size_t>(access)],
                                                   static_cast<ipc::offset_t>(offset), size);
  } catch (const ipc::interprocess_exception& error) {
    fail_system(error.get_native_error(), format("map {} of shared memory", format_size(size)));
  }
  bytes_ = {static_cast<std::byte*>(region_->get_address()), size};
  // A core dump would fill the holes of freed blocks, and be gigabytes of batches.
  madvise(bytes_.data(), size, MADV_DONTDUMP);
}

Mapping::~Mapping() = default;

const std::shared_ptr<Mapping>& Mapping::twin(const Descriptor& file) {
  if (!twin_) twin_ = std::make_shared<Mapping>(file, offset_, bytes_.size(), access_);
  return twin_;
}

// First each page is made to be copied when written, and then each is written. The kernel does both
// in one step as far as other threads can tell, which copying and then remapping would not be.
void Mapping::make_private(const Descriptor& file) noexcept {
  if (is_private()) return;
  private_.store(true, std::memory_order_relaxed);
  twin_.reset();
  if (access_ != Access::copy_on_write &&
      mmap(data(), bytes_.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE,
           file.get(), static_cast<off_t>(offset_)) == MAP_FAILED) {
    // Going on would let a batch change under someone's eyes.
    std::perror(
        "ringfeed: cannot give a batch memory of its own; keep fewer, or raise `ulimit -d`");
    std::abort();
  }
  // Only a quicker way to the same end. QEMU, for one, reports success and does nothing.
  madvise(data(), bytes_.size(), populate_write);
  for (std::size_t offset = 0; offset < bytes_.size(); offset += page_size()) {
    __atomic_fetch_add(reinterpret_cast<volatile std::uint32_t*>(data() + offset), 0,
                       __ATOMIC_RELAXED);
  }
}

}  // namespace ringfeed::detail

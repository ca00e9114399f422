#include "mapping.hpp"

#include <sys/mman.h>

#include <boost/interprocess/mapped_region.hpp>

#include "fail.hpp"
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
    : access_(access) {
  try {
    region_ = std::make_unique<ipc::mapped_region>(
        MappableFile{file.get()}, access == Access::read_write ? ipc::read_write : ipc::read_only,
        static_cast<ipc::offset_t>(offset), size);
  } catch (const ipc::interprocess_exception& error) {
    fail_system(error.get_native_error(), format("map {} of the channel", format_size(size)));
  }
  bytes_ = {static_cast<std::byte*>(region_->get_address()), size};
  // A core dump would fill the holes of freed blocks, and be gigabytes of batches.
  madvise(bytes_.data(), size, MADV_DONTDUMP);
}

Mapping::~Mapping() = default;

}  // namespace ringfeed::detail

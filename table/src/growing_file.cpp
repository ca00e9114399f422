#include "growing_file.hpp"

#include <sys/mman.h>

#include <cassert>

#include "fail.hpp"
#include "fork.hpp"
#include "location.hpp"
#include "system.hpp"
#include "text.hpp"

namespace ringfeed::detail {
namespace {

constexpr std::size_t chunk = 64 * kib;
constexpr std::size_t least_mapping = 64 * mib;

}  // namespace

void GrowingFile::reach(std::size_t offset, std::size_t size) const {
  const std::size_t end = length();
  if (offset > end || size > end - offset) {
    fail(Errc::corrupt_segment, "{} is corrupt: it names memory past its end; restart its users",
         label_);
  }
  const auto lock = lock_process_tables();
  if (mappings_.empty() || mappings_.back().bytes().size() < end) {
    mappings_.emplace_back(file_, 0, std::bit_ceil(std::max(end, least_mapping)),
                           Access::read_write);
    start_.store(mappings_.back().data(), std::memory_order_release);  // For the acquire in at().
  }
  assert(mappings_.back().bytes().size() >= reach_.load(std::memory_order_relaxed));
  // For the acquire in at(), which then finds a mapping that is long enough.
  reach_.store(std::max(end, reach_.load(std::memory_order_relaxed)), std::memory_order_release);
}

std::size_t GrowingFile::offset_of(const std::byte* address) const {
  const auto lock = lock_process_tables();
  const auto holder = std::ranges::find_if(mappings_, [&](const Mapping& each) {
    return address >= each.data() && address < each.data() + each.bytes().size();
  });
  assert(holder != mappings_.end());
  return static_cast<std::size_t>(address - holder->data());
}

void GrowingFile::grow_to(std::size_t size) {
  if (size <= reach_.load(std::memory_order_relaxed)) return;
  if (size > file_size_limit()) {
    fail(Errc::out_of_shared_memory,
         "{} must reach {}, over this process's file size limit; raise `ulimit -f`", label_,
         format_size(size));
  }
  // By its last byte, as ftruncate() could undo another's growth.
  const std::size_t wanted = std::min(align_up(size, chunk), file_size_limit());
  if (length() < size && !allocate_pages(file_, wanted - 1, 1, label_)) fail_no_room(size);
}

// Not by fallocate() where there is a choice: that locks the file while it clears each page, so
// writers would take turns at the slowest part of their work.
void GrowingFile::fault_in(std::size_t offset, std::size_t size) {
  assert(size != 0);
  const std::size_t first = offset / chunk;
  const std::size_t last = (offset + size - 1) / chunk;
  if (first == last && last == ready_chunk_.load(std::memory_order_relaxed)) return;

  const std::size_t end = std::min((last + 1) * chunk, length());
  const std::size_t bytes = end - first * chunk;
  if (madvise(at(first * chunk, bytes), bytes, populate_write) != 0) {
    // An old kernel, or no room. Either way this settles it.
    for (std::size_t from = first * chunk; from < end; from += chunk) {
      if (!allocate_pages(file_, from, std::min(chunk, end - from), label_)) fail_no_room(end);
    }
  }
  if (end % chunk == 0) ready_chunk_.store(last, std::memory_order_relaxed);
}

void GrowingFile::write(std::size_t offset, Bytes bytes) {
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t written = pwrite(file_.get(), bytes.data() + done, bytes.size() - done,
                                   static_cast<off_t>(offset + done));
    if (written < 0 && errno != EINTR) fail_no_room(offset + bytes.size());
    done += static_cast<std::size_t>(std::max<ssize_t>(written, 0));
  }
}

void GrowingFile::fail_no_room(std::size_t size) const {
  if (directory_.empty()) {
    fail(Errc::out_of_shared_memory, "there is no memory for {} to reach {}; put less in it",
         label_, format_size(size));
  }
  fail(Errc::out_of_shared_memory,
       "{} has no room for {} to reach {}; free or enlarge it (docker run --shm-size), point "
       "RINGFEED_DIR at a larger tmpfs, or use no name",
       printable(directory_), label_, format_size(size));
}

}  // namespace ringfeed::detail

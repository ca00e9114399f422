#include "queue_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <filesystem>

#include <boost/crc.hpp>

#include "fail.hpp"
#include "system.hpp"
#include "text.hpp"

namespace ringfeed::detail::acltdt {
namespace {

constexpr std::uint64_t queue_magic = 0x0174'6474'6c63'6172;  // "racltdt", version 1
constexpr std::size_t longest_spelled_name = 200;
constexpr std::size_t all_that_follow = 0;

// A name may be any bytes, and a plain channel's any length.
std::string file_name_for(std::uint32_t device, std::string_view name) {
  std::string spelled;
  for (const char letter : name) {
    const bool plain = letter > ' ' && letter <= '~' && letter != '/' && letter != '%';
    spelled +=
        plain ? std::string(1, letter) : format("%{:02x}", static_cast<std::uint8_t>(letter));
  }
  if (spelled.size() > longest_spelled_name) {
    boost::crc_optimal<64, 0x42f0'e1eb'a9ea'3693> digest;  // CRC-64/ECMA
    digest.process_bytes(name.data(), name.size());
    spelled = format("{}%%{:016x}", spelled.substr(0, longest_spelled_name), digest.checksum());
  }
  return format("ringfeed-acltdt.{}.{}", device, spelled);
}

std::string path_for(std::uint32_t device, std::string_view name) {
  return std::filesystem::path(channel_directory()) / file_name_for(device, name);
}

void await_door(ByteLocks& locks, const std::string& label) {
  if (!locks.hold_within(door_byte, std::chrono::seconds(5))) {
    fail(Errc::system, "a process has stalled while opening {}; resume or end it", label);
  }
}

}  // namespace

QueueFile::QueueFile(std::uint32_t device, std::string_view name)
    : path_(path_for(device, name)),
      label_(format("channel {} ({})", quote(name), printable(path_))) {
  while (!try_join()) {
  }
}

// False if the name has gone, or leads to another file by now.
bool QueueFile::try_join() {
  file_ = Descriptor::open_shared(path_, O_CREAT | O_NOFOLLOW);
  if (!file_) fail_system(errno, "open " + label_);
  const struct stat status = file_.status();
  if (!S_ISREG(status.st_mode) || status.st_uid != geteuid()) {
    fail(Errc::not_a_segment, "{} is not a file of this user's; remove it or choose another name",
         label_);
  }
  ByteLocks door(file_);
  await_door(door, label_);
  if (!file_.is_at(path_)) return false;

  if (!door.held_by_another(first_handle_byte, all_that_follow)) {
    // What killed processes left is not for a new job to read.
    if (size() != 0) {
      if (unlink(path_.c_str()) != 0) fail_system(errno, "remove the stale " + label_);
      return false;
    }
    initialise();
  }
  std::uint64_t magic = 0;
  read(0, std::as_writable_bytes(std::span(&magic, 1)));
  if (magic != queue_magic || size() < first_message_offset) fail_corrupt();
  mapping_.emplace(file_, 0, first_message_offset, Access::read_write);
  share_.emplace(file_);
  for (std::size_t byte = first_handle_byte; !share_->try_hold(byte);) ++byte;
  return true;
}

// Every page of the header is written, so that touching it cannot raise SIGBUS.
void QueueFile::initialise() const {
  std::vector<std::uint64_t> words(first_message_offset / sizeof(std::uint64_t));
  words[0] = queue_magic;
  try {
    write(0, std::as_bytes(std::span(words)));
  } catch (const Error&) {
    unlink(path_.c_str());
    throw;
  }
}

void QueueFile::leave() noexcept {
  if (!share_) return;
  share_.reset();
  try {
    ByteLocks door(file_);
    await_door(door, label_);
    if (file_.is_at(path_) && !door.held_by_another(first_handle_byte, all_that_follow)) {
      unlink(path_.c_str());
    }
  } catch (const std::exception&) {
    // The name stays until it is opened again.
  }
}

void QueueFile::write(std::size_t offset, Bytes bytes) const {
  if (offset + bytes.size() > file_size_limit()) {
    fail(Errc::out_of_shared_memory, "{} must grow to {}; raise `ulimit -f`", label_,
         format_size(offset + bytes.size()));
  }
  for (std::size_t done = 0; done < bytes.size();) {
    const Bytes rest = bytes.subspan(done);
    const ssize_t written =
        pwrite(file_.get(), rest.data(), rest.size(), static_cast<off_t>(offset + done));
    if (written >= 0) {
      done += static_cast<std::size_t>(written);
    } else if (errno == EFAULT) {
      fail(Errc::invalid_argument,
           "an item's data is not in host memory; check its address and size");
    } else if (errno == ENOSPC || errno == ENOMEM || errno == EDQUOT) {
      fail(Errc::out_of_shared_memory,
           "{} has no room for {} more; lower its capacity, enlarge the directory (docker run "
           "--shm-size) or point RINGFEED_DIR at a larger one",
           label_, format_size(rest.size()));
    } else if (errno != EINTR) {
      fail_system(errno, "write to " + label_);
    }
  }
}

void QueueFile::read(std::size_t offset, MutableBytes bytes) const {
  while (!bytes.empty()) {
    const ssize_t got = pread(file_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (got == 0) fail_corrupt();
    if (got < 0 && errno != EINTR) fail_system(errno, "read from " + label_);
    if (got < 0) continue;
    offset += static_cast<std::size_t>(got);
    bytes = bytes.subspan(static_cast<std::size_t>(got));
  }
}

void QueueFile::fail_corrupt() const {
  fail(Errc::corrupt_segment,
       "{} is corrupt, or of another release; destroy all its handles and open it again", label_);
}

}  // namespace ringfeed::detail::acltdt

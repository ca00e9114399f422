#include "address.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <cerrno>
#include <filesystem>

#include "fail.hpp"
#include "scope_exit.hpp"
#include "text.hpp"

namespace ringfeed::detail {
namespace {

constexpr std::size_t max_name_bytes = 200;
constexpr std::string_view handle_prefix = "/proc/";
constexpr const char* memfd_name = "ringfeed";

void check_name(std::string_view name) {
  if (name.size() > max_name_bytes || name.find('/') != std::string_view::npos ||
      printable(name) != name) {
    fail(Errc::bad_name,
         "{} cannot name a channel; use 1 to {} bytes of UTF-8 with no slash or control character",
         quote(name), max_name_bytes);
  }
}

void set_mode(const Descriptor& file, unsigned mode) {
  if (fchmod(file.get(), mode) != 0) fail_system(errno, "set the channel's mode");
}

}  // namespace

Address::Address(std::string_view text) : text_(text), label_("the unnamed channel") {
  if (text.starts_with(handle_prefix) && text.find("/fd/") != std::string_view::npos) {
    path_ = text.substr(0, text.find('@'));
  } else if (!text.empty()) {
    check_name(text);
    directory_ = channel_directory();
    path_ = format("{}/{}{}", directory_, name_prefix, text_);
    label_ = format("channel {} ({})", quote(text), printable(path_));
  }
}

std::string Address::handle(const Segment& segment) const {
  if (is_name()) return text_;
  // In a PID namespace that shares its parent's /proc, getpid() is not the name found there.
  const std::string process = std::filesystem::read_symlink("/proc/self").string();
  return format("/proc/{}/fd/{}@{}", process, segment.file().get(), segment.file().status().st_ino);
}

Descriptor Address::find() const {
  if (!is_name()) return find_by_handle();
  Descriptor file = Descriptor::open_shared(path_, O_NOFOLLOW | O_NONBLOCK);
  if (!file && (errno == ELOOP || errno == EISDIR || errno == ENXIO)) {
    fail(Errc::not_a_segment, "{} is not a plain file; remove it or choose another name", label_);
  }
  if (!file && errno != ENOENT) fail_system(errno, "open " + label_);
  return file;
}

Descriptor Address::find_by_handle() const {
  const std::string inode = text_.substr(std::min(path_.size() + 1, text_.size()));
  const auto is_the_channel = [&](const std::string& path) {
    struct stat status {};
    if (stat(path.c_str(), &status) == 0) {
      return S_ISREG(status.st_mode) && (inode.empty() || inode == std::to_string(status.st_ino));
    }
    if (errno == EACCES) {
      fail(Errc::system,
           "cannot reach the receiver's descriptor {}: its process is another user's, or is not "
           "dumpable, as after setuid; give the channel a name, or fork the sender from it",
           quote(path));
    }
    return false;
  };
  // A forked child has the descriptor itself, and need not be allowed into its parent's /proc.
  const std::string own = "/proc/self" + path_.substr(path_.find("/fd/"));
  const std::string& path = !inode.empty() && is_the_channel(own) ? own : path_;
  if (!is_the_channel(path)) return {};

  Descriptor file = Descriptor::open_shared(path, O_NONBLOCK);
  if (!file && errno != ENOENT) fail_system(errno, "open " + label_);
  // The number may have gone to another file since it was looked at.
  return file && is_the_channel(file.self_path()) ? std::move(file) : Descriptor();
}

std::shared_ptr<Segment> Address::open(Descriptor file) const {
  return Segment::open(std::move(file), label_, directory_);
}

std::shared_ptr<Segment> Address::create(const Settings& settings,
                                         const std::function<void(Segment&)>& prepare) const {
  if (is_name()) return create_named(settings, prepare);

  const Geometry geometry = plan_geometry(settings, std::nullopt);
  Descriptor file =
      is_handle() ? find() : Descriptor(memfd_create(memfd_name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) != 0) {
    fail_system(errno, "create a channel");
  }
  set_mode(file, settings.options.mode);
  auto segment = Segment::create(std::move(file), geometry, label_, directory_);
  prepare(*segment);
  return segment;
}

std::shared_ptr<Segment> Address::create_named(const Settings& settings,
                                               const std::function<void(Segment&)>& prepare) const {
  const std::string action = format("create {} (RINGFEED_DIR chooses the directory)", label_);
  struct statvfs space {};
  if (statvfs(directory_.c_str(), &space) != 0) fail_system(errno, action);
  const bool unlimited = space.f_blocks == 0;
  const Geometry geometry = plan_geometry(
      settings, unlimited ? std::nullopt : std::optional(space.f_bavail * space.f_frsize));

  Descriptor file(::open(directory_.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
  std::string temporary;
  if (!file && errno == EOPNOTSUPP) {  // As in gVisor.
    temporary = directory_ + "/.ringfeed.XXXXXX";
    file = Descriptor(mkostemp(temporary.data(), O_CLOEXEC));
  }
  if (!file) fail_system(errno, action);
  const ScopeExit remove_temporary([&] {
    if (!temporary.empty()) unlink(temporary.c_str());
  });

  set_mode(file, settings.options.mode);
  const std::string source = temporary.empty() ? file.self_path() : temporary;
  auto segment = Segment::create(std::move(file), geometry, label_, directory_);
  prepare(*segment);
  if (linkat(AT_FDCWD, source.c_str(), AT_FDCWD, path_.c_str(), AT_SYMLINK_FOLLOW) == 0) {
    return segment;
  }
  if (errno != EEXIST) fail_system(errno, action);
  return nullptr;
}

void Address::remove(const Descriptor& file, ByteLocks& locks) const {
  // Without the lock, the slower of two could remove the segment that the faster has put there.
  if (!locks.try_hold(name_byte)) return;
  const ScopeExit release([&] { locks.release(name_byte); });
  if (leads_to(file) && !locks.held_by_another(0, max_seats) && unlink(path_.c_str()) != 0 &&
      errno != ENOENT) {
    fail_system(errno, "remove the stale " + label_);
  }
}

void Address::leave(const Segment& segment, ByteLocks& locks) const noexcept {
  if (!is_name() || locks.held_by_another(0, party_bytes)) return;
  try {
    remove(segment.file(), locks);
  } catch (const std::exception&) {
    // Another user's name stays until its owner reopens it.
  }
}

}  // namespace ringfeed::detail

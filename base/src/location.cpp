#include "location.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <cerrno>
#include <filesystem>

#include "fail.hpp"
#include "scope_exit.hpp"
#include "system.hpp"
#include "text.hpp"

namespace ringfeed::detail {
namespace {

constexpr std::size_t max_name_bytes = 200;
constexpr std::string_view handle_prefix = "/proc/";
constexpr const char* memfd_name = "ringfeed";

void check_name(std::string_view name, const char* noun) {
  if (name.size() > max_name_bytes || name.find('/') != std::string_view::npos ||
      printable(name) != name) {
    fail(Errc::bad_name,
         "{} cannot name a {}; use 1 to {} bytes of UTF-8 with no slash or control character",
         quote(name), noun, max_name_bytes);
  }
}

}  // namespace

Location::Location(std::string_view text, const Naming& naming)
    : noun_(naming.noun), text_(text), label_(format("the unnamed {}", noun_)) {
  if (text.starts_with(handle_prefix) && text.find("/fd/") != std::string_view::npos) {
    path_ = text.substr(0, text.find('@'));
  } else if (!text.empty()) {
    check_name(text, noun_);
    directory_ = channel_directory();
    path_ = format("{}/{}{}", directory_, naming.prefix, text_);
    label_ = format("{} {} ({})", noun_, quote(text), printable(path_));
  }
}

std::string Location::handle(const Descriptor& file) const {
  if (is_name()) return text_;
  // In a PID namespace that shares its parent's /proc, getpid() is not the name found there.
  const std::string process = std::filesystem::read_symlink("/proc/self").string();
  return format("/proc/{}/fd/{}@{}", process, file.get(), file.status().st_ino);
}

Descriptor Location::find() const {
  if (!is_name()) return find_by_handle();
  Descriptor file = Descriptor::open_shared(path_, O_NOFOLLOW | O_NONBLOCK);
  if (!file && (errno == ELOOP || errno == EISDIR || errno == ENXIO)) {
    fail(Errc::not_a_segment, "{} is not a plain file; remove it or choose another name", label_);
  }
  if (!file && errno != ENOENT) fail_system(errno, "open " + label_);
  return file;
}

Descriptor Location::find_by_handle() const {
  const std::string inode = text_.substr(std::min(path_.size() + 1, text_.size()));
  const auto is_the_file = [&](const std::string& path) {
    struct stat status {};
    if (stat(path.c_str(), &status) == 0) {
      return S_ISREG(status.st_mode) && (inode.empty() || inode == std::to_string(status.st_ino));
    }
    if (errno == EACCES) {
      fail(Errc::system,
           "cannot reach the descriptor {}: its process is another user's, or is not dumpable, as "
           "after setuid; give the {} a name, or fork from that process",
           quote(path), noun_);
    }
    return false;
  };
  // A forked child has the descriptor itself, and need not be allowed into its parent's /proc.
  const std::string own = "/proc/self" + path_.substr(path_.find("/fd/"));
  const std::string& path = !inode.empty() && is_the_file(own) ? own : path_;
  if (!is_the_file(path)) return {};

  Descriptor file = Descriptor::open_shared(path, O_NONBLOCK);
  if (!file && errno != ENOENT) fail_system(errno, "open " + label_);
  // The number may have gone to another file since it was looked at.
  return file && is_the_file(file.self_path()) ? std::move(file) : Descriptor();
}

std::optional<std::size_t> Location::free_space() const {
  if (!is_name()) return std::nullopt;
  struct statvfs space {};
  if (statvfs(directory_.c_str(), &space) != 0) fail_to_create();
  return space.f_blocks == 0 ? std::nullopt : std::optional(space.f_bavail * space.f_frsize);
}

bool Location::create(unsigned mode, const std::function<void(Descriptor)>& prepare) const {
  Descriptor file;
  std::string temporary;
  if (is_name()) {
    file = Descriptor(open(directory_.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
    if (!file && errno == EOPNOTSUPP) {  // As in gVisor.
      temporary = directory_ + "/.ringfeed.XXXXXX";
      file = Descriptor(mkostemp(temporary.data(), O_CLOEXEC));
    }
  } else {
    file = is_handle() ? find()
                       : Descriptor(memfd_create(memfd_name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (file && fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) != 0) fail_to_create();
  }
  if (!file) fail_to_create();
  const ScopeExit remove_temporary([&] {
    if (!temporary.empty()) unlink(temporary.c_str());
  });

  if (fchmod(file.get(), mode) != 0) fail_system(errno, format("set the {}'s mode", noun_));
  const std::string source = temporary.empty() ? file.self_path() : temporary;
  prepare(std::move(file));
  if (!is_name() ||
      linkat(AT_FDCWD, source.c_str(), AT_FDCWD, path_.c_str(), AT_SYMLINK_FOLLOW) == 0) {
    return true;
  }
  if (errno != EEXIST) fail_to_create();
  return false;
}

void Location::fail_to_create() const {
  const int error = errno;
  fail_system(error, is_name() ? format("create {} (RINGFEED_DIR chooses the directory)", label_)
                               : format("create a {}", noun_));
}

bool allocate_pages(const Descriptor& file, std::size_t offset, std::size_t size,
                    const std::string& label) {
  while (fallocate(file.get(), 0, static_cast<off_t>(offset), static_cast<off_t>(size)) != 0) {
    if (errno == ENOSPC || errno == ENOMEM || errno == EDQUOT) return false;
    if (errno != EINTR) fail_system(errno, format("grow {}", label));
  }
  return true;
}

}  // namespace ringfeed::detail

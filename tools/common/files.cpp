#include "files.hpp"

#include <fcntl.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>

namespace ringfeed::tools {

void fail_on_file(const char* action, std::string_view label) {
  if (errno == EINTR) fail(Errc::stopped, "interrupted by a signal");
  fail(Errc::system, "cannot {} {}: {}", action, label, std::generic_category().message(errno));
}

void write_all(int descriptor, Bytes bytes, std::string_view label) {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_on_file("write", label);
    if (written > 0) bytes = bytes.subspan(static_cast<std::size_t>(written));
  }
}

std::vector<std::string> names_in(const std::string& directory) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator each(directory, error); each != end(each);
       each.increment(error)) {
    names.push_back(each->path().filename());
  }
  std::sort(names.begin(), names.end());
  return names;
}

Input::Input(const std::string& path)
    : Source(path == "-" ? "standard input" : quote(path)),
      file_(path == "-" ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                        : open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (!file_) fail_on_file("open", label());
}

std::optional<std::size_t> Input::remaining() const {
  const struct stat status = file_.status();
  if (!S_ISREG(status.st_mode)) return std::nullopt;
  return std::max<off_t>(status.st_size - lseek(file_.get(), 0, SEEK_CUR), 0);
}

std::size_t Input::read_some(MutableBytes room) {
  const ssize_t got = ::read(file_.get(), room.data(), room.size());
  if (got < 0) fail_on_file("read", label());
  return static_cast<std::size_t>(got);
}

std::size_t Source::read(MutableBytes room) {
  std::size_t done = 0;
  while (done < room.size()) {
    const std::size_t got = read_some(room.subspan(done));
    if (got == 0) break;
    done += got;
  }
  return done;
}

void Source::read(std::vector<std::byte>& bytes, std::size_t size) {
  std::size_t done = 0;
  do {
    bytes.resize(std::min(size, std::max({bytes.size(), 2 * done, 64 * kib})));
    done += read(MutableBytes(bytes).subspan(done));
  } while (done == bytes.size() && done < size);
  bytes.resize(done);
}

WholeFile::WholeFile(const std::string& path)
    : path_(path),
      partial_(path + ".part"),
      file_(open(partial_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
  if (!file_) fail_on_file("create", quote(path_));
}

WholeFile::~WholeFile() {
  if (file_) unlink(partial_.c_str());
}

void WholeFile::finish() {
  if (std::rename(partial_.c_str(), path_.c_str()) != 0) fail_on_file("write", quote(path_));
  file_ = {};
}

}  // namespace ringfeed::tools

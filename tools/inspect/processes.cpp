#include "processes.hpp"

#include <fcntl.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "files.hpp"

namespace ringfeed::tools {
namespace {

// Empty if the process has gone.
std::string read_proc(const std::string& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text(4 * kib, '\0');
  const ssize_t size = read(file.get(), text.data(), text.size());
  text.resize(size > 0 ? static_cast<std::size_t>(size) : 0);
  return text;
}

// Lines like "lock:\t1: OFDLCK ADVISORY  WRITE -1 00:01:2051 16 16".
auto locks_in(const std::string& fdinfo) {
  decltype(Opening::locks) locks;
  for (std::size_t at = 0; (at = fdinfo.find("OFDLCK", at)) != std::string::npos; ++at) {
    std::size_t first = 0;
    std::size_t last = 0;
    if (std::sscanf(&fdinfo[at], "%*s %*s WRITE %*s %*s %zu %zu", &first, &last) == 2) {
      locks.emplace_back(first, last);
    }
  }
  return locks;
}

}  // namespace

std::optional<Process> find_process(pid_t pid) {
  // "PID (COMMAND) STATE PARENT ...", where the command may hold any character.
  const std::string stat = read_proc(format("/proc/{}/stat", pid));
  const std::size_t open = stat.find('(');
  const std::size_t close = stat.rfind(')');
  Process process;
  char state = 0;
  if (close == std::string::npos ||
      std::sscanf(&stat[close], ") %c %d", &state, &process.parent) != 2) {
    return std::nullopt;
  }
  process.command = stat.substr(open + 1, close - open - 1);
  process.stopped = state == 'T' || state == 't';
  return process;
}

bool descends_from(pid_t pid, pid_t ancestor) {
  while (pid != ancestor) {
    const std::optional<Process> process = find_process(pid);
    if (!process || process->parent == 0) return false;
    pid = process->parent;
  }
  return true;
}

bool Opening::holds(std::size_t byte) const {
  for (const auto& [first, last] : locks) {
    if (byte >= first && byte <= last) return true;
  }
  return false;
}

// By its name alone, as stat() on any other file might hang on a dead server. A named channel's
// creator knows it as "#INODE", for it had no name when it was opened.
bool may_be_segment(std::string_view target) {
  const std::string_view name = target.substr(target.rfind('/') + 1);
  return name == "memfd:ringfeed (deleted)" || name.starts_with("ringfeed.") ||
         name.starts_with("ringfeed-table.") ||
         name.starts_with(naming_of(Pattern::queue).prefix) ||
         name.starts_with(naming_of(Pattern::stream).prefix) || name.starts_with(".ringfeed.") ||
         (name.starts_with('#') && name.ends_with(" (deleted)"));
}

std::map<FileIdentity, std::vector<Opening>> find_openings(bool (*is_wanted)(std::string_view)) {
  std::map<FileIdentity, std::vector<Opening>> openings;
  for (const std::string& process : names_in("/proc")) {
    const pid_t pid = std::atoi(process.c_str());
    if (pid <= 0) continue;
    for (const std::string& number : names_in(format("/proc/{}/fd", pid))) {
      std::string path = format("/proc/{}/fd/{}", pid, number);
      std::error_code gone;
      std::string target = std::filesystem::read_symlink(path, gone);
      struct stat status {};
      // Another inspect-ring opens a segment read-only, and is no party to it.
      if (!is_wanted(target) || lstat(path.c_str(), &status) != 0 ||
          (status.st_mode & S_IWUSR) == 0 || stat(path.c_str(), &status) != 0 ||
          !S_ISREG(status.st_mode)) {
        continue;
      }
      openings[identity_of(status)].push_back(
          {pid, std::move(path), std::move(target),
           locks_in(read_proc(format("/proc/{}/fdinfo/{}", pid, number)))});
    }
  }
  return openings;
}

}  // namespace ringfeed::tools

// Every thread of every process writes into one JSON array, and none waits for another:
//
//   | [{first event}      | ,{event},{event}    | ,{event}           ]|
//
// A thread appends a page of spaces that ends in the bracket, blanks the bracket before it, and
// then fills that page. Each event is one write within a page, so a kill loses and tears nothing.
#include "trace.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <system_error>

#include "byte_locks.hpp"
#include "bytes.hpp"
#include "fail.hpp"
#include "fork.hpp"
#include "system.hpp"
#include "text.hpp"

namespace ringfeed::detail::trace {
namespace {

using namespace std::chrono_literals;

constexpr off_t page_bytes = 4 * kib;
constexpr off_t largest_file = 512 * mib;
constexpr std::string_view first_event = R"([{"name":"ringfeed","ph":"M","pid":0,"args":{}})";

// Open for as long as the process lives, with a lock on the byte whose offset is the time that it
// started. So a file is from an earlier run if no byte up to the time of its last write is locked.
int timeline = -1;
constexpr std::size_t restart_byte = 0;

std::atomic<bool> given_up{false};

void give_up(const std::exception& why) noexcept {
  if (!given_up.exchange(true)) dprintf(2, "ringfeed: RINGFEED_TRACE is off: %s\n", why.what());
}

void require(bool succeeded, const char* action) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), action);
}

void require_written(ssize_t written, std::size_t wanted) {
  if (written >= 0) errno = ENOSPC;
  require(written == static_cast<ssize_t>(wanted), "cannot write its file");
}

void write_at(off_t offset, std::string_view text) {
  require_written(pwrite(timeline, text.data(), text.size(), offset), text.size());
}

struct stat timeline_status() {
  struct stat status {};
  require(fstat(timeline, &status) == 0, "cannot examine its file");
  return status;
}

// Forked processes share `timeline`, and with it its position and its locks.
Descriptor reopen(int flags) {
  Descriptor file(open(format("/proc/self/fd/{}", timeline).c_str(), flags | O_CLOEXEC));
  require(static_cast<bool>(file), "cannot reopen its file");
  return file;
}

/// Returns where the page starts.
off_t append_page(std::string_view start = {}) {
  const off_t size = timeline_status().st_size;
  // With room for others that are appending too, as passing the limit raises SIGXFSZ.
  if (size >= largest_file ||
      static_cast<std::size_t>(size + 16 * page_bytes) > file_size_limit()) {
    throw std::length_error(format("its file is full at {}; trace a shorter run",
                                   format_size(static_cast<std::size_t>(size))));
  }
  std::string page(start);
  page.resize(page_bytes - 1, ' ');
  page += ']';

  const Descriptor file = reopen(O_WRONLY | O_APPEND);
  // Blanked first too: if this process is killed here, no bracket is better than an early one.
  if (size != 0) write_at(size - 1, "\n");
  const ssize_t written = write(file.get(), page.data(), page.size());
  const int error = errno;
  const off_t end = written > 0 ? lseek(file.get(), 0, SEEK_CUR) : size;
  if (written != page_bytes && end != 0) write_at(end - 1, "]");
  errno = error;
  require_written(written, page.size());
  if (end - page_bytes != size) write_at(end - page_bytes - 1, "\n");
  return end - page_bytes;
}

bool is_from_earlier_run(const ByteLocks& locks) {
  const timespec written = timeline_status().st_mtim;
  const Nanoseconds time = std::chrono::seconds(written.tv_sec) + Nanoseconds(written.tv_nsec);
  return !locks.held_by_another(restart_byte + 1,
                                static_cast<std::size_t>(std::max(time, 1ns).count()));
}

enum class EarlierRun { keep, replace };

void start_file(EarlierRun earlier_run) {
  ByteLocks locks(reopen(O_RDWR));
  require(locks.hold_within(restart_byte, 2s), "cannot lock its file");
  if (earlier_run == EarlierRun::replace && is_from_earlier_run(locks)) {
    require(ftruncate(timeline, 0) == 0, "cannot empty its file");
  }
  if (timeline_status().st_size == 0) append_page(first_event);
}

bool holds_something_else() {
  const struct stat status = timeline_status();
  std::string start(first_event.size(), ' ');
  return !S_ISREG(status.st_mode) ||
         (status.st_size != 0 &&
          (pread(timeline, start.data(), start.size(), 0) < 0 || start != first_event));
}

// An earlier run stays until there is a span to record, so a program that merely loads the library
// does it no harm.
bool open_timeline() noexcept {
  const char* const path = secure_getenv("RINGFEED_TRACE");
  if (path == nullptr || *path == '\0') return false;
  try {
    const Nanoseconds started = read_clock(CLOCK_REALTIME_COARSE);  // The clock of file times.
    timeline = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, 0666);
    if (timeline < 0) {
      const std::string why = std::generic_category().message(errno);
      fail(Errc::system, "cannot open {}: {}; name a file that can be written", quote(path), why);
    }
    if (holds_something_else()) {
      fail(Errc::system, "{} is not a timeline; remove it or name another file", quote(path));
    }
    require(share_with_descendants(timeline, static_cast<std::size_t>(started.count())),
            "cannot lock its file");
    start_file(EarlierRun::keep);
    return true;
  } catch (const std::exception& error) {
    give_up(error);
    if (timeline >= 0) close(timeline);
    return false;
  }
}

std::string process_name() {
  std::array<char, 64> name{};
  const Descriptor file(open("/proc/self/comm", O_RDONLY | O_CLOEXEC));
  const ssize_t size = read(file.get(), name.data(), name.size());
  return {name.data(), size > 0 ? static_cast<std::size_t>(size - 1) : 0};
}

std::string thread_name() {
  std::array<char, 17> name{};
  prctl(PR_GET_NAME, name.data());
  return name.data();
}

/// Spans come in the order that they end, so one fits in a row unless it starts inside another.
struct Row {
  struct Span {
    Nanoseconds start{0};
    Nanoseconds end{0};
  };

  bool is_free_at(Nanoseconds time) const {
    return std::ranges::none_of(spans,
                                [&](Span span) { return span.start < time && time < span.end; });
  }

  void remember(Span span) {
    spans[1].start = std::min(spans[0].start, spans[1].start);
    std::shift_left(spans.begin(), spans.end(), 1);
    spans.back() = span;
  }

  pid_t id = 0;
  std::string_view name;        // Empty for the thread's own.
  std::array<Span, 8> spans{};  // The latest. The first stands for all before it too.
};

/// One thread's part of the timeline. Perfetto cannot show spans that half overlap in one row, as a
/// copy in flight does with the thread's other work, so those of such a name get rows of their own.
class Track {
 public:
  void add_span(const char* name, Nanoseconds start, Nanoseconds end) {
    if (origin_.inherited()) *this = {};
    if (used_rows_ == 0) introduce();
    Row& row = row_for(name, start);
    row.remember({start, end});
    const long from = start.count();
    const long length = (end - start).count();
    std::array<char, 256> event;
    const int size = std::snprintf(
        event.data(), event.size(),
        R"({"name":"%.100s","ph":"X","pid":%d,"tid":%d,"ts":%ld.%03ld,"dur":%ld.%03ld})", name,
        process_, row.id, from / 1000, from % 1000, length / 1000, length % 1000);
    add({event.data(), static_cast<std::size_t>(size)});
  }

 private:
  static constexpr pid_t beyond_any_tid = 1 << 22;
  static constexpr std::size_t most_rows = 16;

  void introduce() {
    start_file(EarlierRun::replace);
    process_ = getpid();
    rows_[used_rows_++] = {thread_id(), {}};
    add_name("process_name", process_, process_name());
    add_name("thread_name", thread_id(), thread_name());
  }

  Row& row_for(std::string_view name, Nanoseconds start) {
    const std::span<Row> rows(rows_.data(), used_rows_);
    const bool moved = std::ranges::find(rows, name, &Row::name) != rows.end();
    for (Row& row : rows) {
      if (row.name == (moved ? name : "") && row.is_free_at(start)) return row;
    }
    if (used_rows_ == most_rows) return rows.back();
    const pid_t id = rows.back().id + beyond_any_tid;
    add_name("thread_name", id, format("{}: {}", thread_name(), name));
    return rows_[used_rows_++] = {id, name};
  }

  void add_name(const char* what, pid_t thread, std::string_view name) {
    add(format(R"({{"name":"{}","ph":"M","pid":{},"tid":{},"args":{{"name":{}}}}})", what, process_,
               thread, escaped(name)));
  }

  void add(std::string_view event) {
    std::array<char, 512> line{',', '\n'};
    const std::size_t size = 2 + event.copy(line.data() + 2, line.size() - 2);
    if (next_ + static_cast<off_t>(size) > end_) {
      next_ = append_page();
      end_ = next_ + page_bytes - 1;
    }
    write_at(next_, {line.data(), size});
    next_ += static_cast<off_t>(size);
  }

  Origin origin_;
  pid_t process_ = 0;
  std::array<Row, most_rows> rows_{};
  std::size_t used_rows_ = 0;
  off_t next_ = 0;
  off_t end_ = 0;
};

}  // namespace

const bool enabled = open_timeline();

void record(const char* name, Nanoseconds start) noexcept {
  if (!enabled || given_up.load(std::memory_order_relaxed)) return;
  const Nanoseconds end = now();
  const int callers_errno = errno;
  try {
    // Spans may come while the thread's other objects are being destroyed.
    static_assert(std::is_trivially_destructible_v<Track>);
    thread_local Track track;
    track.add_span(name, start, end);
  } catch (const std::exception& error) {
    give_up(error);
  }
  errno = callers_errno;
}

}  // namespace ringfeed::detail::trace

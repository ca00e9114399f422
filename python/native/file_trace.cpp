// Sees which files a cached call looks at. OpenCV and HDF5 raise no audit event, but like Python
// they go through the C library, so each library's imports from it are pointed here.
//
// Those calls may come from any thread, a signal's handler or the child of a vfork(). So they take
// no lock and allocate nothing: each writes one record to a ring, and only while a trace is open.
#include <fcntl.h>
#include <linux/magic.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <charconv>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <tuple>

#include "fingerprint.hpp"
#include "fork.hpp"
#include "imports.hpp"
#include "waiting.hpp"

namespace ringfeed::python {
namespace {

/// A number that changes whenever the file does.
using Stamp = std::uint64_t;
constexpr Stamp absent = 0;
constexpr Stamp not_a_file = 1;
constexpr Stamp too_fresh = 2;  // A further write in this clock tick would leave the stamp alone.

std::int64_t nanoseconds(timespec time) { return time.tv_sec * 1'000'000'000 + time.tv_nsec; }

timespec coarse_now() {
  timespec now{};
  clock_gettime(CLOCK_REALTIME_COARSE, &now);
  return now;
}

// `now` is from before the status was read. The device is left out, as a reboot may renumber it.
Stamp stamp_from(const struct stat& status, timespec now) {
  const std::int64_t age = nanoseconds(now) - nanoseconds(status.st_ctim);
  const std::int64_t tick = status.st_ctim.tv_nsec == 0 ? 2'000'000'000 : 1;
  if (age < tick && age > -2'000'000'000) return too_fresh;
  Stamp stamp = status.st_ino;
  for (const auto each :
       {status.st_size, nanoseconds(status.st_mtim), nanoseconds(status.st_ctim)}) {
    stamp = (stamp ^ static_cast<Stamp>(each)) * 0x9e37'79b9'7f4a'7c15;
    stamp ^= stamp >> 32U;
  }
  return stamp | 4U;
}

// A folder's contents count only under a path that ends in "/", and which folder it is under "/.".
Stamp stamp_of(const char* path) {
  const timespec now = coarse_now();
  struct stat status {};
  // A preloaded library may build stat() on a call that leads back here.
  if (syscall(SYS_newfstatat, AT_FDCWD, path, &status, 0) != 0) return absent;
  if (std::string_view(path).ends_with("/.")) return status.st_ino << 3U | 4U;
  if (!S_ISREG(status.st_mode) && !std::string_view(path).ends_with('/')) return not_a_file;
  return stamp_from(status, now);
}

// Those after `unknown` are recorded only for an InputTrace.
enum class Access : std::uint8_t {
  read,
  update,  // A file is opened to be read, and perhaps changed in place.
  write,
  list,
  follow,  // A link is resolved, so later paths do not show it.
  unknown,
  descriptor,  // A read from a file that is open.
  variable,
  program,
  pipe,  // Or anything else that leads to another process of this machine, or to a raw disk.
  network,
  fault,  // An error that may not come again, or a signal whose handler may raise.
  unpickled,
  error  // Python's code met an exception, or a server's refusal.
};
constexpr std::array access_names{"read",    "read",       "write",    "read",    "read",
                                  "unknown", "descriptor", "variable", "program", "pipe",
                                  "network", "fault",      "class",    "error"};

// Under `overlap`, samples take turns on one thread and make calls on others. A thread then says
// which sample it works for; zero is none. A thread_local could allocate on its first use.
using Sample = std::uintptr_t;
pthread_key_t sample_key;

Sample current_sample() { return reinterpret_cast<Sample>(pthread_getspecific(sample_key)); }

void trace_errors_here();

Sample work_for_sample(Sample sample) {
  const Sample before = current_sample();
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  pthread_setspecific(sample_key, reinterpret_cast<void*>(sample));
  if (sample != 0) trace_errors_here();
  return before;
}

// Whether a call of the sample `own` may be the cause of what `other` did.
bool may_be_for(Sample own, Sample other) { return own == 0 || other == 0 || own == other; }

/// Counts events, so that one sample need not answer for another's.
class Tally {
 public:
  void add() {
    all_.fetch_add(1, std::memory_order_relaxed);
    by_sample_[slot(current_sample())].fetch_add(1, std::memory_order_relaxed);
  }

  std::uint64_t seen_by(Sample sample) const {
    return sample == 0 ? all_.load() : by_sample_[0].load() + by_sample_[slot(sample)].load();
  }

 private:
  static constexpr std::size_t slots = 4096;
  static std::size_t slot(Sample sample) { return sample == 0 ? 0 : 1 + sample % (slots - 1); }

  std::atomic<std::uint64_t> all_;
  std::array<std::atomic<std::uint64_t>, slots> by_sample_;
};

struct Record {
  std::atomic<std::uint64_t> number;  // The record's number + 1, once it is complete.
  Stamp stamp;
  pthread_t thread;
  Sample sample;
  Access access;
  std::array<char, 1007> path;
};

constexpr std::size_t ring_size = 4096;
std::array<Record, ring_size> ring;
std::atomic<std::uint64_t> records_made{0};
Tally entropy_reads;
Tally fresh_seeds;
std::atomic<std::uint64_t> forks{0};
std::atomic<int> open_traces{0};
std::atomic<int> open_input_traces{0};
std::atomic<std::uint64_t> input_traces_begun{0};
std::atomic<bool> cleans_pages{false};  // Of the files that are opened under any trace.

// False if the path does not fit.
bool spell_path(std::span<char> room, int folder, std::string_view path, Access access) {
  std::size_t used = 0;
  if (folder != AT_FDCWD && !path.starts_with('/')) {
    std::array<char, 32> link{"/proc/self/fd/"};
    std::to_chars(link.data() + std::strlen(link.data()), &link.back(), folder);
    const ssize_t length = readlink(link.data(), room.data(), room.size() - 1);
    if (length <= 0) return false;
    used = static_cast<std::size_t>(length);
    room[used++] = '/';
  }
  if (used + path.size() + 3 > room.size()) return false;
  used += path.copy(&room[used], path.size());
  if (access == Access::list || access == Access::follow) room[used++] = '/';
  if (access == Access::follow) room[used++] = '.';
  room[used] = '\0';
  return true;
}

void record(int folder, const char* path, Access access, std::optional<Stamp> stamp = {}) {
  if (path == nullptr || *path == '\0') return;
  const std::uint64_t number = records_made.fetch_add(1, std::memory_order_relaxed);
  Record& record = ring[number % ring_size];
  const bool fits = spell_path(record.path, folder, path, access);
  record.thread = pthread_self();
  record.sample = current_sample();
  record.access = fits ? access : Access::unknown;
  if (fits) record.stamp = stamp ? *stamp : stamp_of(record.path.data());
  record.number.store(number + 1, std::memory_order_release);  // For the traces' acquires.
}

bool wants_inputs() { return open_input_traces.load(std::memory_order_relaxed) > 0; }

// Whether this thread has yet to record `what` for the latest InputTrace. A call may read one file
// a million times, and the ring is small.
bool is_news(std::uint64_t what) {
  static std::array<std::atomic<std::uint64_t>, 256> recent;
  std::uint64_t mark = what;
  for (const std::uint64_t each : {std::uint64_t{pthread_self()}, std::uint64_t{current_sample()},
                                   input_traces_begun.load()}) {
    mark = (mark ^ (mark >> 32U) ^ each) * 0x9e37'79b9'7f4a'7c15;
  }
  return recent[mark >> 56U].exchange(mark, std::memory_order_relaxed) != mark;
}

void record_event(Access access) {
  if (wants_inputs() && is_news(static_cast<std::uint64_t>(access)))
    record(AT_FDCWD, "-", access, absent);
}

void record_variable(const char* name) {
  if (wants_inputs() && name != nullptr && is_news(std::hash<std::string_view>()(name)))
    record(AT_FDCWD, name, Access::variable, absent);
}

void record_open_file(int descriptor, Stamp stamp) {
  std::array<char, 32> link{"/proc/self/fd/"};
  std::to_chars(link.data() + std::strlen(link.data()), &link.back(), descriptor);
  decltype(Record::path) path{};
  const bool is_named = readlink(link.data(), path.data(), path.size() - 1) > 0;
  record(AT_FDCWD, is_named ? path.data() : "-", is_named ? Access::descriptor : Access::unknown,
         stamp);
}

// A write through a map moves a file's times only if the page was clean. So once the dirty pages
// are written out, no later change can go unseen. The file must be one that the program has open:
// closing another descriptor would release the program's locks.
void clean_pages(int descriptor) {
  constexpr std::time_t longest_dirty = 600;  // Seconds. Linux writes a page out after 30.
  struct stat status {};
  struct statfs system {};
  if (syscall(SYS_fstat, descriptor, &status) != 0 || !S_ISREG(status.st_mode)) return;
  if (coarse_now().tv_sec - status.st_ctim.tv_sec > longest_dirty) return;
  if (fstatfs(descriptor, &system) == 0 && system.f_type == OVERLAYFS_SUPER_MAGIC) {
    fdatasync(descriptor);  // The quicker call does not reach the file underneath.
  } else {
    sync_file_range(
        descriptor, 0, 0,
        SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
  }
}

// Datagrams carry logs and metrics. A pair of sockets with no name mostly wakes an event loop.
void record_socket(int descriptor, bool counts_a_pair) {
  int type = 0;
  socklen_t size = sizeof type;
  if (getsockopt(descriptor, SOL_SOCKET, SO_TYPE, &type, &size) != 0 || type != SOCK_STREAM) return;
  sockaddr_storage peer{};
  size = sizeof peer;
  if (getpeername(descriptor, reinterpret_cast<sockaddr*>(&peer), &size) != 0) return;
  if (peer.ss_family != AF_UNIX) return record_event(Access::network);
  if (counts_a_pair || size > sizeof peer.ss_family) record_event(Access::pipe);
}

Access access_of_flags(int flags) {
  if ((flags & O_ACCMODE) == O_RDONLY) return Access::read;
  const bool is_new = (flags & (O_TRUNC | O_EXCL)) != 0;
  return (flags & O_ACCMODE) == O_WRONLY || is_new ? Access::write : Access::update;
}

// All the functions take only integers and pointers, which both ABIs pass in six registers.
using Arguments = std::array<void*, 6>;
using Function = void* (*)(void*, void*, void*, void*, void*, void*);

const char* text(void* argument) { return static_cast<const char*>(argument); }
int integer(void* argument) { return static_cast<int>(reinterpret_cast<std::intptr_t>(argument)); }

template <int path>
void note_look(const Arguments& given) {
  record(AT_FDCWD, text(given[path]), Access::read);
}

template <int folder>
void note_look_at(const Arguments& given) {
  record(integer(given[folder]), text(given[folder + 1]), Access::read);
}

void note_open(const Arguments& given) {
  record(AT_FDCWD, text(given[0]), access_of_flags(integer(given[1])));
}

void note_open_at(const Arguments& given) {
  record(integer(given[0]), text(given[1]), access_of_flags(integer(given[2])));
}

void note_fopen(const Arguments& given) {
  const std::string_view mode = text(given[1]);
  const Access reading = mode.find('+') == std::string_view::npos ? Access::read : Access::update;
  record(AT_FDCWD, text(given[0]), mode.starts_with('r') ? reading : Access::write);
}

void note_rename(const Arguments& given) {
  record(AT_FDCWD, text(given[0]), Access::read);
  record(AT_FDCWD, text(given[1]), Access::write);
}

void note_rename_at(const Arguments& given) {
  record(integer(given[0]), text(given[1]), Access::read);
  record(integer(given[2]), text(given[3]), Access::write);
}

void note_listing(const Arguments& given) { record(AT_FDCWD, text(given[0]), Access::list); }

void note_link_in(int folder, const char* path) {
  record(folder, path, Access::read);
  record(folder, path, Access::follow);
}

void note_link(const Arguments& given) { note_link_in(AT_FDCWD, text(given[0])); }
void note_link_at(const Arguments& given) { note_link_in(integer(given[0]), text(given[1])); }

void note_read(const Arguments& given) {
  if (!wants_inputs()) return;
  const int descriptor = integer(given[0]);
  const timespec now = coarse_now();
  struct stat status {};
  if (syscall(SYS_fstat, descriptor, &status) != 0) return;
  if (S_ISFIFO(status.st_mode) || S_ISBLK(status.st_mode)) return record_event(Access::pipe);
  if (S_ISSOCK(status.st_mode)) return record_socket(descriptor, true);
  if (!S_ISREG(status.st_mode)) return;
  if (const Stamp stamp = stamp_from(status, now); is_news(stamp ^ (status.st_ino << 8U))) {
    record_open_file(descriptor, stamp);
    if (stamp != too_fresh) clean_pages(descriptor);
  }
}

// These follow an open, as a file that is then mapped or buffered meets no other hook.
template <int flags>
void after_open(const Arguments& given, void* result) {
  if (access_of_flags(integer(given[flags])) != Access::write) clean_pages(integer(result));
}

void after_fopen(const Arguments& given, void* result) {
  if (result != nullptr && *text(given[1]) == 'r') clean_pages(fileno(static_cast<FILE*>(result)));
}

// A server that cannot be reached is an input too.
void after_connect(const Arguments& given, void* /*result*/) {
  int type = 0;
  socklen_t size = sizeof type;
  const bool is_stream =
      getsockopt(integer(given[0]), SOL_SOCKET, SO_TYPE, &type, &size) == 0 && type == SOCK_STREAM;
  const auto* const peer = static_cast<const sockaddr*>(given[1]);
  if (is_stream && peer != nullptr && peer->sa_family != AF_UNIX) record_event(Access::network);
}

void after_lookup(const Arguments& /*given*/, void* result) {
  if (integer(result) != 0) record_event(Access::network);
}

void note_nothing(const Arguments& /*given*/) {}

void note_talk(const Arguments& given) {
  if (wants_inputs() && integer(given[0]) > STDERR_FILENO) record_socket(integer(given[0]), false);
}

void note_variable(const Arguments& given) { record_variable(text(given[0])); }
void note_command(const Arguments& /*given*/) { record_event(Access::program); }

// Any argument of a program may be a file that it reads.
template <int argv>
void note_program(const Arguments& given) {
  record_event(Access::program);
  for (auto* each = static_cast<char**>(given[argv]); each != nullptr && *each != nullptr; ++each) {
    if (const Stamp stamp = stamp_of(*each); stamp > not_a_file) {
      record(AT_FDCWD, *each, Access::read, stamp);
    }
  }
}

void note_entropy(const Arguments& given) {
  constexpr int mersenne_seed_bytes =
      624 * 4;  // What Python's Random() asks for, and nothing else does.
  (integer(given[1]) == mersenne_seed_bytes ? fresh_seeds : entropy_reads).add();
}

struct Hook {
  std::string_view name;
  void (*note)(const Arguments&);
  void (*after)(const Arguments&,
                void* result) = nullptr;  // For an InputTrace, or if `cleans_pages`.
};

constexpr auto hooks = std::to_array<Hook>({
    {"open", note_open, after_open<1>},
    {"open64", note_open, after_open<1>},
    {"__open_2", note_open, after_open<1>},
    {"__open64_2", note_open, after_open<1>},
    {"openat", note_open_at, after_open<2>},
    {"openat64", note_open_at, after_open<2>},
    {"__openat_2", note_open_at, after_open<2>},
    {"__openat64_2", note_open_at, after_open<2>},
    {"fopen", note_fopen, after_fopen},
    {"fopen64", note_fopen, after_fopen},
    {"rename", note_rename},
    {"renameat", note_rename_at},
    {"renameat2", note_rename_at},
    {"stat", note_look<0>},
    {"stat64", note_look<0>},
    {"lstat", note_look<0>},
    {"lstat64", note_look<0>},
    {"__xstat", note_look<1>},
    {"__xstat64", note_look<1>},
    {"__lxstat", note_look<1>},
    {"__lxstat64", note_look<1>},
    {"fstatat", note_look_at<0>},
    {"fstatat64", note_look_at<0>},
    {"statx", note_look_at<0>},
    {"access", note_look<0>},
    {"opendir", note_listing},
    {"readlink", note_link},
    {"__readlink_chk", note_link},
    {"readlinkat", note_link_at},
    {"realpath", note_link},
    {"__realpath_chk", note_link},
    {"execv", note_program<1>},
    {"execve", note_program<1>},
    {"posix_spawn", note_program<4>},
    {"getrandom", note_entropy},
    {"posix_spawnp", note_program<4>},
    {"system", note_command},
    {"popen", note_command},
    {"execvp", note_command},
    {"getenv", note_variable},
    {"secure_getenv", note_variable},
    {"read", note_read},
    {"__read_chk", note_read},
    {"readv", note_read},
    {"pread", note_read},
    {"pread64", note_read},
    {"__pread_chk", note_read},
    {"__pread64_chk", note_read},
    {"preadv", note_read},
    {"preadv64", note_read},
    {"preadv2", note_read},
    {"preadv64v2", note_read},
    {"write", note_talk},
    {"writev", note_talk},
    {"send", note_talk},
    {"sendto", note_talk},
    {"sendmsg", note_talk},
    {"recv", note_talk},
    {"connect", note_nothing, after_connect},
    {"getaddrinfo", note_nothing, after_lookup},
});

std::array<Function, hooks.size()> originals;

void* call_noting_faults(std::size_t index, const Arguments& given) {
  const int before = std::exchange(errno, 0);
  void* const result = std::apply(originals[index], given);
  const int error = errno;
  constexpr std::array passing{EMFILE, ENFILE,    EIO,        ESTALE,
                               ENOMEM, ETIMEDOUT, ECONNRESET, ENOTCONN};
  if (std::ranges::find(passing, error) != passing.end()) record_event(Access::fault);
  if (hooks[index].after != nullptr) hooks[index].after(given, result);
  errno = error != 0 ? error : before;
  return result;
}

template <int number>
std::atomic<void (*)(int)> pythons_handler{nullptr};

template <int number>
void note_signal(int /*number*/) {
  const int error = errno;
  record_event(Access::fault);
  errno = error;
  pythons_handler<number>.load()(number);
}

// A bare `except:` turns Ctrl-C or a timer into a value. So note_signal() goes before the handler.
template <int number>
void watch_signal() {
  struct sigaction action {};
  if (sigaction(number, nullptr, &action) != 0) return;
  if ((action.sa_flags & (SA_SIGINFO | SA_NODEFER)) != 0) return;  // Not as Python sets its own.
  const auto handler = action.sa_handler;
  if (handler == SIG_DFL || handler == SIG_IGN || handler == note_signal<number>) return;
  // Another handler that comes later may call note_signal() in turn, and so is left alone.
  void (*first)(int) = nullptr;
  if (!pythons_handler<number>.compare_exchange_strong(first, handler) && first != handler) return;
  action.sa_handler = note_signal<number>;
  sigaction(number, &action, nullptr);
}

int note_audit_event(const char* event, PyObject* arguments, void* /*unused*/) {
  if (!wants_inputs() || std::strcmp(event, "pickle.find_class") != 0) return 0;
  const char* module = nullptr;
  const char* name = nullptr;
  if (PyArg_ParseTuple(arguments, "ss", &module, &name) == 0) {
    PyErr_Clear();
    return 0;
  }
  const std::string both = std::string(module) + ' ' + name;
  if (is_news(std::hash<std::string>()(both)))
    record(AT_FDCWD, both.c_str(), Access::unpickled, absent);
  return 0;
}

std::atomic<int> open_error_traces{0};
PyObject* is_an_error = nullptr;  // Called with a frame, and what was raised in or returned by it.

bool is_response(PyObject* value) {
  return value != nullptr && std::string_view(Py_TYPE(value)->tp_name).ends_with("Response");
}

int note_error(PyObject* /*unused*/, PyFrameObject* frame, int event, PyObject* argument) {
  if (open_error_traces.load(std::memory_order_relaxed) == 0) {
    PyEval_SetTrace(nullptr, nullptr);
    return 0;
  }
  if (event != PyTrace_EXCEPTION && (event != PyTrace_RETURN || !is_response(argument))) return 0;
  const nb::object verdict =
      nb::steal(PyObject_CallFunctionObjArgs(is_an_error, frame, argument, nullptr));
  if (verdict.is(Py_True)) record_event(Access::error);
  return verdict ? 0 : -1;
}

// A debugger's trace function stays. Any call may then have met an error.
void trace_errors_here() {
  if (open_error_traces.load(std::memory_order_relaxed) == 0) return;
  const Py_tracefunc present = PyThreadState_Get()->c_tracefunc;
  if (present == nullptr) {
    PyEval_SetTrace(note_error, nullptr);
  } else if (present != note_error) {
    record_event(Access::error);
  }
}

template <std::size_t index>
void* note_and_call(void* a, void* b, void* c, void* d, void* e, void* f) {
  if (open_traces.load(std::memory_order_relaxed) > 0) {
    const int error = errno;
    hooks[index].note({a, b, c, d, e, f});
    errno = error;
    const bool cleans =
        hooks[index].after != nullptr && cleans_pages.load(std::memory_order_relaxed);
    if (cleans || wants_inputs()) return call_noting_faults(index, {a, b, c, d, e, f});
  }
  return originals[index](a, b, c, d, e, f);
}

constexpr auto replacements = []<std::size_t... index>(std::index_sequence<index...>) {
  return std::array<Function, hooks.size()>{note_and_call<index>...};
}
(std::make_index_sequence<hooks.size()>());

// A Python that was built for an old C library, as conda's are, gets entropy through syscall().
// That takes one argument more than a Hook passes on.
long note_system_call(long number, void* a, void* b, void* c, void* d, void* e, void* f) {
  if (number == SYS_getrandom && open_traces.load(std::memory_order_relaxed) > 0) {
    note_entropy({a, b, c, d, e, f});
  }
  return syscall(number, a, b, c, d, e, f);
}

void* replacement_for(std::string_view name) {
  if (name == "syscall") return reinterpret_cast<void*>(note_system_call);
  const auto index =
      static_cast<std::size_t>(std::ranges::find(hooks, name, &Hook::name) - &hooks[0]);
  if (index == hooks.size()) return nullptr;
  if (originals[index] == nullptr) {
    originals[index] = reinterpret_cast<Function>(imported_function(hooks[index].name.data()));
  }
  return originals[index] == nullptr ? nullptr : reinterpret_cast<void*>(replacements[index]);
}

/// Returns libraries_loaded(), or zero if some library could not be hooked.
unsigned long long hook_libraries() {
  static std::atomic<unsigned long long> hooked{0};
  const unsigned long long loaded = libraries_loaded();
  if (hooked != loaded) {
    const auto lock = detail::lock_process_tables();
    if (!redirect_imports(replacement_for)) return 0;
    hooked = loaded;
  }
  return loaded;
}

void note_fork() {
  forks.fetch_add(1, std::memory_order_relaxed);
  record_event(Access::program);
}

void forget_traces() { open_traces = open_input_traces = open_error_traces = 0; }

nb::bytes path_in(const Record& record) {
  return nb::bytes(record.path.data(), strnlen(record.path.data(), record.path.size()));
}

/// Covers all the process's threads, as a call may hand its reading to another thread.
class FileTrace : boost::noncopyable {
 public:
  FileTrace() : libraries_(hook_libraries()) { ++open_traces; }
  ~FileTrace() { close(); }

  // Each file's (path, stamp beforehand, is written), or None if any may have been missed.
  nb::object finish() {
    nb::object files = finish_with_gaps();
    return has_gaps() ? nb::none() : files;
  }

  // Whether a library was loaded or a process forked, whose own files are not seen.
  bool has_gaps() const {
    return libraries_ != libraries_loaded() || forks_ != forks.load(std::memory_order_relaxed);
  }

  nb::object finish_with_gaps() {
    close();
    const std::uint64_t end = records_made.load(std::memory_order_relaxed);
    if (end - first_ > ring_size) return nb::none();
    nb::list files;
    for (std::uint64_t number = first_; number != end; ++number) {
      const Record& each = ring[number % ring_size];
      // The acquire pairs with the release in record(). An unfinished record is not the call's.
      if (each.number.load(std::memory_order_acquire) != number + 1) continue;
      if (!may_be_for(sample_, each.sample)) continue;
      if (each.access == Access::unknown) return nb::none();
      if (each.access > Access::unknown) continue;
      files.append(nb::make_tuple(path_in(each), each.stamp, each.access == Access::write));
    }
    const bool is_overrun = records_made.load(std::memory_order_relaxed) - first_ > ring_size;
    return is_overrun ? nb::none() : nb::object(files);
  }

  // The (record's number, path, stamp beforehand) of each opening for update. Call it before
  // finishing, which tells whether the ring was overrun.
  nb::list updates() const {
    nb::list files;
    const std::uint64_t end = records_made.load(std::memory_order_relaxed);
    for (std::uint64_t number = end - std::min(end - first_, ring_size); number != end; ++number) {
      const Record& each = ring[number % ring_size];
      // The acquire pairs with the release in record().
      if (each.number.load(std::memory_order_acquire) != number + 1) continue;
      if (each.access == Access::update)
        files.append(nb::make_tuple(number, path_in(each), each.stamp));
    }
    return files;
  }

  bool read_entropy() const { return entropy_reads.seen_by(sample_) != entropy_; }
  bool seeded_afresh() const { return fresh_seeds.seen_by(sample_) != seeds_; }

 private:
  void close() {
    if (std::exchange(process_, 0) == getpid()) --open_traces;
  }

  unsigned long long libraries_;
  pid_t process_ = getpid();
  Sample sample_ = current_sample();
  std::uint64_t first_ = records_made.load(std::memory_order_relaxed);
  std::uint64_t entropy_ = entropy_reads.seen_by(sample_);
  std::uint64_t seeds_ = fresh_seeds.seen_by(sample_);
  std::uint64_t forks_ = forks.load(std::memory_order_relaxed);
};

/// For a value that is to outlive the run: the files, and all else that a call takes from outside.
class InputTrace : boost::noncopyable {
 public:
  InputTrace() : libraries_(hook_libraries()) {
    if (input_traces_begun++ == 0 && PySys_AddAuditHook(note_audit_event, nullptr) != 0)
      PyErr_Clear();
    watch_signal<SIGINT>();
    watch_signal<SIGTERM>();
    watch_signal<SIGALRM>();
    ++open_input_traces;
    ++open_traces;
  }
  ~InputTrace() { close(); }

  // Each (kind, path or name, stamp, whether this thread or sample did it). "unknown" stands for
  // what is lost.
  nb::list finish() {
    close();
    nb::list inputs;
    const auto add = [&](Access access, std::string_view text, Stamp stamp, bool is_own) {
      inputs.append(nb::make_tuple(access_names.at(static_cast<std::size_t>(access)),
                                   nb::bytes(text.data(), text.size()), stamp, is_own));
    };
    const std::uint64_t end = records_made.load(std::memory_order_relaxed);
    for (std::uint64_t number = end - std::min(end - first_, ring_size); number != end; ++number) {
      const Record& each = ring[number % ring_size];
      // The acquire pairs with the release in record().
      if (each.number.load(std::memory_order_acquire) != number + 1) continue;
      if (!may_be_for(sample_, each.sample)) continue;
      const bool is_own =
          sample_ == 0 ? pthread_equal(each.thread, pthread_self()) != 0 : each.sample != 0;
      add(each.access, {each.path.data(), strnlen(each.path.data(), each.path.size())}, each.stamp,
          is_own);
    }
    if (libraries_ == 0 || records_made.load(std::memory_order_relaxed) - first_ > ring_size)
      add(Access::unknown, "", absent, true);
    return inputs;
  }

  /// Slows Python's code. `judge` is the same function each time.
  void trace_errors(nb::handle judge) {
    if (is_an_error == nullptr) is_an_error = judge.inc_ref().ptr();
    if (!std::exchange(traces_errors_, true)) ++open_error_traces;
    trace_errors_here();
  }

  /// If not, the call has waited for no other thread.
  bool has_slept() const { return sleeps() != sleeps_; }

 private:
  static long sleeps() {
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw;
  }

  void close() {
    if (std::exchange(process_, 0) != getpid()) return;
    if (traces_errors_) --open_error_traces;
    --open_input_traces;
    --open_traces;
  }

  unsigned long long libraries_;
  pid_t process_ = getpid();
  Sample sample_ = current_sample();
  long sleeps_ = sleeps();
  bool traces_errors_ = false;
  std::uint64_t first_ = records_made.load(std::memory_order_relaxed);
};

// (size, mtime, ctime) for each of the paths, which nulls separate. Zeros for a missing file.
nb::bytes sizes_and_times(const nb::bytes& paths) {
  std::vector<std::int64_t> rows;
  const std::string_view text(paths.c_str(), paths.size());
  {
    const WithoutGil others_run;
    for (std::size_t start = 0; start < text.size(); start += std::strlen(&text[start]) + 1) {
      struct stat status {};
      syscall(SYS_newfstatat, AT_FDCWD, &text[start], &status, 0);
      rows.insert(rows.end(),
                  {status.st_size, nanoseconds(status.st_mtim), nanoseconds(status.st_ctim)});
    }
  }
  return nb::bytes(rows.data(), rows.size() * sizeof rows[0]);
}

// The C library's, which has all that os.environ has and what native code has set.
std::optional<nb::bytes> variable(const nb::bytes& name) {
  const char* const value = std::getenv(name.c_str());
  return value == nullptr ? std::nullopt : std::optional(nb::bytes(value));
}

// An open trace sees this too, so a cached call depends on the files of the hits inside it.
Stamp traced_stamp_of(const char* path) {
  const Stamp stamp = stamp_of(path);
  if (open_traces.load(std::memory_order_relaxed) > 0) record(AT_FDCWD, path, Access::read, stamp);
  return stamp;
}

Stamp stamp_for_python(const nb::bytes& path) {
  const char* const text = path.c_str();
  const WithoutGil others_run;
  return traced_stamp_of(text);
}

// `listing` is a salt and then paths, with a null before each. The key is of the files' present
// stamps, unless `given` has others.
nb::bytes key_by_stamps(const nb::bytes& listing, const std::optional<std::vector<Stamp>>& given) {
  std::string text(listing.c_str(), listing.size());
  const auto append = [&](Stamp stamp) {
    text.append(reinterpret_cast<char*>(&stamp), sizeof stamp);
  };
  if (given) {
    std::ranges::for_each(*given, append);
  } else {
    const std::string_view paths(listing.c_str(), listing.size());
    const WithoutGil others_run;
    for (auto end = paths.find('\0'); end != std::string::npos; end = paths.find('\0', end + 1)) {
      append(traced_stamp_of(&paths[end + 1]));
    }
  }
  const std::string key = '#' + hash_text(text);
  return nb::bytes(key.data(), key.size());
}

}  // namespace

void bind_file_trace(nb::module_& module) {
  detail::at_fork<nullptr, note_fork, forget_traces>();
  if (pthread_key_create(&sample_key, nullptr) != 0) throw std::bad_alloc();
  module.def("work_for_sample", &work_for_sample, "sample"_a);
  module.def("note_fresh_seed", [] { fresh_seeds.add(); });
  module.attr("NOT_A_FILE") = not_a_file;
  module.attr("TOO_FRESH") = too_fresh;
  module.def("stamp_of", &stamp_for_python, "path"_a);
  module.def("key_by_stamps", &key_by_stamps, "listing"_a, "stamps"_a = nb::none());
  module.def("sizes_and_times", &sizes_and_times, "paths"_a);
  module.def("clean_pages", &clean_pages, "descriptor"_a, nb::call_guard<WithoutGil>());
  module.def("clean_pages_on_opening", [] { cleans_pages = true; });
  module.def("variable", &variable, "name"_a);
  module.def(
      "note_variable", [](const nb::bytes& name) { record_variable(name.c_str()); }, "name"_a);
  module.def("libraries_loaded", &libraries_loaded);
  nb::class_<InputTrace>(module, "InputTrace")
      .def(nb::init<>())
      .def("finish", &InputTrace::finish,
           nb::sig("def finish(self) -> list[tuple[str, bytes, int, bool]]"))
      .def("trace_errors", &InputTrace::trace_errors, "judge"_a)
      .def("has_slept", &InputTrace::has_slept);
  nb::class_<FileTrace>(module, "FileTrace")
      .def(nb::init<>())
      .def("finish", &FileTrace::finish,
           nb::sig("def finish(self) -> list[tuple[bytes, int, bool]] | None"))
      .def("finish_with_gaps", &FileTrace::finish_with_gaps,
           nb::sig("def finish_with_gaps(self) -> list[tuple[bytes, int, bool]] | None"))
      .def("updates", &FileTrace::updates,
           nb::sig("def updates(self) -> list[tuple[int, bytes, int]]"))
      .def("has_gaps", &FileTrace::has_gaps)
      .def("read_entropy", &FileTrace::read_entropy)
      .def("seeded_afresh", &FileTrace::seeded_afresh);
}

}  // namespace ringfeed::python

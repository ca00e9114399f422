// What a loader's workers need of the system, and Python does not offer.
#include <fcntl.h>
#include <malloc.h>
#include <nanobind/stl/string.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "memory_budget.hpp"
#include "python.hpp"
#include "system.hpp"

namespace ringfeed::python {
namespace {

#ifdef SYS_pidfd_open
constexpr long pidfd_open_call = SYS_pidfd_open;
#else
constexpr long pidfd_open_call = 434;  // Headers from before Linux 5.3 lack the name.
#endif

void await_exit(pid_t pid) {
  pollfd process{
      .fd = static_cast<int>(syscall(pidfd_open_call, pid, 0)), .events = POLLIN, .revents = 0};
  if (process.fd >= 0) {
    while (poll(&process, 1, -1) < 0) {
    }
    return;
  }
  // Before Linux 5.3. Our parent changes at once, but may be a fork server.
  const pid_t parent = getppid();
  while (getppid() == parent && (kill(pid, 0) == 0 || errno != ESRCH)) usleep(100'000);
}

std::atomic<bool> is_shutting_down = false;

// What a worker's server imported stays frozen, as collecting it would triple the shutdown. Each
// library that uses nanobind, like Triton, would list those objects as leaks in Python's last step.
// So that step has no stderr. The C library's exit handlers come after, and have it back.
void note_shutdown() {
  is_shutting_down = true;
  static const int errors = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  if (errors < 0 || std::atexit([] { dup2(errors, STDERR_FILENO); }) != 0) return;
  Py_AtExit([] { dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDERR_FILENO); });
}

// It takes no GIL, so it works whatever the worker is stuck in. PR_SET_PDEATHSIG would also fire
// when the thread that started the worker ends.
void exit_after(pid_t pid) {
  std::thread([pid] {
    detail::enter_own_thread("ringfeed-watch");
    await_exit(pid);
    usleep(300'000);  // A worker that is not busy leaves in good order meanwhile.
    if (is_shutting_down) sleep(10);
    _exit(1);
  }).detach();
}

// Python has os.memfd_create only if it was built on a recent glibc, which conda's is not.
int memory_file(const char* name) {
  const int file = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (file < 0) detail::fail_system(errno, "start a worker");
  return file;
}

// os.environ knows nothing of what setenv() and os.putenv() have done.
nb::list environment_entries() {
  nb::list entries;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    entries.append(checked(PyUnicode_DecodeFSDefault(*entry)));
  }
  return entries;
}

// A batch's samples are freed all at once. By default glibc gives their pages back to the kernel,
// and the next batch faults each in again. The user's own settings come first.
void keep_freed_memory() {
#ifdef __GLIBC__
  for (const char* setting :
       {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"}) {
    if (std::getenv(setting) != nullptr) return;
  }
  mallopt(M_MMAP_THRESHOLD, 32 << 20);  // As high as glibc would take it by itself.
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
  keeps_freed_memory = true;
#endif
}

}  // namespace

void bind_workers(nb::module_& module) {
  module.def("exit_after", &exit_after, "pid"_a);
  module.def("note_shutdown", &note_shutdown);
  module.def("environment_entries", &environment_entries);
  module.def("keep_freed_memory", &keep_freed_memory);
  module.def("memory_file", &memory_file, "name"_a);
  module.def("local_ranks", &detail::local_ranks, "assumed"_a = 1, "root"_a = "");
  module.def("cpus_of_rank", &detail::cpus_of_rank, "ranks"_a, "root"_a = "");
  module.def("memory_limit", &detail::memory_limit, "root"_a = "");
  module.def("room_for_caches", &detail::room_for_caches, "root"_a = "");
  module.def("memory_available", &detail::memory_available, "root"_a = "");
}

}  // namespace ringfeed::python

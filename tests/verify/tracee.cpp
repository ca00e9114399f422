#include "verify/tracee.hpp"

#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstddef>

namespace test {
namespace {

// It is ignored by default, so a child that has been let go of passes its later cues.
constexpr int cue_signal = SIGURG;

long trace(int request, pid_t pid, std::uint64_t address = 0, std::uint64_t data = 0) {
  return ptrace(static_cast<__ptrace_request>(request), pid, address, data);
}

void set_debug_register(pid_t pid, std::size_t index, std::uint64_t value) {
  expect(trace(PTRACE_POKEUSER, pid, offsetof(user, u_debugreg) + 8 * index, value) == 0,
         "a hardware breakpoint can be set");
}

int await_stop(pid_t pid) {
  int status = 0;
  expect(waitpid(pid, &status, WUNTRACED) == pid && WIFSTOPPED(status), "the tracee stops");
  return WSTOPSIG(status);
}

}  // namespace

Tracee::Tracee(const std::function<void()>& body)
    : child_([&] {
        expect(trace(PTRACE_TRACEME, 0) == 0, "ptrace is allowed");
        cue();
        body();
      }) {
  await_stop(child_.pid());
}

// To the traced thread, as another thread could take a signal for the process, and ignore it.
void Tracee::cue() { syscall(SYS_tgkill, getpid(), getpid(), cue_signal); }

bool Tracee::proceed(int request) {
  trace(request, child_.pid());
  const int signal = await_stop(child_.pid());
  expect(signal == SIGTRAP || signal == cue_signal, "the tracee does not crash");
  return signal == SIGTRAP;
}

void Tracee::run_to_cue() { proceed(PTRACE_CONT); }
bool Tracee::step() { return proceed(PTRACE_SINGLESTEP); }

bool Tracee::run_to(std::uint64_t address, std::uint32_t visits) {
  set_debug_register(child_.pid(), 0, address);
  set_debug_register(child_.pid(), 7, 1);
  while (visits > 0 && proceed(PTRACE_CONT)) --visits;
  set_debug_register(child_.pid(), 7, 0);
  return visits == 0;
}

std::uint64_t Tracee::next_address() const {
  return static_cast<std::uint64_t>(trace(PTRACE_PEEKUSER, child_.pid(), offsetof(user, regs.rip)));
}

bool Tracee::next_is_system_call() const {
  return (trace(PTRACE_PEEKTEXT, child_.pid(), next_address()) & 0xffff) == 0x050f;
}

void Tracee::stop() {
  // To this thread. Were another to take the signal, this one could run on to its end meanwhile.
  syscall(SYS_tgkill, child_.pid(), child_.pid(), SIGSTOP);
  trace(PTRACE_DETACH, child_.pid());
  expect(await_stop(child_.pid()) == SIGSTOP, "the stop is taken");
}

int Tracee::resume_and_join() {
  child_.resume();
  return child_.join();
}

}  // namespace test

#include "support/process.hpp"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <fstream>
#include <stdexcept>
#include <utility>

namespace test {

Child::Child(const std::function<void()>& body) {
  std::fflush(nullptr);
  pid_ = fork();
  expect(pid_ >= 0, "fork");
  if (pid_ != 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    body();
    _exit(0);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "in a child: %s\n", error.what());
    _exit(1);
  }
}

Child::Child(Child&& other) noexcept : pid_(std::exchange(other.pid_, 0)) {}

Child::~Child() {
  if (pid_ != 0) kill();
}

int Child::join() {
  int status = 0;
  while (waitpid(pid_, &status, 0) < 0 && errno == EINTR) {
  }
  pid_ = 0;
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

void Child::kill() {
  ::kill(pid_, SIGKILL);
  join();
}

void Child::stop() const {
  ::kill(pid_, SIGSTOP);
  siginfo_t info{};
  waitid(P_PID, static_cast<id_t>(pid_), &info, WSTOPPED | WEXITED | WNOWAIT);
}

void Child::resume() const { ::kill(pid_, SIGCONT); }

Gate::Gate() { expect(pipe(pipe_.data()) == 0, "pipe"); }

Gate::~Gate() {
  for (const int end : pipe_) close(end);
}

void Gate::open() const { expect(write(pipe_[1], "", 1) == 1, "the gate opens"); }

void Gate::wait() const {
  pollfd readable{.fd = pipe_[0], .events = POLLIN, .revents = 0};
  char byte = 0;
  expect(poll(&readable, 1, 60'000) == 1 && read(pipe_[0], &byte, 1) == 1, "the gate is opened");
}

void expect(bool condition, std::string_view what) {
  if (!condition) throw std::runtime_error("expected that " + std::string(what));
}

void sleep_until_killed() {
  while (true) pause();
}

void await_sleep(pid_t id) {
  // Through task/, as qemu-user makes up a process's own stat file.
  const std::string path = "/proc/" + std::to_string(id) + "/task/" + std::to_string(id) + "/stat";
  for (int asleep = 0; asleep < 3; usleep(1000)) {
    std::string line;
    std::getline(std::ifstream(path), line);
    expect(!line.empty() && line[line.rfind(')') + 2] != 'Z', "the sleeper is alive");
    asleep = line[line.rfind(')') + 2] == 'S' ? asleep + 1 : 0;
  }
}

std::string unique_name() {
  static int count = 0;
  return "test-" + std::to_string(getpid()) + "-" + std::to_string(count++);
}

std::string path_of(const std::string& name) {
  const char* const directory = std::getenv("RINGFEED_DIR");
  return std::string(directory != nullptr ? directory : "/dev/shm") + "/ringfeed." + name;
}

}  // namespace test

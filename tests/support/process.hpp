#pragma once

#include <sys/types.h>

#include <array>
#include <functional>
#include <string>

namespace test {

/// A real child process. It exits with 0 if its body returns, and with 1 if that throws.
class Child {
 public:
  explicit Child(const std::function<void()>& body);
  Child(Child&& other) noexcept;
  ~Child();

  pid_t pid() const { return pid_; }
  /// Its exit status, or minus the signal that ended it.
  int join();
  /// SIGKILL; returns once it is dead.
  void kill();
  /// SIGSTOP; returns once it has stopped.
  void stop() const;
  void resume() const;

 private:
  pid_t pid_;
};

/// Lets one process or thread wait for another to get somewhere.
class Gate {
 public:
  Gate();
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate();

  void open() const;
  /// Takes one opening. Throws if none comes in a minute.
  void wait() const;

 private:
  std::array<int, 2> pipe_{};
};

/// For children, whose doctest assertions no one would see.
void expect(bool condition, std::string_view what);

[[noreturn]] void sleep_until_killed();

/// Waits until a process or thread is blocked in the kernel.
void await_sleep(pid_t id);

/// A channel name that no other test run uses.
std::string unique_name();
std::string path_of(const std::string& name);

}  // namespace test

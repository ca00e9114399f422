#pragma once

#include <cstdint>
#include <functional>

#include "support/process.hpp"

namespace test {

/// A child under ptrace, on x86-64. It is stopped between calls, at first before its body.
class Tracee {
 public:
  explicit Tracee(const std::function<void()>& body);

  /// For the child: stops until the tracer moves it on.
  static void cue();

  void run_to_cue();
  // These two return false if a cue came first.
  bool step();
  /// Runs at full speed until it is about to execute `address` for the `visits`th time.
  bool run_to(std::uint64_t address, std::uint32_t visits);

  std::uint64_t next_address() const;
  bool next_is_system_call() const;

  void kill() { child_.kill(); }
  /// Lets go of it with a SIGSTOP, which it takes before any other instruction.
  void stop();
  /// Continues it after stop(), and returns its exit status.
  int resume_and_join();

 private:
  bool proceed(int request);

  Child child_;
};

}  // namespace test

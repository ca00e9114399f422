// Ways for a child to make its own surroundings worse.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <functional>
#include <string>

namespace test {

/// Has the current case reported as skipped, unless it fails. The caller then leaves it.
void skip(const std::string& why);

/// Runs `body` in a child that sees a tmpfs of `size` ("1m") as /dev/shm, and checks its exit.
/// Where the system allows no mount namespace, it says so and skips.
void with_small_shm(const std::string& size, const std::function<void()>& body);

/// For such a body: fills its /dev/shm with a file called filler.
void fill_shm();

/// Makes a system call fail with `error` in this process: always, or if its `argument` (counted
/// from 0) has any of `bits`.
void refuse_system_call(long number, int error, unsigned argument = 0, std::uint32_t bits = 0);

/// If refuse_system_call() cannot work here, says that the test is skipped.
bool lacks_seccomp();

void pin_to_one_cpu();

/// Whether this runs under qemu-user, which has no seccomp and keeps threads of its own.
inline bool emulated() { return std::getenv("RINGFEED_TEST_EMULATED") != nullptr; }

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool sanitized = true;
#else
inline constexpr bool sanitized = false;
#endif

}  // namespace test

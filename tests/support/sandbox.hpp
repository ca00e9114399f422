// Ways for a child to make its own surroundings worse.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace test {

/// Runs `body` in a child that sees a tmpfs of `size` ("1m") as /dev/shm, and checks its exit.
/// Where the system allows no mount namespace, it says so and skips.
void with_small_shm(const std::string& size, const std::function<void()>& body);

/// Makes a system call fail with `error` in this process: always, or if its `argument` (counted
/// from 0) has any of `bits`.
void refuse_system_call(long number, int error, unsigned argument = 0, std::uint32_t bits = 0);

void pin_to_one_cpu();

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool sanitized = true;
#else
inline constexpr bool sanitized = false;
#endif

}  // namespace test

#include "support/sandbox.hpp"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <cstddef>
#include <fstream>
#include <vector>

#include <doctest/doctest.h>

#include "support/process.hpp"

namespace test {
namespace {

bool enter_mount_namespace() {
  if (unshare(CLONE_NEWNS) == 0) return true;
  const std::string user = std::to_string(getuid());
  const std::string group = std::to_string(getgid());
  if (unshare(CLONE_NEWUSER | CLONE_NEWNS) != 0) return false;
  std::ofstream("/proc/self/setgroups") << "deny";
  std::ofstream("/proc/self/uid_map") << "0 " + user + " 1";
  std::ofstream("/proc/self/gid_map") << "0 " + group + " 1";
  return true;
}

}  // namespace

void with_small_shm(const std::string& size, const std::function<void()>& body) {
  constexpr int not_allowed = 77;
  const int status = Child([&] {
                       if (!enter_mount_namespace() ||
                           mount("none", "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0 ||
                           mount("tmpfs", "/dev/shm", "tmpfs", 0, ("size=" + size).c_str()) != 0) {
                         _exit(not_allowed);
                       }
                       unsetenv("RINGFEED_DIR");
                       body();
                     }).join();
  if (status == not_allowed) {
    skip("this system does not let the test mount a small tmpfs");
  } else {
    CHECK(status == 0);
  }
}

void fill_shm() {
  std::ofstream filler("/dev/shm/filler");
  while (filler << std::string(4096, 'x') << std::flush) {
  }
}

void refuse_system_call(long number, int error, unsigned argument, std::uint32_t bits) {
  const auto argument_offset =
      static_cast<std::uint32_t>(offsetof(seccomp_data, args) + 8UL * argument);
  const std::uint8_t if_no_bits = bits == 0 ? 0 : 1;
  std::vector<sock_filter> filter{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, static_cast<std::uint32_t>(number), 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, argument_offset),
      BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, bits, 0, if_no_bits),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | static_cast<std::uint32_t>(error)),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
  const sock_fprog program{static_cast<unsigned short>(filter.size()), filter.data()};
  expect(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
             prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0,
         "a seccomp filter can be set");
}

bool lacks_seccomp() {
  if (emulated()) skip("the emulator has no seccomp");
  return emulated();
}

void pin_to_one_cpu() {
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(static_cast<std::size_t>(sched_getcpu()), &one);
  expect(sched_setaffinity(0, sizeof one, &one) == 0, "the process can be pinned");
}

}  // namespace test

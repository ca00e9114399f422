// Counts allocations and system calls for each dataset, once a channel is warm.
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <atomic>
#include <map>

#include "cpu_pin.hpp"
#include "device/drains.hpp"
#include "support/sandbox.hpp"

namespace {

std::atomic<std::size_t> allocations{0};

}  // namespace

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
// Operator new comes here too, so this sees every allocation in the process.
// NOLINTBEGIN
extern "C" {
void* __libc_malloc(std::size_t size);
void* __libc_memalign(std::size_t alignment, std::size_t size);

void* malloc(std::size_t size) {
  ++allocations;
  return __libc_malloc(size);
}

void* aligned_alloc(std::size_t alignment, std::size_t size) {
  ++allocations;
  return __libc_memalign(alignment, size);
}
}
// NOLINTEND
#endif

namespace {

constexpr int datasets = 5000;

void skip_if_sanitized() {
  if (!sanitized) return;
  std::puts("skipped: a sanitizer allocates and makes system calls of its own");
  std::exit(77);
}

/// One large tensor, one small, and a dict around them: copied in and filled in place by turns.
class Stream {
 public:
  explicit Stream(const std::string& handle) : sender_(handle) {}

  Status send(Timeout timeout) {
    if (++calls_ % 2 == 0)
      return sender_.send({{"image", bytes_view(image_)}, {"label", bytes_view(label_)}}, timeout);
    auto batch =
        sender_.reserve({{"image", bytes_spec(image_.size())}, {"label", bytes_spec(8)}}, timeout);
    return batch ? batch->commit(timeout) : Status::full;
  }

 private:
  Sender sender_;
  Buffer image_ = Buffer(32 * kib);
  Buffer label_ = Buffer(8);
  int calls_ = 0;
};

/// Marks the start of what count_system_calls() counts, and then the end, where the child is
/// killed.
void mark() { syscall(SYS_getppid); }

/// Traces `body` in a child, and returns how often it made each system call between its two marks.
std::map<std::uint64_t, int> count_system_calls(const std::function<void()>& body) {
  constexpr int not_allowed = 77;
  const Child child([&] {
    if (ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) != 0) _exit(not_allowed);
    raise(SIGSTOP);
    body();
  });
  int status = 0;
  waitpid(child.pid(), &status, 0);
  if (WIFEXITED(status)) {
    std::puts("skipped: this system does not allow ptrace");
    std::exit(not_allowed);
  }
  ptrace(PTRACE_SETOPTIONS, child.pid(), nullptr, PTRACE_O_TRACESYSGOOD);
  std::map<std::uint64_t, int> counts;
  for (int marks = 0; marks < 2;) {
    ptrace(PTRACE_SYSCALL, child.pid(), nullptr, nullptr);
    waitpid(child.pid(), &status, 0);
    REQUIRE(WIFSTOPPED(status));
    __ptrace_syscall_info call{};
    ptrace(PTRACE_GET_SYSCALL_INFO, child.pid(), sizeof call, &call);
    if (call.op != PTRACE_SYSCALL_INFO_ENTRY) continue;
    if (call.entry.nr == SYS_getppid) {
      ++marks;
    } else if (marks == 1) {
      ++counts[call.entry.nr];
    }
  }
  return counts;
}

/// Runs `step` until warm, and then for real. It may allocate nothing, and its only system call may
/// be the look at the other side's lock, which goes by the clock and not by datasets.
template <class MakeStep>
void check_steady(MakeStep make_step) {
  const auto start = std::chrono::steady_clock::now();
  auto counts = count_system_calls([&] {
    auto step = make_step();
    for (int count = 0; count < datasets; ++count) step();
    const std::size_t before = allocations;
    mark();
    for (int count = 0; count < datasets; ++count) step();
    expect(allocations == before, "nothing is allocated");
    mark();
  });
  const auto ticks = (std::chrono::steady_clock::now() - start) / 80ms + 1;
  CHECK(counts[SYS_fcntl] <= 2 * ticks);
  counts.erase(SYS_fcntl);
  for (const auto& count : counts)
    FAIL_CHECK("system call ", count.first, " was made ", count.second, " times");
}

// It has room for four blocks, two of them waiting. Holding two until two more wait makes all of
// them exist, so that no timing can make the lane grow later.
Receiver warm_receiver(const std::string& name) {
  Receiver receiver(name, {.senders = 1, .capacity = 128 * kib});
  const std::array held{receive(receiver), receive(receiver)};
  while (receiver.size() < 2) usleep(100);
  return receiver;
}

// Yielding would be a system call, so the two sides poll, and need a CPU each.
bool has_two_cpus() {
  const bool has = detail::allowed_cpus().size() >= 2;
  if (!has) test::skip("it needs two CPUs");
  return has;
}

}  // namespace

TEST_CASE("the counting works") {
  skip_if_sanitized();
  const std::size_t before = allocations;
  const std::string allocated(100, 'x');
  CHECK(allocations > before);
  auto counts = count_system_calls([] {
    mark();
    for (int count = 0; count < 3; ++count) syscall(SYS_getuid);
    mark();
  });
  CHECK(counts[SYS_getuid] == 3);
}

TEST_CASE("blocking calls that need not wait allocate nothing and make no system call") {
  check_steady([] {
    auto receiver = std::make_unique<Receiver>("");
    Stream stream(receiver->handle());
    return [receiver = std::move(receiver), stream = std::move(stream), dataset = Dataset(),
            previous = Dataset()]() mutable {
      if (stream.send(forever) != Status::ok || receiver->receive(dataset) != Status::ok) _exit(1);
      std::swap(dataset, previous);
    };
  });
}

TEST_CASE("nor does a sender whose receiver is another process") {
  if (!has_two_cpus()) return;
  const std::string name = unique_name();
  const Child peer([&] {
    Receiver receiver = warm_receiver(name);
    Dataset dataset;
    while (true) static_cast<void>(receiver.receive(dataset, no_wait));
  });
  check_steady([&] {
    return [stream = Stream(name)]() mutable {
      while (stream.send(no_wait) != Status::ok) {
      }
    };
  });
  unlink(path_of(name).c_str());
}

TEST_CASE("nor does a receiver whose sender is another process") {
  if (!has_two_cpus()) return;
  const std::string name = unique_name();
  const Child peer([&] {
    for (Stream stream(name);;) stream.send(no_wait);
  });
  check_steady([&] {
    return [receiver = warm_receiver(name), dataset = Dataset()]() mutable {
      while (receiver.receive(dataset, no_wait) != Status::ok) {
      }
    };
  });
  unlink(path_of(name).c_str());
}

TEST_CASE("a drain allocates nothing either, whether datasets are sliced or not") {
  for (const std::size_t capacity : {64 * kib, 72 * kib}) {
    Drain drain("", open_device("host"), {.capacity = capacity});
    Stream stream(drain.handle());
    DeviceDataset dataset;
    // How many blocks the stream needs is up to timing, so one may come late. None comes regularly.
    std::size_t fewest = ~std::size_t{0};
    bool all_arrived = true;
    for (int round = 0; round < 5; ++round) {
      const std::size_t before = allocations;
      for (int count = 0; count < 500; ++count) {
        all_arrived &=
            stream.send(patience) == Status::ok && drain.receive(dataset, patience) == Status::ok;
      }
      fewest = std::min(fewest, allocations - before);
    }
    CHECK(fewest == 0);
    CHECK(all_arrived);
  }
}

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <filesystem>
#include <fstream>

#include "memory_budget.hpp"
#include "ring/rings.hpp"
#include "support/sandbox.hpp"

namespace {

template <class Action>
void expect_no_room(Action action) {
  expect(fails(Errc::out_of_shared_memory, "--shm-size", action), "the remedy is named");
}

void set_limit(int resource, rlim_t most) {
  rlimit limit{};
  getrlimit(resource, &limit);
  limit.rlim_cur = std::min(most, limit.rlim_max);
  setrlimit(resource, &limit);
}

}  // namespace

TEST_CASE("a full /dev/shm is an error at each step, and nothing committed is lost") {
  with_small_shm("8m", [] {
    Reader reader("first", {.capacity = 64 * mib});
    Writer writer("first");
    put(writer, mib, 1);
    fill_shm();
    expect_no_room([] { return Reader("second"); });
    expect_no_room([] { return Writer("first"); });
    expect_no_room([&] { return writer.reserve(mib); });
    put(writer, 100, 2);
    expect(got(reader, mib, 1) && got(reader, 100, 2), "what was committed arrives");
    put(writer, mib, 3);  // In the block that came back.
    expect(got(reader, mib, 3), "sending goes on");
    put(writer, 100 * kib, 4);  // In the room made by freeing it.
    expect(got(reader, 100 * kib, 4), "idle blocks give way");
    expect(!std::filesystem::exists("/dev/shm/ringfeed.second"), "no half-made channel is left");
  });
}

TEST_CASE("an unnamed channel is not bound by /dev/shm") {
  with_small_shm("1m", [] {
    Reader reader("");
    Writer writer(reader.handle());
    put(writer, 38 * mib, 1);
    expect(got(reader, 38 * mib, 1), "it arrives");
  });
}

TEST_CASE("the default capacity follows the directory and the ranks") {
  with_small_shm("64m", [] {
    const auto capacity = [] {
      const Reader reader("sized", {.senders = 2});
      return segment_of("sized")->geometry().capacity;
    };
    unsetenv("LOCAL_WORLD_SIZE");
    expect(capacity() == 24 * mib, "two lanes share three quarters");
    setenv("LOCAL_WORLD_SIZE", "4", 1);
    expect(capacity() == 6 * mib, "four ranks share that");
  });
}

TEST_CASE("the memory limit is the tightest of the cgroup and its ancestors") {
  namespace fs = std::filesystem;
  const fs::path root = fs::temp_directory_path() / unique_name();
  const auto write = [&](const char* path, const char* text) {
    fs::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  };
  write("proc/self/cgroup", "0::/jobs/mine\n");
  write("sys/fs/cgroup/jobs/mine/memory.max", "max\n");
  write("sys/fs/cgroup/jobs/memory.max", "3000000\n");
  write("sys/fs/cgroup/memory.max", "5000000\n");
  CHECK(detail::memory_limit(root) == 3'000'000);
  write("proc/self/cgroup", "5:cpu:/other\n4:memory:/not/seen/in/a/container\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "2000000\n");
  CHECK(detail::memory_limit(root) == 2'000'000);
  fs::remove_all(root);
}

TEST_CASE("a file size limit is an error, not SIGXFSZ") {
  CHECK(Child([] {
          Reader reader("");
          Writer writer(reader.handle());
          set_limit(RLIMIT_FSIZE, mib);
          expect(
              fails(Errc::out_of_shared_memory, "ulimit -f", [&] { return writer.reserve(mib); }),
              "the remedy is named");
        }).join() == 0);
}

TEST_CASE("running out of descriptors is an error that names the remedy") {
  CHECK(Child([] {
          const Reader reader("");
          // A sanitizer needs descriptors the first time that it checks an Error's type.
          expect(caught<Error>([] { Writer("/"); }).code() == Errc::bad_name, "it is not a name");
          set_limit(RLIMIT_NOFILE, 32);
          std::vector<Writer> writers;
          std::optional<Error> error;
          try {
            while (true) writers.emplace_back(reader.handle());
          } catch (const Error& thrown) {
            writers.clear();  // A sanitizer needs a descriptor to check the next line.
            error = thrown;
          }
          expect(std::string_view(error->what()).ends_with("`ulimit -n`"), error->what());
        }).join() == 0);
}

TEST_CASE("a record that cannot be mapped stays until it can") {
  if (sanitized || emulated()) {
    test::skip("a sanitizer or an emulator cannot run with its address space limited");
    return;
  }
  CHECK(Child([] {
          Reader reader("");
          Child([&] {
            Writer writer(reader.handle());
            put(writer, 16 * mib, 1);
          }).join();
          reader.peek(no_wait);
          reader.pop();
          std::size_t pages = 0;
          std::ifstream("/proc/self/statm") >> pages;
          set_limit(RLIMIT_AS, pages * detail::page_size() + 4 * mib);
          expect(fails(Errc::system, "ulimit -v", [&] { next(reader); }), "the remedy is named");
          set_limit(RLIMIT_AS, RLIM_INFINITY);
          expect(got(reader, 16 * mib, 1), "it is still there");
        }).join() == 0);
}

TEST_CASE("a kernel that cannot pre-fault still works") {
  if (lacks_seccomp()) return;
  CHECK(Child([] {
          refuse_system_call(SYS_madvise, EINVAL, 2, 2);  // 22 and 23, but not MADV_DONTDUMP.
          Reader reader("");
          Writer writer(reader.handle());
          put(writer, 3 * mib, 1);
          expect(got(reader, 3 * mib, 1), "it arrives");
        }).join() == 0);
}

#include <fcntl.h>
#include <sys/syscall.h>

#include <filesystem>
#include <fstream>
#include <thread>

#include "ring/rings.hpp"
#include "support/sandbox.hpp"

namespace fs = std::filesystem;

TEST_CASE("either side may start first") {
  const std::string name = unique_name();
  Child early([&] {
    Writer writer(name);
    put(writer, 10, 1);
  });
  await_sleep(early.pid());
  Reader reader(name);
  CHECK(got(reader, 10, 1));
  CHECK(early.join() == 0);
  CHECK_FAILS(no_channel, "does not exist; start a receiver",
              Writer(unique_name(), {.timeout = 10ms}));
}

TEST_CASE("the last party to leave removes the name") {
  const std::string name = unique_name();
  std::optional<Reader> reader(std::in_place, name);
  std::optional<Writer> writer(std::in_place, name);
  SUBCASE("the receiver") {
    writer.reset();
    CHECK(fs::exists(path_of(name)));
    reader.reset();
  }
  SUBCASE("a sender") {
    reader.reset();
    CHECK(fs::exists(path_of(name)));
    writer.reset();
  }
  CHECK_FALSE(fs::exists(path_of(name)));
}

TEST_CASE("a stale name blocks no one, and no sender joins it") {
  const std::string name = unique_name();
  CHECK(Child([&] {
          const Reader reader(name);
          Writer writer(name);
          put(writer, 10, 1);
          raise(SIGKILL);
        }).join() == -SIGKILL);
  CHECK_FAILS(no_channel, "has lost its receiver", Writer(name, {.timeout = no_wait}));
  Child early([&] {
    Writer writer(name);
    put(writer, 10, 2);
  });
  await_sleep(early.pid());
  Reader reader(name);
  CHECK(got(reader, 10, 2));
  CHECK(early.join() == 0);
}

TEST_CASE("a name is free again when its receiver closes, whoever is still there") {
  const std::string name = unique_name();
  std::optional<Reader> first(std::in_place, name);
  std::optional<Writer> old_writer(std::in_place, name);
  put(*old_writer, mib, 1);
  const ring::Lease kept = keep(*first);
  first.reset();

  Reader second(name);
  CHECK_FAILS(receiver_gone, "has closed", old_writer->write({}));
  old_writer.reset();
  Writer writer(name, {.timeout = no_wait});
  put(writer, mib, 2);
  CHECK(got(second, mib, 2));
  CHECK(is_pattern(kept.bytes(), mib, 1));
}

TEST_CASE("of receivers that race for a name, exactly one gets it") {
  for (int round = 0; round < 30; ++round) {
    const std::string name = unique_name();
    Child([&] {
      const Reader stale(name);
      _exit(0);
    }).join();
    std::array<std::optional<Reader>, 4> readers;
    std::atomic<int> refused{0};
    {
      std::vector<std::jthread> racers;
      racers.reserve(readers.size());
      for (auto& reader : readers) {
        racers.emplace_back([&] {
          try {
            reader.emplace(name);
          } catch (const Error& error) {
            refused += error.code() == Errc::seat_taken ? 1 : 0;
          }
        });
      }
    }
    REQUIRE(refused == 3);
  }
}

TEST_CASE("a taken seat, a taken lane and too many senders are told apart") {
  const std::string name = unique_name();
  const Reader reader(name, {.senders = 2});
  CHECK_FAILS(seat_taken, "process " + std::to_string(getpid()), Reader(name));
  const Writer second(name, {.lane = 1});
  CHECK_FAILS(lane_taken, "lane 1", Writer(name, {.lane = 1}));
  CHECK_FAILS(too_many_senders, "has no lane 2", Writer(name, {.lane = 2}));
  const Writer first(name);
  CHECK(first.lane() == 0);
  CHECK_FAILS(too_many_senders, "all 2 lanes", Writer(name));
  CHECK(fs::exists(path_of(name)));
}

TEST_CASE("a bad name is refused, and printed as text") {
  for (const std::string& name :
       {std::string("a/b"), std::string("../up"), std::string("/train"), std::string("a\0b", 3),
        std::string("\xff"), std::string(201, 'n')}) {
    CHECK_FAILS(bad_name, "cannot name a channel", Reader(name));
    CHECK_FAILS(bad_name, "cannot name a channel", Writer(name));
  }
  CHECK_FAILS(bad_name, "\"\\x1b[2J\"", Reader("\x1b[2J"));
  CHECK_FAILS(bad_name, "needs the channel's name", Writer(""));
  const std::string odd = unique_name() +
                          " donn\xc3\xa9"
                          "es {0}.";
  CHECK(Reader(odd).handle() == odd);
}

TEST_CASE("only the owner may open a channel, unless the mode says otherwise") {
  using fs::perms;
  const std::string name = unique_name();
  const auto mode_with = [&](const ring::Options& options) {
    const Reader reader(name, options);
    return fs::status(path_of(name)).permissions();
  };
  CHECK(mode_with({}) == static_cast<perms>(0600));
  CHECK(mode_with({.mode = 0666}) == static_cast<perms>(0666));
}

TEST_CASE("a file that is not a segment is refused and left alone") {
  const std::string name = unique_name();
  const char* words = "not a ringfeed segment";
  SUBCASE("text") { std::ofstream(path_of(name)) << "someone else's file"; }
  SUBCASE("empty") { std::ofstream{path_of(name)}; }
  SUBCASE("a pipe") { mkfifo(path_of(name).c_str(), 0600); }
  SUBCASE("a link") {
    fs::create_symlink("nowhere", path_of(name));
    words = "not a plain file";
  }
  CHECK_FAILS(not_a_segment, words, Reader(name));
  CHECK_FAILS(not_a_segment, words, Writer(name));
  CHECK(fs::remove(path_of(name)));
}

TEST_CASE("a handle works in a process that inherited nothing") {
  Reader reader("");
  const std::string handle = reader.handle();
  Child stranger([&] {
    for (int fd = 3; fd < 100; ++fd) close(fd);
    // Another file now has the number that the handle names.
    for (int count = 0; count < 30; ++count) open("/proc/self/exe", O_RDONLY);
    Writer writer(handle);
    put(writer, mib, 1);
  });
  CHECK(stranger.join() == 0);
  CHECK(got(reader, mib, 1));
}

TEST_CASE("a handle whose receiver has gone never leads to another channel") {
  const std::string handle = Reader("").handle();
  const Reader other("");
  CHECK_FAILS(receiver_gone, "is gone", Writer(handle));
  CHECK_FAILS(receiver_gone, "are gone", Reader(handle));
}

TEST_CASE("RINGFEED_DIR chooses the directory, with O_TMPFILE or without") {
  for (const bool has_tmpfile : {true, false}) {
    if (!has_tmpfile && lacks_seccomp()) return;
    const fs::path directory = fs::temp_directory_path() / unique_name();
    CHECK(Child([&] {
            setenv("RINGFEED_DIR", directory.c_str(), 1);
            expect(fails(Errc::system, "RINGFEED_DIR", [] { return Reader("here"); }),
                   "it is missing");
            fs::create_directory(directory);
            if (!has_tmpfile)
              refuse_system_call(SYS_openat, EOPNOTSUPP, 2, O_TMPFILE & ~O_DIRECTORY);
            Reader reader("here");
            Writer writer("here");
            put(writer, mib, 1);
            expect(got(reader, mib, 1) && fs::exists(directory / "ringfeed.here"), "it is used");
          }).join() == 0);
    CHECK(fs::is_empty(directory));
    fs::remove_all(directory);
  }
}

#pragma once

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>

#include "trial.hpp"

namespace bench {

/// iceoryx's daemon, with just the chunks that one trial needs.
class Roudi {
 public:
  explicit Roudi(const Trial& trial) {
    std::array<int, 2> ends{};
    require(pipe(ends.data()) == 0 && (pid_ = fork()) >= 0, "cannot start iox-roudi");
    if (pid_ == 0) become_daemon(trial, ends[1]);
    close(ends[1]);
    output_ = fdopen(ends[0], "r");
    for (std::array<char, 256> line{}; std::fgets(line.data(), line.size(), output_) != nullptr;) {
      if (std::string_view(line.data()).find("ready for clients") != std::string_view::npos) return;
    }
    stop();
    fail("iox-roudi did not start; install it, or stop the one that is running");
  }
  Roudi(const Roudi&) = delete;
  Roudi& operator=(const Roudi&) = delete;
  ~Roudi() { stop(); }

 private:
  [[noreturn]] static void become_daemon(const Trial& trial, int output) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    const int config = memfd_create("roudi.toml", 0);
    // Besides those that wait: one being read, and for each sender one being written and its last.
    dprintf(config,
            "[general]\nversion = 1\n[[segment]]\n[[segment.mempool]]\nsize = %zu\ncount = %zu\n",
            trial.size + 64, trial.depth + 1 + 2 * trial.senders);
    const std::string path = "/proc/self/fd/" + std::to_string(config);
    execlp("iox-roudi", "iox-roudi", "--config-file", path.c_str(), "--monitoring-mode", "off",
           nullptr);
    _exit(1);
  }

  void stop() {
    kill(pid_, SIGTERM);
    while (std::fgetc(output_) != EOF) {
    }
    std::fclose(output_);
    waitpid(pid_, nullptr, 0);
  }

  pid_t pid_ = 0;
  std::FILE* output_ = nullptr;
};

}  // namespace bench

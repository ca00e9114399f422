#include "progress.hpp"

#include <unistd.h>

#include <cstdio>
#include <utility>

#include "system.hpp"
#include "terminal.hpp"

namespace ringfeed::tools {

Progress::Progress(const char* verb, std::optional<std::size_t> total_bytes)
    : verb_(verb), total_bytes_(total_bytes) {
  if (Terminal(STDERR_FILENO).interactive)
    thread_ = std::jthread([this](const std::stop_token& done) { run(done); });
}

void Progress::warn(std::string_view message) {
  const std::lock_guard lock(mutex_);
  erase();
  complain(message);
}

void Progress::run(const std::stop_token& done) {
  using namespace std::chrono_literals;
  enter_own_thread("ringfeed-show");
  const Nanoseconds start = now();
  std::condition_variable_any timer;
  std::unique_lock lock(mutex_);
  for (auto pause = 500ms;
       !timer.wait_for(lock, done, pause, [&] { return done.stop_requested(); }); pause = 200ms) {
    // A job in the background would write over the prompt.
    const pid_t foreground = tcgetpgrp(STDERR_FILENO);
    if (foreground < 0 || foreground == getpgrp()) draw(seconds_of(now() - start));
  }
  if (!drawn_) return;
  draw(seconds_of(now() - start));
  std::fputc('\n', stderr);
}

void Progress::draw(double seconds) {
  const Terminal terminal(STDERR_FILENO);
  const auto bytes = static_cast<double>(bytes_);
  std::string line =
      format("{} {}, {} in {}, {}/s", verb_, counted(datasets_, "dataset"), format_bytes(bytes),
             format_seconds(seconds), format_bytes(bytes / seconds));
  if (total_bytes_.value_or(0) != 0) {
    const double share = bytes / static_cast<double>(*total_bytes_);
    line = format("{} {:>4} {}", terminal.bar(share, terminal.columns / 8), format_percent(share),
                  line);
  }
  std::fputs(format("\r{}\x1b[K", fit(line, terminal.columns - 1)).c_str(), stderr);
  drawn_ = true;
}

void Progress::erase() {
  if (std::exchange(drawn_, false)) std::fputs("\r\x1b[K", stderr);
}

}  // namespace ringfeed::tools

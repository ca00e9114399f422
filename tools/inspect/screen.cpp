#include "screen.hpp"

#include <poll.h>
#include <sys/signalfd.h>
#include <termios.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>

#include "files.hpp"

namespace ringfeed::tools {
namespace {

termios users_settings;

// The alternate screen, with no cursor and no wrapping.
void take_terminal(int keyboard) {
  if (tcgetattr(keyboard, &users_settings) == 0) {
    termios settings = users_settings;
    settings.c_lflag &= ~static_cast<tcflag_t>(ICANON | ECHO);
    settings.c_cc[VMIN] = 1;
    tcsetattr(keyboard, TCSANOW, &settings);
  }
  dprintf(STDOUT_FILENO, "\x1b[?1049h\x1b[?25l\x1b[?7l");
}

void restore_terminal(int keyboard) {
  dprintf(STDOUT_FILENO, "\x1b[?7h\x1b[?25h\x1b[?1049l");
  tcsetattr(keyboard, TCSANOW, &users_settings);
}

int take_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGWINCH}) {
    sigaddset(&signals, signal);
  }
  const int descriptor = signalfd(-1, &signals, SFD_CLOEXEC);
  if (descriptor < 0) fail_on_file("watch for", "signals");
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  return descriptor;
}

}  // namespace

Screen::Screen(Draw draw)
    : draw_(std::move(draw)),
      signals_(take_signals()),
      // Under `timeout`, say, it is in the background, where touching the keyboard would stop it.
      keyboard_(tcgetpgrp(STDIN_FILENO) == getpgrp() ? STDIN_FILENO : -1) {
  take_terminal(keyboard_);
}

Screen::~Screen() { restore_terminal(keyboard_); }

// Over what is there, as clearing first would flicker.
void Screen::refresh() const {
  const Terminal terminal(STDOUT_FILENO);
  const std::string text = draw_(terminal);
  std::string frame = "\x1b[H";
  std::size_t start = 0;
  for (std::size_t row = 0; row < terminal.rows; ++row) {
    const std::size_t end = std::min(text.find('\n', start), text.size());
    frame += (row == 0 ? "\x1b[K" : "\r\n\x1b[K") + text.substr(start, end - start);
    start = std::min(end + 1, text.size());
  }
  print(frame);
}

bool Screen::pause(Nanoseconds duration) {
  for (const Nanoseconds end = now() + duration; !quit_ && now() < end;) {
    std::array<pollfd, 2> sources{{{signals_.get(), POLLIN, 0}, {keyboard_, POLLIN, 0}}};
    const auto wait = std::chrono::ceil<std::chrono::milliseconds>(end - now()).count();
    poll(sources.data(), sources.size(), static_cast<int>(std::max<long>(wait, 0)));
    if (sources[0].revents != 0) read_signal();
    if (sources[1].revents != 0) read_key();
  }
  return !quit_;
}

void Screen::read_key() {
  char key = 0;
  quit_ |= read(keyboard_, &key, 1) != 1 || key == 'q' || key == 'Q';
}

void Screen::read_signal() {
  signalfd_siginfo signal{};
  if (read(signals_.get(), &signal, sizeof signal) != sizeof signal) return;
  if (signal.ssi_signo == SIGTSTP) {
    restore_terminal(keyboard_);
    std::raise(SIGSTOP);
    take_terminal(keyboard_);
  } else if (signal.ssi_signo != SIGWINCH) {
    quit_ = true;
  }
  refresh();
}

}  // namespace ringfeed::tools

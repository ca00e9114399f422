#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <string_view>
#include <thread>

#include "words.hpp"

namespace ringfeed::tools {

/// One line on standard error, if that is a terminal and the work takes a while. It has its own
/// thread, so it goes on while the transfer waits.
class Progress {
 public:
  /// `verb` is a literal, like "sent".
  explicit Progress(const char* verb, std::optional<std::size_t> total_bytes = {});

  void add_bytes(std::size_t bytes) { bytes_ += bytes; }
  void add_dataset() { ++datasets_; }
  std::size_t datasets() const { return datasets_; }

  /// complain(), clear of the line.
  void warn(std::string_view message);

 private:
  void run(const std::stop_token& done);
  void draw(double seconds);
  void erase();

  const char* verb_;
  std::optional<std::size_t> total_bytes_;
  std::atomic<std::size_t> bytes_{0};
  std::atomic<std::size_t> datasets_{0};
  std::mutex mutex_;
  bool drawn_ = false;
  std::jthread thread_;
};

}  // namespace ringfeed::tools

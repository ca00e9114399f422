// Figures as people read them.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "deadline.hpp"
#include "fail.hpp"
#include "text.hpp"

namespace ringfeed::tools {

using namespace detail;  // The tools are part of the library, and know its insides.

inline double seconds_of(Nanoseconds time) { return std::chrono::duration<double>(time).count(); }

/// "0.5", "12.3", "456", "7.8k", "9.1M".
std::string format_number(double value);
/// "512 B", "37.5 MiB": three figures at most.
std::string format_bytes(double bytes);
inline std::string format_bytes(std::size_t bytes) {
  return format_bytes(static_cast<double>(bytes));
}
/// "40 ms", "2.5 s", "3 min", "1.5 h".
std::string format_seconds(double seconds);
std::string format_percent(double share);
/// "1 lane", "2 lanes".
std::string counted(std::size_t count, std::string_view noun);
std::string join(const std::vector<std::string>& parts, std::string_view separator);
/// "64, 3, 224".
std::string join_dims(std::span<const std::int64_t> dims);

}  // namespace ringfeed::tools

#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "descriptor.hpp"

namespace ringfeed::detail {

/// Reads the kernel's "0-3,8" notation, as far as it makes sense.
std::vector<int> parse_cpu_list(std::string_view list);

/// The CPUs that the calling thread may run on.
std::vector<int> allowed_cpus();

/// Pins the calling thread. While it lasts, other drains on the machine choose other CPUs.
class CpuPin : boost::noncopyable {
 public:
  /// Takes `wanted`, or else a free CPU, for choice among `nearby`.
  CpuPin(std::optional<int> wanted, const std::vector<int>& nearby);
  ~CpuPin();

  int cpu() const { return cpu_; }

 private:
  bool try_claim(int cpu);
  void choose(std::vector<int> candidates, const std::vector<int>& nearby);

  int cpu_ = 0;
  Descriptor claim_;
};

}  // namespace ringfeed::detail

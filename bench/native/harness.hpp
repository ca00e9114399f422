// Makes trials into cases of Google Benchmark.
#pragma once

#include <functional>
#include <vector>

#include "trial.hpp"

namespace bench {

using Scenario = std::function<Reading(const Trial&)>;

/// Each repetition of the case is one trial in fresh processes. Its time is that of one message,
/// and its counters are the reading. With several `settings`, a pilot run picks the quickest.
void add_case(const std::string& name, Scenario scenario, std::vector<Trial> settings);

/// How long a trial is timed for: RINGFEED_BENCH_SECONDS, or a quarter of a second.
Seconds usual_duration();

/// What `work` returns in a child, so that no driver or daemon is ever met by this process. Throws
/// what it gave to fail(), or how it died.
std::string in_child(const std::function<std::string()>& work);

}  // namespace bench

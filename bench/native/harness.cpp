#include "harness.hpp"

#include <benchmark/benchmark.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstring>
#include <optional>
#include <sstream>

#include "parties.hpp"
#include "roudi.hpp"

namespace bench {
namespace {

constexpr unsigned time_limit_seconds = 120;
constexpr std::size_t pilot_tries = 3;

/// The first word from any of a child's processes: its result, or why it failed.
struct Answer {
  std::atomic<bool> is_given;
  std::array<char, 4096> text;

  void give(std::string_view words) {
    if (!is_given.exchange(true)) words.copy(text.data(), text.size() - 1);
  }
};
Answer* answer = nullptr;

/// Puts Ctrl-C off, here and in the children, so that a trial removes its files and its daemon.
class Uninterrupted {
 public:
  Uninterrupted() {
    sigset_t interrupt;
    sigemptyset(&interrupt);
    sigaddset(&interrupt, SIGINT);
    pthread_sigmask(SIG_BLOCK, &interrupt, &before_);
  }
  Uninterrupted(const Uninterrupted&) = delete;
  Uninterrupted& operator=(const Uninterrupted&) = delete;
  ~Uninterrupted() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

Reading run_apart(const Scenario& scenario, const Trial& trial) {
  const Uninterrupted whole_trial;
  std::optional<Roudi> daemon;
  if (trial.needs_roudi) daemon.emplace(trial);
  std::istringstream lines(in_child([&] {
    std::ostringstream text;
    for (const auto& [name, figure] : scenario(trial)) text << name << ' ' << figure << '\n';
    return text.str();
  }));
  Reading reading;
  for (std::string name; lines >> name;) lines >> reading[name];
  return reading;
}

double seconds_for_one(const Reading& reading, const Trial& trial) {
  if (reading.contains("rate")) return 1 / reading.at("rate");
  if (reading.contains("round_trip_ns")) return reading.at("round_trip_ns") / 1e9;
  return reading.contains("p50_us") ? reading.at("p50_us") / 1e6 : trial.duration.count();
}

// None of the pilot's figures is reported, so a contender gains nothing by having more settings.
Trial pilot(const Scenario& scenario, const std::vector<Trial>& settings) {
  std::vector<std::array<double, pilot_tries>> times(settings.size());
  for (std::size_t nth = 0; nth < pilot_tries; ++nth) {
    for (std::size_t each = 0; each < settings.size(); ++each) {
      Trial brief = settings[each];
      brief.duration /= 2;
      times[each][nth] = seconds_for_one(run_apart(scenario, brief), brief);
    }
  }
  for (auto& tries : times) std::sort(tries.begin(), tries.end());
  const auto best = std::min_element(times.begin(), times.end(), [](auto& left, auto& right) {
    return left[pilot_tries / 2] < right[pilot_tries / 2];
  });
  return settings[static_cast<std::size_t>(best - times.begin())];
}

class TrialCase {
 public:
  TrialCase(Scenario scenario, std::vector<Trial> settings)
      : scenario_(std::move(scenario)), settings_(std::move(settings)) {}

  void run(benchmark::State& state) {
    try {
      if (settings_.size() > 1) {
        const Trial best = pilot(scenario_, settings_);
        label_ = "depth " + std::to_string(best.depth);
        if (best.pause_ns != 0) label_ += ", pause " + std::to_string(best.pause_ns) + " ns";
        settings_ = {best};
      }
      state.SetLabel(label_);
      while (state.KeepRunning()) {
        const Reading reading = run_apart(scenario_, settings_.front());
        state.SetIterationTime(seconds_for_one(reading, settings_.front()));
        state.counters.insert(reading.begin(), reading.end());
      }
    } catch (const std::exception& error) {
      state.SkipWithError(error.what());
    }
  }

 private:
  Scenario scenario_;
  std::vector<Trial> settings_;
  std::string label_;
};

}  // namespace

void fail(const char* why) {
  if (answer == nullptr) throw std::runtime_error(why);
  answer->give(why);
  _exit(1);
}

std::string in_child(const std::function<std::string()>& work) {
  const Shared<Answer> shared;
  std::fflush(nullptr);
  const pid_t child = fork();
  require(child >= 0, "cannot fork");
  if (child == 0) {
    answer = &*shared;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(time_limit_seconds);
    try {
      answer->give(work());
    } catch (const std::exception& error) {
      fail(error.what());
    }
    std::exit(0);  // Not _exit: iceoryx signs off in a destructor.
  }
  int status = 0;
  require(waitpid(child, &status, 0) == child, "cannot wait for a trial");
  if (WIFSIGNALED(status))
    fail(WTERMSIG(status) == SIGALRM ? "it hung" : strsignal(WTERMSIG(status)));
  require(status == 0, shared->is_given ? shared->text.data() : "one of its processes crashed");
  return shared->text.data();
}

Seconds usual_duration() {
  const char* const given = std::getenv("RINGFEED_BENCH_SECONDS");
  if (given == nullptr) return Seconds(0.25);
  char* end = nullptr;
  const double seconds = std::strtod(given, &end);
  require(*end == '\0' && seconds > 0 && seconds <= 10,
          "RINGFEED_BENCH_SECONDS must be a number above 0, and at most 10");
  return Seconds(seconds);
}

void add_case(const std::string& name, Scenario scenario, std::vector<Trial> settings) {
  const auto shared = std::make_shared<TrialCase>(std::move(scenario), std::move(settings));
  benchmark::RegisterBenchmark(name.c_str(),
                               [shared](benchmark::State& state) { shared->run(state); })
      ->Iterations(1)
      ->UseManualTime();
}

}  // namespace bench

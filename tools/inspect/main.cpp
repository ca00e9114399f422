#include <sys/resource.h>

#include <thread>

#include "clean.hpp"
#include "explain.hpp"
#include "grid.hpp"
#include "screen.hpp"
#include "views.hpp"

namespace ringfeed::tools {
namespace {

bool sleep_for(Nanoseconds duration) {
  std::this_thread::sleep_for(duration);
  return true;
}

bool wants_listing(const InspectArguments& arguments) {
  return !arguments.channel && !arguments.pid;
}

void print_survey(const Survey& survey, const InspectArguments& arguments) {
  if (arguments.json) {
    print(json_view(survey, arguments.watch));
  } else if (arguments.prometheus) {
    print(prometheus_view(survey));
  } else {
    print(text_view(survey, Terminal(STDOUT_FILENO), {wants_listing(arguments), false}));
    if (arguments.watch) print("\n");
  }
  for (const std::string& error : survey.errors) complain(error);
}

/// A channel that is not there may yet come, or come back.
Survey survey_patiently(Observer& observer, const Observer::Pause& pause) {
  try {
    return observer.survey(pause);
  } catch (const Error& error) {
    return {.reports = {}, .errors = {error.what()}};
  }
}

int watch(const InspectArguments& arguments) {
  const Nanoseconds interval(static_cast<std::int64_t>(arguments.interval * 1e9));
  Observer observer(arguments);
  std::optional<Survey> survey;
  std::optional<Screen> screen;
  if (!arguments.json && Terminal(STDOUT_FILENO).interactive) {
    screen.emplace([&](const Terminal& terminal) -> std::string {
      if (!survey) return "Measuring... (q quits)";
      std::string text = text_view(*survey, terminal, {wants_listing(arguments), true});
      for (const std::string& error : survey->errors) {
        text += paragraph(terminal, "", printable(error), Style::bad);
      }
      return text;
    });
    screen->refresh();
  }
  const auto pause = [&](Nanoseconds time) {
    return screen ? screen->pause(time) : sleep_for(time);
  };
  while (!screen || !screen->quit()) {
    const Nanoseconds start = now();
    survey = survey_patiently(observer, pause);
    if (screen) {
      screen->refresh();
    } else {
      print_survey(*survey, arguments);
    }
    pause(start + interval - now());
  }
  return 0;
}

// A segment has no clock, and a party that polls leaves no trace of how long. So a channel that is
// blocked is watched until it moves or counts as stalled.
int check(const InspectArguments& arguments) {
  Observer observer(arguments);
  while (true) {
    const Survey survey = observer.survey(sleep_for);
    bool failed = !survey.errors.empty();
    bool undecided = false;
    for (const Report& report : survey.reports) {
      if (report.feeds) continue;
      failed |= !report.verdict.healthy();
      undecided |= report.verdict.blocked && !report.ever_moved;
    }
    for (const PatternReport& report : survey.patterns) {
      failed |= !report.verdict.healthy();
      undecided |= report.verdict.blocked && !report.ever_moved;
    }
    if (undecided && !failed) {
      // With no process to measure, a survey takes no time.
      if (survey.reports.empty()) sleep_for(std::chrono::milliseconds(100));
      continue;
    }
    print_survey(survey, arguments);
    return failed || (arguments.pid && survey.reports.empty() && survey.patterns.empty())
               ? exit_failure
               : 0;
  }
}

int show(const InspectArguments& arguments) {
  const Survey survey = Observer(arguments).survey(sleep_for);
  print_survey(survey, arguments);
  if (!arguments.channel) return 0;
  if (survey.reports.empty())
    return survey.tables.empty() && survey.patterns.empty() ? exit_failure : 0;
  const Report& report = survey.reports.front();
  if (std::string_view(report.verdict.code) != "corrupt") return 0;
  complain(format("{}: {}", quote(report.path), report.verdict.headline));
  return exit_failure;
}

int explain_file(const InspectArguments& arguments) {
  const std::vector<std::byte> message = read_message_file(*arguments.message_file);
  const Explanation explanation = explain(message);
  print(arguments.json ? json_view(explanation) : text_view(explanation, Terminal(STDOUT_FILENO)));
  if (explanation.fault) complain(explanation.fault->text);
  return explanation.fault ? exit_failure : 0;
}

int inspect(const InspectArguments& arguments) {
  // A machine's loaders may have over a thousand channels between them.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  if (arguments.message_file) return explain_file(arguments);
  if (arguments.clean) return clean(arguments.channel) ? 0 : exit_failure;
  if (arguments.watch) return watch(arguments);
  return arguments.check ? check(arguments) : show(arguments);
}

}  // namespace
}  // namespace ringfeed::tools

int main(int argc, char** argv) {
  using namespace ringfeed::tools;
  return run_program([&] { return inspect(parse_inspect_arguments(argc, argv)); });
}

// Kills, and stops, a real process after each instruction of each operation.
//
// An operation is single-stepped once, to list its instructions. Stepping to each of them again
// would take quadratic time, so a trial runs to a breakpoint nearby and steps from there.
#include <fcntl.h>
#include <sched.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>

#include <atomic>
#include <random>
#include <unordered_map>

#include "system.hpp"
#include "verify/trial.hpp"

namespace {

bool time_is_repeatable = false;

}  // namespace

void test::make_time_repeatable() { time_is_repeatable = true; }

// Takes the place of the C library's.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int clock_gettime(clockid_t clock, timespec* time) noexcept {
  if (!time_is_repeatable) return static_cast<int>(syscall(SYS_clock_gettime, clock, time));
  static long milliseconds = 0;
  milliseconds += 50;
  *time = {milliseconds / 1000, milliseconds % 1000 * 1'000'000};
  return 0;
}

namespace {

constexpr std::size_t every_instruction_up_to = 5000;
constexpr std::size_t around_each_event = 8;
constexpr std::size_t one_in = 100;  // Of the rest: loops over tables, and payload copies.
constexpr std::size_t workers = 16;  // Most of a trial is waiting for the death to be noticed.

/// The moment before one instruction.
struct Point {
  std::uint64_t address;
  std::uint32_t visit;   // To that address. Zero inside a repeated string instruction.
  std::uint32_t anchor;  // The point to set a breakpoint at, on the way here.
  bool event;            // A system call comes next, or a control word has just changed.
};

/// Not on the heap, whose state decides the path that a victim takes through malloc.
struct Course {
  std::size_t length;
  std::array<Point, 1U << 19U> points;
  std::size_t chosen_count;
  std::array<std::uint32_t, 1U << 19U> chosen;
  std::atomic<std::size_t> next_trial, stops, failures, strays;
};

Course& course = make_shared_with_children<Course>();

// A table's start; or a segment's header, and each lane's counters, cursors, and first blocks,
// slots and nodes.
std::string control_words() {
  const std::string table = detail::channel_directory() + "/ringfeed-table." + swept_channel;
  if (const detail::Descriptor start(open(table.c_str(), O_RDONLY)); start) {
    std::string words(8 * kib, '\0');
    return pread(start.get(), words.data(), words.size(), 0) > 0 ? words : "";
  }
  detail::Descriptor file;
  for (const auto pattern :
       {detail::Pattern::channel, detail::Pattern::queue, detail::Pattern::stream}) {
    const std::string prefix(naming_of(pattern).prefix);
    const std::string path = detail::channel_directory() + "/" + prefix + swept_channel;
    if (!file) file = detail::Descriptor(open(path.c_str(), O_RDONLY));
  }
  std::string words;
  const auto add = [&](std::size_t offset, std::size_t size) {
    words.resize(words.size() + size);
    return pread(file.get(), &words[words.size() - size], size, static_cast<off_t>(offset)) > 0;
  };
  detail::Preamble preamble{};
  if (pread(file.get(), &preamble, sizeof preamble, 0) <= 0) return words;
  const std::uint32_t lanes = std::min(preamble.geometry.lanes, 3U);
  add(0, sizeof(detail::Header) + lanes * sizeof(detail::Bell));
  if (preamble.geometry.pattern != detail::Pattern::channel)
    add(pattern_header_offset(preamble.geometry), 1 * kib);
  for (std::uint32_t lane = 0; lane < lanes; ++lane) {
    const std::size_t offset = lane_offset(preamble.geometry, lane);
    add(offset, detail::block_table_offset + 8 * sizeof(detail::BlockSlot));
    add(offset + detail::slots_offset, 32 * sizeof(detail::Slot));
    if (preamble.geometry.pattern == detail::Pattern::queue)
      add(offset + nodes_offset(preamble.geometry), 16 * detail::node_bytes);
  }
  return words;
}

void record(Tracee& victim) {
  std::unordered_map<std::uint64_t, std::uint32_t> visits;
  std::string words = control_words();
  course.length = 0;
  do {
    const auto index = static_cast<std::uint32_t>(course.length++);
    Point& point = course.points.at(index);
    point = {.address = victim.next_address(), .visit = 0, .anchor = 0, .event = false};
    if (index == 0) continue;
    const Point& before = course.points[index - 1];
    point.anchor = before.anchor;
    if (point.address == before.address) continue;
    point.visit = ++visits[point.address];
    point.event = std::exchange(words, control_words()) != words || victim.next_is_system_call();
    const std::uint32_t cost_by_steps = course.points[point.anchor].visit + index - point.anchor;
    if (point.visit < cost_by_steps && point.address != course.points[0].address)
      point.anchor = index;
  } while (victim.step());
}

bool is_near_event(std::size_t index) {
  const std::size_t first = index - std::min(index, around_each_event);
  const std::size_t last = std::min(course.length, index + around_each_event + 1);
  return std::any_of(&course.points[first], &course.points[last],
                     [](const Point& each) { return each.event; });
}

void choose(std::size_t sample, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<std::uint32_t> chosen;
  std::size_t instructions = 0;
  for (std::uint32_t index = 0; index < course.length; ++index) {
    const Point& point = course.points[index];
    const bool near_event = is_near_event(index);
    const bool in_a_copy = index != 0 && point.visit == 0;
    const bool wanted = in_a_copy ? index - point.anchor < 500 && random() % one_in == 0
                                  : instructions++ < every_instruction_up_to || near_event ||
                                        point.visit == 1 || random() % one_in == 0;
    if (wanted && (sample == 0 || near_event)) chosen.push_back(index);
  }
  if (sample != 0) {
    std::shuffle(chosen.begin(), chosen.end(), random);
    chosen.resize(std::min(sample, chosen.size()));
  }
  course.chosen_count = chosen.size();
  std::ranges::copy(chosen, course.chosen.begin());
  std::printf("%6zu instructions, %5zu kills", instructions, chosen.size());
  std::fflush(stdout);
}

void approach(Tracee& victim, std::uint32_t index) {
  const Point& point = course.points[index];
  const Point& anchor = course.points[point.anchor];
  bool inside = point.anchor == 0 || victim.run_to(anchor.address, anchor.visit);
  for (std::uint32_t at = point.anchor; inside && at < index; ++at) inside = victim.step();
  if (!inside || victim.next_address() != point.address) ++course.strays;
}

// Each has a process of its own, so that all start from the same heap.
bool passes(const Role& role, const Trial& trial) {
  return Child([&] {
           cpu_set_t here;  // A tracer is several times quicker on its tracee's CPU.
           CPU_ZERO(&here);
           CPU_SET(static_cast<std::size_t>(sched_getcpu()), &here);
           sched_setaffinity(0, sizeof here, &here);
           alarm(
               1200);  // Against a hang. Listing a long operation takes a while on a busy machine.
           const PrivateDirectory directory;
           role.run(trial);
           expect(directory.empty(), "no name is left behind");
         }).join() == 0;
}

// Tables and symbols that are set up at their first use would otherwise fill each course.
void warm_up() {
  const PrivateDirectory directory;
  Receiver receiver(swept_channel);
  Sender(swept_channel).send(Parcel(large_dataset, 0).views());
  receive(receiver);
  caught<SenderAborted>([&] { return status_of(receiver); });
}

struct Options {
  std::size_t sample = 0;  // Zero: all.
  std::uint64_t seed = 1;
  std::string_view only;
};

void work(const Role& role, std::string_view operation, const Options& options) {
  // A sample runs beside other tests, where no time can be promised.
  const Clock::duration notice = options.sample == 0 ? 1s : 60s;
  for (std::size_t next = 0; (next = course.next_trial++) < 2 * course.chosen_count;) {
    const std::uint32_t index = course.chosen[next / 2];
    const Fate fate = next % 2 == 0 ? Fate::killed : Fate::stopped;
    if (fate == Fate::stopped && !role.stop_everywhere && !is_near_event(index)) continue;
    if (fate == Fate::stopped) ++course.stops;
    if (course.failures < 5 &&
        !passes(role,
                {operation, fate, [&](Tracee& victim) { approach(victim, index); }, notice})) {
      ++course.failures;
      std::fprintf(stderr, "FAILED when %s at step %u\n", next % 2 == 0 ? "killed" : "stopped",
                   index);
    }
  }
}

bool sweep(const Role& role, std::string_view operation, const Options& options) {
  std::printf("%-10s %-15s ", role.name, operation.data());
  course.next_trial = course.stops = course.failures = course.strays = course.chosen_count = 0;
  if (!passes(role, {operation, Fate::killed, record, 60s})) {
    std::puts("FAILED while its instructions were listed");
    return false;
  }
  Child([&] { choose(options.sample, options.seed); }).join();
  std::array<std::optional<Child>, workers> children;
  for (auto& child : children) child.emplace([&] { work(role, operation, options); });
  for (auto& child : children) expect(child->join() == 0, "each worker ends well");
  std::printf(", %5zu stops, %zu strayed, %zu failed\n", course.stops.load(), course.strays.load(),
              course.failures.load());
  // A trial that strays from the listed path is still checked, but not at the point intended.
  return course.chosen_count != 0 && course.failures == 0 &&
         course.strays <= course.chosen_count / 4;
}

}  // namespace

int main(int argc, char** argv) try {
  Options options;
  for (int index = 1; index < argc; index += 2) {
    const std::string_view option = index + 1 < argc ? argv[index] : "";
    if (option == "--sample") {
      options.sample = std::stoul(argv[index + 1]);
    } else if (option == "--seed") {
      options.seed = std::stoul(argv[index + 1]);
    } else if (option == "--only") {
      options.only = argv[index + 1];
    } else {
      std::fputs("usage: sweep [--sample POINTS] [--seed SEED] [--only ROLE|OPERATION]\n", stderr);
      return 2;
    }
  }
  if (Child([] { _exit(ptrace(PTRACE_TRACEME, 0, 0, 0) == 0 ? 0 : 1); }).join() != 0) {
    std::puts("skipped: this system does not allow ptrace");
    return 77;
  }
  warm_up();
  std::size_t swept = 0;
  bool passed = true;
  for (const Role* role :
       {&sender_role, &receiver_role, &seat_role, &table_role, &builder_role, &producer_role,
        &consumer_role, &leaver_role, &publisher_role, &subscriber_role, &namer_role}) {
    const bool is_brief = options.sample != 0 && options.only.empty();
    const std::size_t count = std::min(role->operations.size(), is_brief ? role->sampled : ~0UL);
    for (const std::string_view operation : role->operations.first(count)) {
      if (!options.only.empty() && options.only != operation && options.only != role->name)
        continue;
      passed &= sweep(*role, operation, options);
      ++swept;
    }
  }
  expect(swept != 0, "--only names a role or an operation");
  return passed ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "sweep: %s\n", error.what());
  return 1;
}

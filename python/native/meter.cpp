// A loader's stopwatch. It is read several times for each batch and once for each sample, which in
// Python would cost more than a small batch does.
#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <fstream>

#include "memory_budget.hpp"
#include "python.hpp"

namespace ringfeed::python {
namespace {

// A shorter lap is taken to be all CPU, as the CPU's clock is a system call.
constexpr double worth_a_system_call = 200e-6;
constexpr double worth_reading_a_file = 4e-3;

double seconds_on(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

double advance(double& counted, clockid_t clock) {
  const double now = seconds_on(clock);
  return std::max(now - std::exchange(counted, now), 0.0);
}

// How long this thread has been ready to run with no CPU free. Zero if the kernel does not say.
double seconds_queued() {
  double running = 0;
  double queued = 0;
  std::ifstream("/proc/thread-self/schedstat") >> running >> queued;
  return queued * 1e-9;
}

class Meter {
 public:
  /// For each stage, its seconds: in all, on a CPU, and in the queue for one.
  using Times = nb::ndarray<double, nb::shape<-1, 3>, nb::c_contig>;

  // In the stage `waiting` only this thread's CPU counts, as a model's other threads may spin.
  Meter(Times times, std::size_t waiting) : times_(std::move(times)), waiting_(waiting) {}

  // Adds the time since the last lap to a stage, and returns the time.monotonic() of now.
  double lap(std::size_t stage) {
    if (stage >= times_.shape(0)) throw nb::index_error();
    const double now = seconds_on(CLOCK_MONOTONIC);
    const double wall = now - std::exchange(lapped_at_, now);
    double cpu = wall;
    if (wall < worth_a_system_call) {
      process_cpu_ += wall;
      thread_cpu_ += wall;
    } else {
      const double of_process = advance(process_cpu_, CLOCK_PROCESS_CPUTIME_ID);
      const double of_thread = advance(thread_cpu_, CLOCK_THREAD_CPUTIME_ID);
      cpu = stage == waiting_ ? std::min(of_thread, wall) : of_process;
    }
    times_(stage, 0) += wall;
    times_(stage, 1) += cpu;
    off_cpu_ += std::max(wall - cpu, 0.0);
    if (off_cpu_ >= worth_reading_a_file) {
      const double queued = seconds_queued();
      times_(stage, 2) += std::clamp(queued - std::exchange(queued_, queued), 0.0, off_cpu_);
      off_cpu_ = 0;
    }
    return now;
  }

  // [dataset[index] for index in indices], with each one timed.
  nb::list load(nb::handle dataset, nb::handle indices) {
    nb::list samples;
    double before = seconds_on(CLOCK_MONOTONIC);
    for (const nb::handle index : indices) {
      PyObject* const sample = PyObject_GetItem(dataset.ptr(), index.ptr());
      if (sample == nullptr) failed_index = nb::borrow(index);
      samples.append(checked(sample));
      const double after = seconds_on(CLOCK_MONOTONIC);
      note(after - std::exchange(before, after), index);
    }
    return samples;
  }

  // The (seconds, index) of the samples since the last call that rank among the slowest, or None.
  nb::object take_slowest() { return std::exchange(newly_slowest_, nb::none()); }

  void forget_slowest() { slowest_ = {}; }

  nb::object failed_index = nb::none();

 private:
  void note(double seconds, nb::handle index) {
    if (seconds <= slowest_.front()) return;
    slowest_.front() = seconds;
    std::ranges::sort(slowest_);
    if (newly_slowest_.is_none()) newly_slowest_ = nb::list();
    nb::borrow<nb::list>(newly_slowest_).append(nb::make_tuple(seconds, index));
  }

  Times times_;
  std::size_t waiting_;
  double lapped_at_ = seconds_on(CLOCK_MONOTONIC);
  double process_cpu_ = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
  double thread_cpu_ = seconds_on(CLOCK_THREAD_CPUTIME_ID);
  double queued_ = seconds_queued();
  double off_cpu_ = 0;  // Since queued_ was read.
  std::array<double, 5> slowest_{};
  nb::object newly_slowest_ = nb::none();
};

}  // namespace

void bind_meter(nb::module_& module) {
  module.def("local_ranks", &detail::local_ranks);
  nb::class_<Meter>(module, "Meter")
      .def(nb::init<Meter::Times, std::size_t>(), "times"_a.noconvert(), "waiting"_a)
      .def("lap", &Meter::lap)
      .def("load", &Meter::load, "dataset"_a, "indices"_a)
      .def("take_slowest", &Meter::take_slowest, nb::sig("def take_slowest(self) -> list | None"))
      .def("forget_slowest", &Meter::forget_slowest)
      .def_ro("failed_index", &Meter::failed_index);
}

}  // namespace ringfeed::python

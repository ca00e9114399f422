// The main job: producer processes normalise Fashion-MNIST in the ring, and a drain moves it to the
// best device present.
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <system_error>

#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include "job.hpp"

namespace {

template <class Action>
int exit_status_of(Action action) noexcept {
  try {
    return action();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "ringfeed_demo: %s\n", error.what());
    return 1;
  }
}

// A forked child may use a channel, though never the GPU that its parent has opened.
void start_producer(const Job& job, const std::string& channel, std::uint32_t lane) {
  const pid_t pid = fork();
  if (pid < 0) throw std::system_error(errno, std::generic_category(), "cannot start a producer");
  if (pid > 0) return;
  _exit(exit_status_of([&] {
    produce(job, channel, lane);
    return 0;
  }));
}

void run(const Job& job) {
  const TrainingSet files(job.data);
  ringfeed::Drain drain("", ringfeed::open_device(job.device),
                        {.senders = job.producers, .ordered = true});
  fmt::print("data     Fashion-MNIST in float32 batches of {}, from {} producer processes\n",
             job.batch_size, job.producers);
  fmt::print("device   {} ({})\n", drain.device().name(), drain.device().description());
  fmt::print("drain    pinned to CPU {}\n", drain.cpu().value());
  std::fflush(stdout);

  for (std::uint32_t lane = 0; lane < job.producers; ++lane)
    start_producer(job, drain.handle(), lane);
  check_epoch(drain, files);
  time_epochs(drain, job);
  while (wait(nullptr) > 0) {
  }
}

}  // namespace

int main(int argc, char** argv) {
  return exit_status_of([&] {
    Job job;
    CLI::App app("Carries Fashion-MNIST from producer processes to a device, and checks it there.");
    app.option_defaults()->always_capture_default();
    app.add_option("--data", job.data, "The folder with the training set's two .gz files");
    app.add_option("--device", job.device, "host, cuda:N, opencl:N or auto");
    app.add_option("--producers", job.producers, "Processes that send")->check(CLI::Range(1, 256));
    app.add_option("--batch-size", job.batch_size, "Images in a batch")
        ->check(CLI::Range(1, 60'000));
    app.add_option("--epochs", job.timed_epochs, "Epochs to time")->check(CLI::Range(1, 1'000'000));
    try {
      app.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app.exit(error) == 0 ? 0 : 2;
    }
    run(job);
    return 0;
  });
}

#include <unistd.h>

#include <chrono>
#include <cmath>
#include <cstdio>

#include <fmt/format.h>

#include "job.hpp"

namespace {

using ringfeed::Status;

/// A bar that is redrawn on a terminal, and a line for each quarter elsewhere.
class Progress {
 public:
  Progress(const char* title, std::size_t total) : title_(title), total_(total) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() {
    if (terminal_) std::fputs("\r\x1b[K", stdout);
  }

  void show(std::size_t done) {
    const std::size_t steps = terminal_ ? 100 : 4;
    const std::size_t step = done * steps / total_;
    if (std::exchange(shown_, step) == step) return;
    constexpr std::size_t width = 30;
    fmt::print("{:<9}[{:<{}}] {:>3}%{}", title_, std::string(done * width / total_, '#'), width,
               done * 100 / total_, terminal_ ? '\r' : '\n');
    std::fflush(stdout);
  }

 private:
  const char* title_;
  std::size_t total_;
  std::size_t shown_ = 0;
  bool terminal_ = isatty(STDOUT_FILENO) != 0;
};

void check_batch(const ringfeed::DeviceDataset& batch, const TrainingSet& files,
                 std::size_t first) {
  const auto images = batch["image"].to_vector<float>();
  const auto labels = batch["label"].to_vector<std::int64_t>();
  bool matches = first + labels.size() <= files.size() &&
                 images.size() == labels.size() * TrainingSet::image_size;
  for (std::size_t index = 0; matches && index < labels.size(); ++index) {
    matches = labels[index] == files.labels[first + index];
  }
  // Undoing the normalisation must give back the very byte that is in the file.
  for (std::size_t index = 0; matches && index < images.size(); ++index) {
    const float pixel = (images[index] * TrainingSet::deviation + TrainingSet::mean) * 255;
    matches = std::abs(pixel - static_cast<float>(
                                   files.pixels[first * TrainingSet::image_size + index])) < 0.01F;
  }
  if (!matches)
    throw std::runtime_error(fmt::format("the batch at image {} differs from the files", first));
}

}  // namespace

void check_epoch(ringfeed::Drain& drain, const TrainingSet& files) {
  std::size_t images = 0;
  {
    Progress progress("checking", files.size());
    for (ringfeed::DeviceDataset batch; drain.receive(batch) == Status::ok;) {
      check_batch(batch, files, images);
      images += static_cast<std::size_t>(batch["label"].shape()[0]);
      progress.show(images);
    }
  }
  if (images != files.size()) {
    throw std::runtime_error(fmt::format("{} images arrived, of {}", images, files.size()));
  }
  fmt::print("checked  {} images and labels, read back from the device, match the files\n", images);
}

void time_epochs(ringfeed::Drain& drain, const Job& job) {
  double batches = 0;
  double bytes = 0;
  const auto start = std::chrono::steady_clock::now();
  {
    Progress progress("timing", job.timed_epochs);
    ringfeed::DeviceDataset batch;
    for (std::size_t epoch = 1; epoch <= job.timed_epochs; ++epoch) {
      while (drain.receive(batch) == Status::ok) {
        ++batches;
        for (const ringfeed::DeviceTensor& tensor : batch)
          bytes += static_cast<double>(tensor.size_bytes());
      }
      progress.show(epoch);
    }
  }
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  fmt::print("speed    {:.0f} batches/s, {:.2f} GB/s ({} epochs in {:.2f} s)\n",
             batches / seconds.count(), bytes / seconds.count() / 1e9, job.timed_epochs,
             seconds.count());
}

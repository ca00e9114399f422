#include <algorithm>

#include <ringfeed/sender.hpp>

#include "job.hpp"

namespace {

using ringfeed::DType;

// The pixels are normalised straight into shared memory, which the device then copies from.
void send_batch(ringfeed::Sender& sender, const TrainingSet& files, std::size_t first,
                std::size_t size) {
  const auto count = static_cast<std::int64_t>(size);
  ringfeed::Reservation batch =
      sender.reserve({{"image", {DType::float32, {count, 1, TrainingSet::side, TrainingSet::side}}},
                      {"label", {DType::int64, {count}}}});

  constexpr float scale = 1 / (255 * TrainingSet::deviation);
  constexpr float shift = -TrainingSet::mean / TrainingSet::deviation;
  const auto pixels = std::span(files.pixels)
                          .subspan(first * TrainingSet::image_size, size * TrainingSet::image_size);
  std::transform(pixels.begin(), pixels.end(), batch["image"].as<float>().begin(),
                 [](std::uint8_t pixel) { return static_cast<float>(pixel) * scale + shift; });
  std::copy_n(&files.labels[first], size, batch["label"].as<std::int64_t>().begin());
  batch.commit();
}

}  // namespace

void produce(const Job& job, const std::string& channel, std::uint32_t lane) {
  ringfeed::Sender sender(channel, {.lane = lane});
  try {
    const TrainingSet files(job.data);
    const std::size_t stride = job.producers * job.batch_size;
    for (std::size_t epoch = 0; epoch <= job.timed_epochs; ++epoch) {
      for (std::size_t first = lane * job.batch_size; first < files.size(); first += stride) {
        send_batch(sender, files, first, std::min(job.batch_size, files.size() - first));
      }
      sender.finish();
    }
  } catch (const std::exception& error) {
    sender.abort(error.what());
  }
}

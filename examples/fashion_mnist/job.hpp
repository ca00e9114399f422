#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include <ringfeed/drain.hpp>

#include "training_set.hpp"

struct Job {
  std::string data = "/usr/share/datasets/fashion-mnist";
  std::string device = "auto";
  std::uint32_t producers = 3;
  std::size_t batch_size = 256;
  std::size_t timed_epochs = 50;  // After one that is checked.
};

/// Sends every epoch's batches that fall to `lane`. A failure goes to the consumer as an abort.
void produce(const Job& job, const std::string& channel, std::uint32_t lane);

/// Reads an epoch back from the device, and throws unless it matches the files.
void check_epoch(ringfeed::Drain& drain, const TrainingSet& files);

/// Takes the remaining epochs as fast as they come, and prints how fast that was.
void time_epochs(ringfeed::Drain& drain, const Job& job);

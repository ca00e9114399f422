#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

/// Fashion-MNIST's training set, by Zalando Research: grey 28×28 pictures of clothes.
struct TrainingSet {
  static constexpr std::size_t side = 28;
  static constexpr std::size_t image_size = side * side;
  // Of its pixels, on a scale of 0 to 1.
  static constexpr float mean = 0.2860F;
  static constexpr float deviation = 0.3530F;

  /// Reads the two gzipped IDX files in `directory`.
  explicit TrainingSet(const std::string& directory);

  std::size_t size() const { return labels.size(); }

  std::vector<std::uint8_t> labels;
  std::vector<std::uint8_t> pixels;
};

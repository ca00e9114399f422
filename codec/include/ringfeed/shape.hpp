// The dims of a tensor.
//
//     const Shape images{64, 3, 224, 224};
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <utility>

namespace ringfeed {

/// A tensor's dims, outermost first; none for a scalar. Up to eight need no allocation.
class Shape {
 public:
  static constexpr std::size_t max_rank = 128;

  Shape() = default;
  Shape(std::initializer_list<std::int64_t> dims) : Shape(std::span(dims.begin(), dims.size())) {}
  explicit Shape(std::span<const std::int64_t> dims) {
    std::copy(dims.begin(), dims.end(), resize(dims.size()));
  }

  Shape(const Shape& other) : size_(other.size_), few_(other.few_) {
    if (other.many_) std::copy(other.begin(), other.end(), resize(other.size_));
  }
  Shape(Shape&& other) noexcept
      : size_(std::exchange(other.size_, 0)), few_(other.few_), many_(std::move(other.many_)) {}
  Shape& operator=(const Shape& other) { return *this = Shape(other); }
  Shape& operator=(Shape&& other) noexcept {
    size_ = std::exchange(other.size_, 0);
    few_ = other.few_;
    many_ = std::move(other.many_);
    return *this;
  }
  ~Shape() = default;

  std::size_t size() const noexcept { return size_; }
  bool empty() const noexcept { return size_ == 0; }
  const std::int64_t* data() const noexcept { return many_ ? many_.get() : few_.data(); }
  const std::int64_t* begin() const noexcept { return data(); }
  const std::int64_t* end() const noexcept { return data() + size(); }
  std::int64_t operator[](std::size_t axis) const noexcept { return data()[axis]; }

  /// Sets the rank, and returns where to write the dims.
  std::int64_t* resize(std::size_t rank) {
    if (rank <= few_.size()) {
      many_.reset();
    } else if (!many_ || rank != size_) {
      many_ = std::make_unique<std::int64_t[]>(rank);
    }
    size_ = rank;
    return many_ ? many_.get() : few_.data();
  }

  bool operator==(const Shape& other) const noexcept {
    return std::equal(begin(), end(), other.begin(), other.end());
  }

 private:
  std::size_t size_ = 0;
  std::array<std::int64_t, 8> few_{};
  std::unique_ptr<std::int64_t[]> many_;  // Not a vector, which every view would pay to copy.
};

}  // namespace ringfeed

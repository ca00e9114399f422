#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <vector>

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

  std::size_t size() const noexcept { return many_.empty() ? few_size_ : many_.size(); }
  bool empty() const noexcept { return size() == 0; }
  const std::int64_t* data() const noexcept { return many_.empty() ? few_.data() : many_.data(); }
  const std::int64_t* begin() const noexcept { return data(); }
  const std::int64_t* end() const noexcept { return data() + size(); }
  std::int64_t operator[](std::size_t axis) const noexcept { return data()[axis]; }

  /// Sets the rank, and returns where to write the dims.
  std::int64_t* resize(std::size_t rank) {
    const bool few = rank <= few_.size();
    few_size_ = few ? rank : 0;
    many_.resize(few ? 0 : rank);
    return few ? few_.data() : many_.data();
  }

  bool operator==(const Shape& other) const noexcept {
    return std::equal(begin(), end(), other.begin(), other.end());
  }

 private:
  std::array<std::int64_t, 8> few_{};
  std::size_t few_size_ = 0;
  std::vector<std::int64_t> many_;
};

}  // namespace ringfeed

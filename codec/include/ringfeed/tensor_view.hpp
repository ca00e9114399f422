// Tensors in memory that the caller owns, which is what a Sender takes.
//
//     const std::vector<float> values(6);
//     const TensorView matrix(values, {2, 3});
#pragma once

#include <cstddef>
#include <ranges>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <ringfeed/dtype.hpp>
#include <ringfeed/shape.hpp>

namespace ringfeed {

/// A tensor that has no memory yet.
struct TensorSpec {
  DType dtype;
  Shape shape;
};

/// The bytes that such a tensor takes. Throws for strings, whose size no shape tells.
std::size_t size_bytes(const TensorSpec& spec);

/// The payload of an array of strings.
std::vector<std::byte> pack_strings(std::span<const std::string_view> strings);

namespace detail {

/// Marks a constructor whose arguments the caller has checked already.
struct Checked {};
class Refiller;
class Reshaper;

void check_tensor(DType dtype, const Shape& shape, std::span<const std::byte> bytes);
void check_cast(DType dtype, DType wanted, const void* data, std::size_t alignment);
std::string_view string_at(DType dtype, const Shape& shape, std::span<const std::byte> bytes,
                           std::size_t index);

template <class Range>
concept ElementRange =
    std::ranges::contiguous_range<Range> && Element<std::ranges::range_value_t<Range>>;

template <class Byte>
class BasicTensorView {
  template <class T>
  using LikeByte = std::conditional_t<std::is_const_v<Byte>, const T, T>;

 public:
  /// Throws unless `bytes` is exactly a tensor of that dtype and shape.
  BasicTensorView(DType dtype, const Shape& shape, std::span<Byte> bytes)
      : BasicTensorView(Checked{}, dtype, shape, bytes) {
    check_tensor(dtype_, shape_, bytes_);
  }

  /// Views a vector, array or span of numbers as a tensor of `shape`.
  template <ElementRange Range>
  BasicTensorView(Range&& values, const Shape& shape)
      : BasicTensorView(
            dtype_of<std::ranges::range_value_t<Range>>, shape,
            {reinterpret_cast<Byte*>(std::data(values)), std::span(values).size_bytes()}) {}

  /// Views a vector, array or span of numbers as a tensor of rank 1.
  template <ElementRange Range>
  explicit BasicTensorView(Range&& values)  // NOLINT(bugprone-forwarding-reference-overload)
      : BasicTensorView(values, {std::ssize(values)}) {}

  template <class Other>
  BasicTensorView(const BasicTensorView<Other>& other) requires std::is_const_v<Byte>
      : BasicTensorView(Checked{}, other.dtype(), other.shape(), other.bytes()) {}

  BasicTensorView(Checked /*tag*/, DType dtype,
                  const Shape& shape,  // NOLINT(modernize-pass-by-value): a move would copy again.
                  std::span<Byte> bytes)
      : dtype_(dtype), shape_(shape), bytes_(bytes) {}

  DType dtype() const noexcept { return dtype_; }
  const Shape& shape() const noexcept { return shape_; }
  std::span<Byte> bytes() const noexcept { return bytes_; }

  /// The elements. Throws if T is not the dtype, or if they are not aligned for T, as may be the
  /// case in a packed message.
  template <Element T>
  std::span<LikeByte<T>> as() const {
    check_cast(dtype_, dtype_of<T>, bytes_.data(), alignof(T));
    return {reinterpret_cast<LikeByte<T>*>(bytes_.data()), bytes_.size() / sizeof(T)};
  }

  /// One element of a tensor of strings, counted in row-major order.
  std::string_view string(std::size_t index = 0) const {
    return string_at(dtype_, shape_, bytes_, index);
  }

 private:
  friend class Refiller;
  friend class Reshaper;

  DType dtype_;
  Shape shape_;
  std::span<Byte> bytes_;
};

}  // namespace detail

/// A dense row-major tensor in memory that someone else owns.
using TensorView = detail::BasicTensorView<const std::byte>;
/// A TensorView whose elements can be written.
using MutableTensorView = detail::BasicTensorView<std::byte>;

}  // namespace ringfeed

// The types of a tensor's elements, with their names and their C++ types.
//
//     assert(dtype_of<float> == parse_dtype("float32"));
#pragma once

#include <complex>
#include <concepts>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace ringfeed {

/// The type of a tensor's elements. The values are those of the wire format.
enum class DType : std::int32_t {
  float32 = 0,
  float16 = 1,
  int8 = 2,
  int32 = 3,
  uint8 = 4,
  int16 = 6,
  uint16 = 7,
  uint32 = 8,
  int64 = 9,
  uint64 = 10,
  float64 = 11,
  boolean = 12,
  string = 13,
  complex64 = 16,
  complex128 = 17,
  bfloat16 = 27,
  int4 = 29,
  uint1 = 30,
  complex32 = 33,
  hifloat8 = 34,
  float8_e5m2 = 35,
  float8_e4m3fn = 36,
  float8_e8m0 = 37,
  float6_e3m2 = 38,
  float6_e2m3 = 39,
  float4_e2m1 = 40,
  float4_e1m2 = 41,
};

/// The enumerator's name, but "bool" for `boolean`; empty if `dtype` is none of them.
std::string_view dtype_name(DType dtype) noexcept;

/// The inverse of dtype_name(). Throws on an unknown name.
DType parse_dtype(std::string_view name);

/// The bits in one element; zero for strings.
unsigned dtype_bits(DType dtype) noexcept;

/// A C++ type that has a dtype.
template <class T>
concept Element = (std::integral<T> && sizeof(T) <= 8 && !std::same_as<T, char>) ||
                  std::same_as<T, float> || std::same_as<T, double> ||
                  std::same_as<T, std::complex<float>> || std::same_as<T, std::complex<double>>;

/// The dtype of a C++ element type.
template <Element T>
inline constexpr DType dtype_of = [] {
  constexpr bool is_signed = std::is_signed_v<T>;
  if (std::same_as<T, bool>) return DType::boolean;
  if (std::floating_point<T>) return sizeof(T) == 4 ? DType::float32 : DType::float64;
  if (!std::integral<T>) return sizeof(T) == 8 ? DType::complex64 : DType::complex128;
  if (sizeof(T) == 1) return is_signed ? DType::int8 : DType::uint8;
  if (sizeof(T) == 2) return is_signed ? DType::int16 : DType::uint16;
  if (sizeof(T) == 4) return is_signed ? DType::int32 : DType::uint32;
  return is_signed ? DType::int64 : DType::uint64;
}();

}  // namespace ringfeed

#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include <ringfeed/dtype.hpp>

namespace ringfeed::detail {

struct DTypeFacts {
  std::string_view name;  // Empty for a code that is not a dtype.
  unsigned bits = 0;
};

inline constexpr auto dtype_table = [] {
  std::array<DTypeFacts, 42> table{};
  const auto add = [&](DType dtype, std::string_view name, unsigned bits) {
    table[static_cast<std::size_t>(dtype)] = {name, bits};
  };
  table.fill({"", 0});
  add(DType::float32, "float32", 32);
  add(DType::float16, "float16", 16);
  add(DType::int8, "int8", 8);
  add(DType::int32, "int32", 32);
  add(DType::uint8, "uint8", 8);
  add(DType::int16, "int16", 16);
  add(DType::uint16, "uint16", 16);
  add(DType::uint32, "uint32", 32);
  add(DType::int64, "int64", 64);
  add(DType::uint64, "uint64", 64);
  add(DType::float64, "float64", 64);
  add(DType::boolean, "bool", 8);
  add(DType::string, "string", 0);
  add(DType::complex64, "complex64", 64);
  add(DType::complex128, "complex128", 128);
  add(DType::bfloat16, "bfloat16", 16);
  add(DType::int4, "int4", 4);
  add(DType::uint1, "uint1", 1);
  add(DType::complex32, "complex32", 32);
  add(DType::hifloat8, "hifloat8", 8);
  add(DType::float8_e5m2, "float8_e5m2", 8);
  add(DType::float8_e4m3fn, "float8_e4m3fn", 8);
  add(DType::float8_e8m0, "float8_e8m0", 8);
  add(DType::float6_e3m2, "float6_e3m2", 6);
  add(DType::float6_e2m3, "float6_e2m3", 6);
  add(DType::float4_e2m1, "float4_e2m1", 4);
  add(DType::float4_e1m2, "float4_e1m2", 4);
  return table;
}();

inline DTypeFacts facts_of(DType dtype) noexcept {
  const auto code = static_cast<std::uint32_t>(dtype);
  return code < dtype_table.size() ? dtype_table[code] : DTypeFacts{};
}

/// Far beyond any real tensor, and small enough that sizes in bits cannot overflow.
inline constexpr std::uint64_t max_elements = std::uint64_t{1} << 56U;

/// The product of `dims`, unless one is negative or those that are not zero pass max_elements.
inline std::optional<std::size_t> count_elements(std::span<const std::int64_t> dims) noexcept {
  std::uint64_t product = 1;
  bool empty = false;
  for (const std::int64_t dim : dims) {
    if (dim == 0) {
      empty = true;
    } else if (dim < 0 ||
               __builtin_mul_overflow(product, static_cast<std::uint64_t>(dim), &product) ||
               product > max_elements) {
      return std::nullopt;
    }
  }
  return empty ? 0 : product;
}

/// Elements narrower than a byte are packed, and the last byte is padded.
inline std::size_t payload_bytes(DType dtype, std::size_t elements) noexcept {
  return (elements * facts_of(dtype).bits + 7) / 8;
}

}  // namespace ringfeed::detail

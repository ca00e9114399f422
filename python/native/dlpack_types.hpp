#pragma once

#include <nanobind/ndarray.h>

#include <array>
#include <optional>

#include <ringfeed/dtype.hpp>

namespace ringfeed::python {

using DlpackCode = nanobind::dlpack::dtype_code;

inline constexpr std::array<std::pair<DType, DlpackCode>, 19> dlpack_codes{{
    {DType::float32, DlpackCode::Float},
    {DType::int64, DlpackCode::Int},
    {DType::uint8, DlpackCode::UInt},
    {DType::float64, DlpackCode::Float},
    {DType::int32, DlpackCode::Int},
    {DType::boolean, DlpackCode::Bool},
    {DType::float16, DlpackCode::Float},
    {DType::bfloat16, DlpackCode::Bfloat},
    {DType::int8, DlpackCode::Int},
    {DType::int16, DlpackCode::Int},
    {DType::uint16, DlpackCode::UInt},
    {DType::uint32, DlpackCode::UInt},
    {DType::uint64, DlpackCode::UInt},
    {DType::complex32, DlpackCode::Complex},
    {DType::complex64, DlpackCode::Complex},
    {DType::complex128, DlpackCode::Complex},
    {DType::float8_e5m2, DlpackCode::Float8_E5M2},
    {DType::float8_e4m3fn, DlpackCode::Float8_E4M3FN},
    {DType::float8_e8m0, DlpackCode::Float8_E8M0FNU},
}};

inline std::optional<nanobind::dlpack::dtype> to_dlpack_type(DType dtype) {
  for (const auto& [each, code] : dlpack_codes) {
    if (each != dtype) continue;
    return nanobind::dlpack::dtype{static_cast<std::uint8_t>(code),
                                   static_cast<std::uint8_t>(dtype_bits(dtype)), 1};
  }
  return std::nullopt;
}

inline std::optional<DType> from_dlpack_type(nanobind::dlpack::dtype type) {
  for (const auto& [dtype, code] : dlpack_codes) {
    if (type.code == static_cast<std::uint8_t>(code) && type.bits == dtype_bits(dtype) &&
        type.lanes == 1) {
      return dtype;
    }
  }
  return std::nullopt;
}

}  // namespace ringfeed::python

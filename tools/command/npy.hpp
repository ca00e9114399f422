// NumPy's .npy files: a magic string, a version, a Python dict, then the elements.
#pragma once

#include <array>
#include <string>
#include <vector>

#include <ringfeed/tensor_view.hpp>

#include "files.hpp"
#include "progress.hpp"

namespace ringfeed::tools {

/// The wire format has one kind of string. As in the Python package, a tag on the tensor tells
/// NumPy's: this, and then the likes of "|S5" or "<U12".
inline constexpr std::string_view strings_tag = "numpy.strings ";
std::string strings_descr(bool text, std::size_t length);

struct NpyType {
  std::string_view code;
  DType dtype;
};

inline constexpr std::array<NpyType, 14> npy_types{{{"b1", DType::boolean},
                                                    {"i1", DType::int8},
                                                    {"i2", DType::int16},
                                                    {"i4", DType::int32},
                                                    {"i8", DType::int64},
                                                    {"u1", DType::uint8},
                                                    {"u2", DType::uint16},
                                                    {"u4", DType::uint32},
                                                    {"u8", DType::uint64},
                                                    {"f2", DType::float16},
                                                    {"f4", DType::float32},
                                                    {"f8", DType::float64},
                                                    {"c8", DType::complex64},
                                                    {"c16", DType::complex128}}};

struct NpyHeader {
  TensorSpec spec{};
  char kind = 0;  // NumPy's letter.
  std::size_t element_bytes = 0;
  std::size_t elements = 0;
  bool big_endian = false;
  bool fortran_order = false;

  std::size_t data_bytes() const { return elements * element_bytes; }
};

/// Also checks the length of what follows, unless `input` is a pipe.
NpyHeader read_npy_header(Input& input);
[[noreturn]] void refuse_npy_length(const Input& input, const NpyHeader& header, bool too_long);

/// Reads the elements into `room`, little-endian and in row-major order.
void read_npy_elements(Input& input, const NpyHeader& header, MutableBytes room,
                       Progress& progress);
/// Reads an array of strings as a tensor's payload.
std::vector<std::byte> read_npy_strings(Input& input, const NpyHeader& header, Progress& progress);

/// Whether NumPy has this dtype. Any other is written as raw bytes.
bool numpy_knows(DType dtype);
/// Strings are written as their `tag` says if they can be; otherwise as text if they are UTF-8.
void write_npy(const std::string& path, const TensorView& tensor, std::string_view tag);

}  // namespace ringfeed::tools

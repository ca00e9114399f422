#include <ringfeed/tensor_view.hpp>

#include "dtype_table.hpp"
#include "fail.hpp"
#include "strings.hpp"

namespace ringfeed {
namespace detail {
namespace {

std::size_t checked_elements(DType dtype, const Shape& shape) {
  if (facts_of(dtype).name.empty()) {
    fail(Errc::invalid_argument, "{} is not a dtype; use a DType", static_cast<int>(dtype));
  }
  if (shape.size() > Shape::max_rank) {
    fail(Errc::too_large, "a tensor has rank {}; reshape it to {} dims at most", shape.size(),
         Shape::max_rank);
  }
  const auto elements = count_elements(shape);
  if (!elements) {
    fail(Errc::invalid_argument, "a shape has a negative dim or more than 2^56 elements");
  }
  return *elements;
}

[[gnu::noinline]] void check_any_tensor(DType dtype, const Shape& shape, Bytes bytes) {
  const std::size_t elements = checked_elements(dtype, shape);
  if (dtype == DType::string) {
    if (const auto fault = strings_fault(shape, bytes)) {
      fail(Errc::invalid_argument, "{}; build the payload with pack_strings()", *fault);
    }
  } else if (payload_bytes(dtype, elements) != bytes.size()) {
    fail(Errc::invalid_argument, "{} elements of {} take {} bytes, not {}; check the shape",
         elements, dtype_name(dtype), payload_bytes(dtype, elements), bytes.size());
  }
}

}  // namespace

// Each send pays for this, so good numbers pass without a call.
void check_tensor(DType dtype, const Shape& shape, Bytes bytes) {
  const auto elements = count_elements(shape);
  if (facts_of(dtype).bits == 0 || !elements || shape.size() > Shape::max_rank ||
      payload_bytes(dtype, *elements) != bytes.size()) {
    check_any_tensor(dtype, shape, bytes);
  }
}

void check_cast(DType dtype, DType wanted, const void* data, std::size_t alignment) {
  if (dtype != wanted) {
    fail(Errc::invalid_argument, "the tensor holds {}, not {}; ask for that type, or use bytes()",
         dtype_name(dtype), dtype_name(wanted));
  }
  if ((reinterpret_cast<std::uintptr_t>(data) & (alignment - 1)) != 0) {
    fail(Errc::invalid_argument, "the tensor is not aligned for {}; copy it out of bytes()",
         dtype_name(dtype));
  }
}

}  // namespace detail

std::size_t size_bytes(const TensorSpec& spec) {
  if (spec.dtype == DType::string) {
    detail::fail(Errc::invalid_argument, "a shape does not tell the size of strings; use send()");
  }
  return detail::payload_bytes(spec.dtype, detail::checked_elements(spec.dtype, spec.shape));
}

}  // namespace ringfeed

#include <ringfeed/dtype.hpp>

#include "dtype_table.hpp"
#include "fail.hpp"
#include "text.hpp"

namespace ringfeed {

std::string_view dtype_name(DType dtype) noexcept { return detail::facts_of(dtype).name; }

unsigned dtype_bits(DType dtype) noexcept { return detail::facts_of(dtype).bits; }

DType parse_dtype(std::string_view name) {
  for (std::size_t code = 0; code < detail::dtype_table.size(); ++code) {
    if (!name.empty() && detail::dtype_table[code].name == name) return static_cast<DType>(code);
  }
  detail::fail(Errc::invalid_argument, "{} is not a dtype; use a name like float32, int64 or bool",
               detail::quote(name));
}

}  // namespace ringfeed

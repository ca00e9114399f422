#include <charconv>

#include <ringfeed/device.hpp>

#include "back_ends.hpp"
#include "fail.hpp"
#include "text.hpp"

namespace ringfeed {

std::shared_ptr<Device> open_device(std::string_view name) {
  if (name == "auto") return open_device(list_devices().front());
  if (name == "host") return detail::open_host_device();
  if (name == "cuda") return detail::open_cuda_device(0);
  if (constexpr std::string_view prefix = "cuda:"; name.starts_with(prefix)) {
    int ordinal = -1;
    const char* const end = name.data() + name.size();
    const char* const parsed = std::from_chars(name.data() + prefix.size(), end, ordinal).ptr;
    if (parsed == end && ordinal >= 0) return detail::open_cuda_device(ordinal);
  }
  detail::fail(Errc::no_device, "{} is not a device; use host, cuda:N or auto",
               detail::quote(name));
}

std::vector<std::string> list_devices() {
  std::vector<std::string> names;
  try {
    for (int ordinal = 0, count = detail::count_cuda_devices(); ordinal < count; ++ordinal) {
      names.push_back("cuda:" + std::to_string(ordinal));
    }
  } catch (const Error& error) {
    if (error.code() != Errc::no_device) throw;
  }
  names.emplace_back("host");
  return names;
}

}  // namespace ringfeed

#include <charconv>

#include <ringfeed/device.hpp>

#include "back_ends.hpp"
#include "fail.hpp"
#include "text.hpp"

namespace ringfeed {
namespace {

// N in "kind:N", and 0 for "kind" alone.
std::optional<int> ordinal_in(std::string_view name, std::string_view kind) {
  if (name == kind) return 0;
  if (!name.starts_with(kind) || name[kind.size()] != ':') return std::nullopt;
  int ordinal = -1;
  const char* const end = name.data() + name.size();
  const char* const parsed = std::from_chars(name.data() + kind.size() + 1, end, ordinal).ptr;
  return parsed == end && ordinal >= 0 ? std::optional(ordinal) : std::nullopt;
}

// What `count` gives, or none if the driver is missing.
template <class Count>
Count if_present(Count (*count)()) {
  try {
    return count();
  } catch (const Error& error) {
    if (error.code() != Errc::no_device) throw;
    return {};
  }
}

// It starts no OpenCL driver where CUDA will do.
std::shared_ptr<Device> open_best() {
  if (if_present(detail::count_cuda_devices) != 0) return detail::open_cuda_device(0);
  if (if_present(detail::count_opencl_devices).others != 0) return detail::open_opencl_device(0);
  return detail::open_host_device();
}

}  // namespace

std::shared_ptr<Device> open_device(std::string_view name) {
  if (name == "auto") return open_best();
  if (name == "host") return detail::open_host_device();
  if (const auto ordinal = ordinal_in(name, "cuda")) return detail::open_cuda_device(*ordinal);
  if (const auto ordinal = ordinal_in(name, "opencl")) return detail::open_opencl_device(*ordinal);
  detail::fail(Errc::no_device, "{} is not a device; use host, cuda:N, opencl:N or auto",
               detail::quote(name));
}

std::vector<std::string> list_devices() {
  std::vector<std::string> names;
  const auto add = [&](const char* kind, int first, int count) {
    for (int ordinal = first; ordinal < first + count; ++ordinal) {
      names.push_back(detail::format("{}:{}", kind, ordinal));
    }
  };
  add("cuda", 0, if_present(detail::count_cuda_devices));
  const detail::OpenClCount opencl = if_present(detail::count_opencl_devices);
  add("opencl", 0, opencl.others);
  names.emplace_back("host");
  add("opencl", opencl.others, opencl.cpus);
  return names;
}

}  // namespace ringfeed

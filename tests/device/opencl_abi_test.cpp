// Our own declarations of OpenCL's ABI, against Khronos's header.
#include <CL/cl.h>

#include "device/abi.hpp"
#include "opencl_api.hpp"
#include "support/testing.hpp"

namespace ours = ringfeed::detail::opencl;

TEST_CASE("each function has the signature that cl.h gives it") {
#define CHECK_FUNCTION(result, member, symbol, ...) \
  CHECK(same_signature<decltype(ours::Api::member), decltype(&(symbol))>);
  RINGFEED_OPENCL_FUNCTIONS(CHECK_FUNCTION)
}

TEST_CASE("each constant has the value that cl.h gives it") {
  const std::vector<std::pair<std::int64_t, std::int64_t>> constants{
      {ours::success, CL_SUCCESS},
      {ours::allocation_failure, CL_MEM_OBJECT_ALLOCATION_FAILURE},
      {ours::out_of_resources, CL_OUT_OF_RESOURCES},
      {ours::out_of_host_memory, CL_OUT_OF_HOST_MEMORY},
      {ours::invalid_buffer_size, CL_INVALID_BUFFER_SIZE},
      {ours::complete, CL_COMPLETE},
      {ours::cpu_devices, CL_DEVICE_TYPE_CPU},
      {ours::all_devices, CL_DEVICE_TYPE_ALL},
      {ours::read_write, CL_MEM_READ_WRITE},
      {ours::content_undefined, CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED},
      {ours::device_type, CL_DEVICE_TYPE},
      {ours::device_name, CL_DEVICE_NAME},
      {ours::context_platform, CL_CONTEXT_PLATFORM},
      {ours::event_status, CL_EVENT_COMMAND_EXECUTION_STATUS}};
  for (const auto& constant : constants) CHECK(constant.first == constant.second);
}

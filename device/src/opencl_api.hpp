// The part of OpenCL 1.2's ABI that ringfeed uses, so that building needs no headers.
// tests/device/opencl_abi_test.cpp compares it with CL/cl.h.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ringfeed::detail::opencl {

using Int = std::int32_t;
using Uint = std::uint32_t;
using Bits = std::uint64_t;

inline constexpr Int success = 0;
inline constexpr Int allocation_failure = -4;
inline constexpr Int out_of_resources = -5;
inline constexpr Int out_of_host_memory = -6;
inline constexpr Int invalid_buffer_size = -61;
/// Of an event. Above it is still to come, and below it has failed.
inline constexpr Int complete = 0;

inline constexpr Bits cpu_devices = 0x2;
inline constexpr Bits all_devices = 0xffff'ffff;
inline constexpr Bits read_write = 0x1;
inline constexpr Bits content_undefined = 0x2;

inline constexpr Uint device_type = 0x1000;
inline constexpr Uint device_name = 0x102b;
inline constexpr Uint context_platform = 0x1084;
inline constexpr Uint event_status = 0x11d3;

using Platform = struct ClPlatform*;
using DeviceId = struct ClDevice*;
using Context = struct ClContext*;
using Queue = struct ClQueue*;
using Memory = struct ClMemory*;
using Event = struct ClEvent*;
using Notify = void (*)(const char*, const void*, std::size_t, void*);

// X(result, member, symbol, parameters...)
// clang-format off
#define RINGFEED_OPENCL_FUNCTIONS(X)                                                              \
  X(Int,     platforms,       clGetPlatformIDs,      Uint, Platform*, Uint*)                      \
  X(Int,     devices,         clGetDeviceIDs,        Platform, Bits, Uint, DeviceId*, Uint*)      \
  X(Int,     device_info,     clGetDeviceInfo,       DeviceId, Uint, std::size_t, void*,          \
                                                     std::size_t*)                                \
  X(Context, context_create,  clCreateContext,       const std::intptr_t*, Uint, const DeviceId*, \
                                                     Notify, void*, Int*)                         \
  X(Int,     context_release, clReleaseContext,      Context)                                     \
  X(Queue,   queue_create,    clCreateCommandQueue,  Context, DeviceId, Bits, Int*)               \
  X(Int,     queue_retain,    clRetainCommandQueue,  Queue)                                       \
  X(Int,     queue_release,   clReleaseCommandQueue, Queue)                                       \
  X(Int,     flush,           clFlush,               Queue)                                       \
  X(Int,     finish,          clFinish,              Queue)                                       \
  X(Memory,  buffer_create,   clCreateBuffer,        Context, Bits, std::size_t, void*, Int*)     \
  X(Int,     buffer_release,  clReleaseMemObject,    Memory)                                      \
  X(Int,     migrate,         clEnqueueMigrateMemObjects, Queue, Uint, const Memory*, Bits, Uint, \
                                                     const Event*, Event*)                        \
  X(Int,     write,           clEnqueueWriteBuffer,  Queue, Memory, Uint, std::size_t,            \
                                           std::size_t, const void*, Uint, const Event*, Event*)  \
  X(Int,     read,            clEnqueueReadBuffer,   Queue, Memory, Uint, std::size_t,            \
                                           std::size_t, void*, Uint, const Event*, Event*)        \
  X(Int,     marker,          clEnqueueMarkerWithWaitList,  Queue, Uint, const Event*, Event*)    \
  X(Int,     barrier,         clEnqueueBarrierWithWaitList, Queue, Uint, const Event*, Event*)    \
  X(Int,     event_info,      clGetEventInfo,        Event, Uint, std::size_t, void*,             \
                                                     std::size_t*)                                \
  X(Int,     event_wait,      clWaitForEvents,       Uint, const Event*)                          \
  X(Int,     event_release,   clReleaseEvent,        Event)
// clang-format on

struct Api {
#define RINGFEED_DECLARE(result, member, symbol, ...) result (*member)(__VA_ARGS__);  // NOLINT
  RINGFEED_OPENCL_FUNCTIONS(RINGFEED_DECLARE)
#undef RINGFEED_DECLARE
};

}  // namespace ringfeed::detail::opencl

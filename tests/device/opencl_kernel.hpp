#pragma once

#include <CL/cl.h>

#include <bit>

#include "device/drains.hpp"

namespace test {

inline std::shared_ptr<Device> opencl_or_skip() {
  try {
    return open_device("opencl");
  } catch (const Error& error) {
    if (error.code() != Errc::no_device) throw;
    std::printf("skipped: %s\n", error.what());
    std::exit(77);
  }
}

/// An application's queue and program, in the context of a ringfeed device.
class Kernels {
 public:
  Kernels(const Device& device, const char* source)
      : context_(static_cast<cl_context>(device.context())) {
    cl_device_id id = nullptr;
    check(clGetContextInfo(context_, CL_CONTEXT_DEVICES, sizeof(void*), &id, nullptr));
    queue_ = clCreateCommandQueue(context_, id, 0, nullptr);
    program_ = clCreateProgramWithSource(context_, 1, &source, nullptr, nullptr);
    check(clBuildProgram(program_, 1, &id, "", nullptr, nullptr));
  }
  Kernels(const Kernels&) = delete;
  Kernels& operator=(const Kernels&) = delete;
  ~Kernels() {
    release();
    clFinish(queue_);
    clReleaseProgram(program_);
    clReleaseCommandQueue(queue_);
  }

  std::uintptr_t stream() const { return std::bit_cast<std::uintptr_t>(queue_); }

  /// Nothing that is launched from now on runs until release().
  void hold() {
    gate_ = clCreateUserEvent(context_, nullptr);
    check(clEnqueueBarrierWithWaitList(queue_, 1, &gate_, nullptr));
  }
  void release() {
    if (gate_ == nullptr) return;
    clSetUserEventStatus(gate_, CL_COMPLETE);
    clReleaseEvent(std::exchange(gate_, nullptr));
  }

  /// Runs `groups` groups of `group_size`. It does not wait.
  template <class... Arguments>
  void launch(const char* name, std::size_t groups, std::size_t group_size,
              const Arguments&... arguments) {
    cl_kernel kernel = clCreateKernel(program_, name, nullptr);
    cl_uint index = 0;
    (check(clSetKernelArg(kernel, index++, sizeof arguments, &arguments)), ...);
    const std::size_t items = groups * group_size;
    check(clEnqueueNDRangeKernel(queue_, kernel, 1, nullptr, &items, &group_size, 0, nullptr,
                                 nullptr));
    clReleaseKernel(kernel);
  }

 private:
  static void check(cl_int result) { expect(result == CL_SUCCESS, "an OpenCL call succeeds"); }

  cl_context context_;
  cl_command_queue queue_ = nullptr;
  cl_program program_ = nullptr;
  cl_event gate_ = nullptr;
};

}  // namespace test

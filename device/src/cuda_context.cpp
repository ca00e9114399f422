#include "cuda_context.hpp"

#include "back_ends.hpp"
#include "fail.hpp"

namespace ringfeed::detail {

int count_cuda_devices() {
  int count = 0;
  if (const cuda::Result result = cuda::load().device_count(&count); result != cuda::success) {
    fail(Errc::no_device, "CUDA cannot count its GPUs (error {}); check the driver with nvidia-smi",
         static_cast<unsigned>(result));
  }
  return count;
}

CudaContext::CudaContext(int ordinal) : api_(cuda::load()), name_(format("cuda:{}", ordinal)) {
  if (const int count = count_cuda_devices(); ordinal >= count) {
    fail(Errc::no_device, "there is no {}, as CUDA sees {} GPUs; check CUDA_VISIBLE_DEVICES", name_,
         count);
  }
  check(api_.device_get(&device_, ordinal), "find the GPU");
  check(api_.context_retain(&context_, device_), "make a context");
}

CudaContext::~CudaContext() {
  if (!origin_.inherited()) api_.context_release(device_);
}

void CudaContext::refuse(cuda::Result result, const char* action) const {
  const char* error = nullptr;
  if (api_.error_name(result, &error) != cuda::success || error == nullptr) error = "an error";
  fail(Errc::device_failed,
       "{} cannot {}: {} ({}). Any kernel in this process may be the cause; check nvidia-smi and "
       "restart the process",
       name_, action, error, static_cast<unsigned>(result));
}

CudaContext::Scope::Scope(const CudaContext& context) noexcept : context_(context) {
  if (context.origin_.inherited()) return;
  result_ = context.api_.context_push(context.context_);
  exchanged_ = entered() && context.api_.exchange_capture_mode(&mode_) == cuda::success;
}

CudaContext::Scope::~Scope() {
  if (exchanged_) context_.api_.exchange_capture_mode(&mode_);
  cuda::Context ours = nullptr;
  if (entered()) context_.api_.context_pop(&ours);
}

CudaContext::CheckedScope::CheckedScope(const CudaContext& context) : Scope(context) {
  context.origin_.require("CUDA device");
  context.check(result(), "enter its context");
}

}  // namespace ringfeed::detail

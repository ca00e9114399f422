#include "cuda_api.hpp"

#include <dlfcn.h>

#include "fail.hpp"
#include "text.hpp"

namespace ringfeed::detail::cuda {
namespace {

template <class Function>
void resolve(void* library, const char* symbol, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, symbol));
  if (function == nullptr) {
    fail(Errc::no_device, "libcuda.so.1 lacks {}; install a driver for CUDA 11 or later", symbol);
  }
}

const char* explain_init(Result result) {
  switch (result) {
    case not_initialized:
      return "this process was forked after CUDA started; use the GPU in the parent, or spawn";
    case stub_library:
      return "libcuda.so.1 is the toolkit's stub; take its directory off LD_LIBRARY_PATH";
    case no_device: return "it finds no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES";
    default: return "check the driver with nvidia-smi";
  }
}

}  // namespace

Api load() {
  // Never closed: the driver has threads of its own.
  void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    fail(Errc::no_device, "there is no CUDA driver ({}); install one, or use the device \"host\"",
         printable(dlerror()));
  }
  Api api{};
#define RINGFEED_RESOLVE(member, symbol, ...) resolve(library, #symbol, api.member);
  RINGFEED_CUDA_FUNCTIONS(RINGFEED_RESOLVE)
#undef RINGFEED_RESOLVE

  if (const Result result = api.init(0); result != success) {
    fail(Errc::no_device, "CUDA does not start (error {}): {}", static_cast<unsigned>(result),
         explain_init(result));
  }
  return api;
}

}  // namespace ringfeed::detail::cuda

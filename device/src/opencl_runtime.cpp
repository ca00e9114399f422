#include "opencl_runtime.hpp"

#include <algorithm>
#include <array>
#include <csignal>

#include "fail.hpp"
#include "shared_library.hpp"

namespace ringfeed::detail::opencl {
namespace {

// Starting PoCL lets LLVM take these over from the application. SIGFPE is left to it, as that is
// how its kernels survive a division by zero.
class KeptSignalHandlers : boost::noncopyable {
 public:
  KeptSignalHandlers() noexcept {
    for (std::size_t each = 0; each < kept.size(); ++each) {
      sigaction(kept[each], nullptr, &actions_[each]);
    }
  }
  ~KeptSignalHandlers() {
    for (std::size_t each = 0; each < kept.size(); ++each) {
      sigaction(kept[each], &actions_[each], nullptr);
    }
  }

 private:
  static constexpr std::array kept{SIGHUP,  SIGINT,  SIGQUIT, SIGILL,  SIGTRAP,
                                   SIGABRT, SIGBUS,  SIGUSR1, SIGSEGV, SIGUSR2,
                                   SIGPIPE, SIGTERM, SIGXCPU, SIGXFSZ, SIGSYS};
  std::array<struct sigaction, kept.size()> actions_{};
};

// `list(room, handles, count)` is one of OpenCL's two listing calls. Having none is an error to it.
template <class Handle, class List>
std::vector<Handle> listed_by(List list) {
  Uint count = 0;
  if (list(0, nullptr, &count) != success || count == 0) return {};
  std::vector<Handle> handles(count);
  if (list(count, handles.data(), nullptr) != success) return {};
  return handles;
}

Runtime start() {
  const KeptSignalHandlers handlers;
  Runtime runtime;
  Api& api = runtime.api;
  const SharedLibrary library("libOpenCL.so.1", "OpenCL", "OpenCL 1.2");
#define RINGFEED_RESOLVE(result, member, symbol, ...) library.resolve(#symbol, api.member);
  RINGFEED_OPENCL_FUNCTIONS(RINGFEED_RESOLVE)
#undef RINGFEED_RESOLVE

  for (Platform platform : listed_by<Platform>(api.platforms)) {
    const auto list_devices = [&](Uint room, DeviceId* ids, Uint* count) {
      return api.devices(platform, all_devices, room, ids, count);
    };
    for (DeviceId id : listed_by<DeviceId>(list_devices)) {
      Bits type = cpu_devices;
      api.device_info(id, device_type, sizeof type, &type, nullptr);
      runtime.devices.push_back({platform, id, (type & cpu_devices) != 0});
    }
  }
  std::stable_partition(runtime.devices.begin(), runtime.devices.end(),
                        [](const Runtime::Found& device) { return !device.is_cpu; });
  return runtime;
}

}  // namespace

const Runtime& runtime() {
  // Never destroyed, as a tensor may be dropped while the process exits.
  static const Runtime& only = *new Runtime(start());
  if (only.origin.inherited()) {
    fail(Errc::no_device,
         "this process was forked after OpenCL started; use the device in the parent, or spawn");
  }
  return only;
}

}  // namespace ringfeed::detail::opencl

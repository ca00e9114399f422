#include "cuda_pins.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include "scope_exit.hpp"

namespace ringfeed::detail {
namespace {

struct Pins {
  struct Pin {
    std::shared_ptr<const CudaContext> context;  // The registration ends with it.
    std::size_t users = 0;
  };

  std::mutex mutex;
  std::map<std::pair<const std::byte*, std::size_t>, Pin> by_range;
};

// Never destroyed, as a drain may be running while the process exits.
Pins& pins() {
  static Pins& only = *new Pins;
  return only;
}

bool register_pages(const CudaContext& context, Bytes pages, bool read_only) {
  const cuda::Result result = context.api().register_host(
      const_cast<std::byte*>(pages.data()), pages.size(),
      cuda::register_portable | (read_only ? cuda::register_read_only : 0));
  // Some systems cap pinned memory, some files cannot be pinned, and the application may have
  // pinned these pages itself.
  constexpr std::array refusals{cuda::invalid_value,    cuda::out_of_memory,
                                cuda::operating_system, cuda::already_registered,
                                cuda::not_permitted,    cuda::not_supported};
  if (std::ranges::find(refusals, result) != refusals.end()) return false;
  context.check(result, "register memory");
  return true;
}

}  // namespace

bool pin_pages(const std::shared_ptr<const CudaContext>& context, Bytes pages, bool read_only) {
  const CudaContext::CheckedScope scope(*context);
  const std::lock_guard lock(pins().mutex);
  const auto found =
      pins().by_range.try_emplace({pages.data(), pages.size()}, Pins::Pin{context}).first;
  const ScopeExit drop_unused([&] {
    if (found->second.users == 0) pins().by_range.erase(found);
  });
  if (found->second.users == 0 && !register_pages(*context, pages, read_only)) return false;
  ++found->second.users;
  return true;
}

void unpin_pages(Bytes pages) noexcept {
  const std::lock_guard lock(pins().mutex);
  const auto found = pins().by_range.find({pages.data(), pages.size()});
  if (found == pins().by_range.end() || --found->second.users != 0) return;
  const CudaContext& context = *found->second.context;
  if (const CudaContext::Scope scope(context); scope.entered()) {
    context.api().unregister_host(const_cast<std::byte*>(pages.data()));
  }
  pins().by_range.erase(found);
}

}  // namespace ringfeed::detail

#include <ringfeed/stacks.hpp>

#include "fail.hpp"

namespace ringfeed::detail {

void refuse_stack(StackFault fault, std::int64_t handle, std::int64_t limit) {
  switch (fault) {
    case StackFault::closed:
      fail(Errc::invalid_argument, "stack {} is closed; open it again first", handle);
    case StackFault::empty:
      fail(Errc::invalid_argument, "stack {} is empty; push before you pop", handle);
    case StackFault::full:
      fail(Errc::too_large, "stack {} is at its limit of {}; pop first, or raise the limit", handle,
           limit);
    case StackFault::fixed_limit:
      fail(Errc::invalid_argument, "stack {} was declared with a limit of {}; give no other",
           handle, limit);
    case StackFault::unknown: break;
  }
  fail(Errc::invalid_argument, "there is no stack {}; declare it first", handle);
}

}  // namespace ringfeed::detail

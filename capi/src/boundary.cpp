#include "boundary.hpp"

#include <array>
#include <cstdio>

namespace ringfeed::detail::acltdt {
namespace {

thread_local std::array<char, 1024> last_error{};

}  // namespace

aclError refuse(aclError code, const char* message) noexcept {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return code;
}

aclError refuse_current_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    switch (error.code()) {
      case Errc::invalid_argument: return refuse(ACL_ERROR_INVALID_PARAM, error.what());
      case Errc::out_of_shared_memory: return refuse(ACL_ERROR_BAD_ALLOC, error.what());
      default: return refuse(ACL_ERROR_FAILURE, error.what());
    }
  } catch (const std::bad_alloc&) {
    return refuse(ACL_ERROR_BAD_ALLOC, "this process is out of memory");
  } catch (const std::exception& error) {
    return refuse(ACL_ERROR_FAILURE, error.what());
  }
}

}  // namespace ringfeed::detail::acltdt

const char* ringfeed_acltdt_last_error() { return ringfeed::detail::acltdt::last_error.data(); }

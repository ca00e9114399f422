// Where exceptions stop.
#pragma once

#include <acl/acl_tdt.h>

#include <type_traits>

#include "fail.hpp"

namespace ringfeed::detail::acltdt {

/// Keeps `message` for ringfeed_acltdt_last_error(), and returns `code`.
aclError refuse(aclError code, const char* message) noexcept;
/// The same for the exception that is being handled.
aclError refuse_current_exception() noexcept;

/// What `body` returns; or if it throws, an aclError or null.
template <class Body>
auto guarded(Body body) -> decltype(body()) {
  try {
    return body();
  } catch (const std::exception&) {  // Not `...`, which would also stop a thread's cancellation.
    const aclError code = refuse_current_exception();
    if constexpr (std::is_pointer_v<decltype(body())>) {
      return nullptr;
    } else {
      return code;
    }
  }
}

template <class T>
T& not_null(T* pointer, const char* what) {
  if (pointer == nullptr) fail(Errc::invalid_argument, "the {} is null", what);
  return *pointer;
}

}  // namespace ringfeed::detail::acltdt

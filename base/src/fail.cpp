#include "fail.hpp"

#include <cerrno>
#include <system_error>

#include <fmt/format.h>

namespace ringfeed::detail {
namespace {

const char* remedy_for(int error) {
  switch (error) {
    case EMFILE:
    case ENFILE: return "; close some files or raise `ulimit -n`";
    case ENOMEM: return "; lower the channel's capacity, or raise `ulimit -v` or vm.max_map_count";
    case EACCES:
    case EPERM: return "; run as the channel's owner, or create it with a wider mode";
    default: return "";
  }
}

}  // namespace

std::string vformat(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

void throw_error(Errc code, const std::string& message) {
  switch (code) {
    case Errc::malformed_message: throw FormatError(message);
    case Errc::receiver_gone: throw ReceiverGone(message);
    case Errc::stopped: throw Stopped(message);
    default: throw Error(code, message);
  }
}

void fail_system(int error, const std::string& action) {
  fail(Errc::system, "cannot {}: {}{}", action, std::generic_category().message(error),
       remedy_for(error));
}

}  // namespace ringfeed::detail

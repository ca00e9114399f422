#include "clean.hpp"

#include "discovery.hpp"
#include "terminal.hpp"

namespace ringfeed::tools {
namespace {

bool remove_if_dead(const std::string& name) {
  if (!remove_unused_channel(name)) return false;
  print(format("Removed channel {} ({}).\n", quote(name),
               printable(channel_path(channel_directory(), name))));
  return true;
}

bool may_remove(const std::string& name) {
  struct stat status {};
  return lstat(channel_path(channel_directory(), name).c_str(), &status) == 0 &&
         (status.st_uid == geteuid() || geteuid() == 0);
}

}  // namespace

bool clean(const std::optional<std::string>& name) {
  if (name) {
    if (remove_if_dead(*name)) return true;
    complain(format("channel {} is in use, so it stays; end its processes first", quote(*name)));
    return false;
  }
  std::size_t removed = 0;
  std::size_t in_use = 0;
  bool succeeded = true;
  for (const std::string& each : channel_names(channel_directory())) {
    try {
      if (may_remove(each)) ++(remove_if_dead(each) ? removed : in_use);
    } catch (const Error& error) {
      if (error.code() != Errc::no_channel) complain(error.what());
      succeeded &= error.code() != Errc::system;
    }
  }
  print(format("{} removed, {} in use.\n", counted(removed, "channel"), in_use));
  return succeeded;
}

}  // namespace ringfeed::tools

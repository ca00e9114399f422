#include "clean.hpp"

#include "address.hpp"
#include "discovery.hpp"
#include "terminal.hpp"

namespace ringfeed::tools {
namespace {

// It asks only for the magic number, so that it also removes what is corrupt or of another version.
bool remove_if_dead(const std::string& name) {
  const Address address(name);
  const Descriptor file = address.is_name() ? address.find() : Descriptor();
  if (!file) fail(Errc::no_channel, "there is no channel named {} to remove", quote(name));
  if (!has_segment_magic(file)) {
    fail(Errc::not_a_segment, "{} is not a ringfeed segment, so it stays", address.label());
  }
  // With this lock, no receiver is replacing it meanwhile.
  ByteLocks presence(file);
  if (!presence.try_hold(name_byte) || presence.held_by_another(0, 0)) return false;
  address.remove(file, presence);
  print(format("Removed {}.\n", address.label()));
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

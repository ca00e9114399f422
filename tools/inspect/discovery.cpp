#include "discovery.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

#include "files.hpp"

namespace ringfeed::tools {
namespace {

using Openings = std::map<FileIdentity, std::vector<Opening>>;

std::optional<FileIdentity> identity_at(const std::string& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) return std::nullopt;
  return identity_of(status);
}

Channel make_channel(std::optional<std::string> name, const std::string& path, Descriptor file,
                     Openings& openings) {
  if (!has_segment_magic(file)) {
    fail(Errc::not_a_segment, "{} is not a ringfeed segment; for a saved message, use --file",
         quote(path));
  }
  SegmentFile segment(std::move(file), quote(path));
  const FileIdentity identity = identity_of(segment.status());
  return {std::move(name), path, identity, std::move(segment),
          std::exchange(openings[identity], {})};
}

Channel open_requested(const std::string& text, Openings& openings) {
  const bool is_name = text.find('/') == std::string::npos;
  // A handle is "/proc/PID/fd/N@INODE".
  const std::size_t at = text.starts_with("/proc/") ? text.find('@') : std::string::npos;
  const std::string path = is_name ? channel_path(channel_directory(), text) : text.substr(0, at);
  Descriptor file = open_plain(path);
  if (!file && errno == ENOENT && is_name) {
    fail(Errc::no_channel, "there is no channel {} in {}; {}", quote(text),
         quote(channel_directory()),
         identity_at(text) ? "for the file of that name, put ./ before it"
                           : "run inspect-ring alone to list the channels");
  }
  if (!file) fail_on_file("open", quote(path));
  Channel channel =
      make_channel(is_name ? std::optional(text) : std::nullopt, path, std::move(file), openings);
  if (at != std::string::npos && text.substr(at + 1) != std::to_string(channel.identity.second)) {
    fail(Errc::no_channel, "the channel with the handle {} is gone", quote(text));
  }
  return channel;
}

// A process may have another RINGFEED_DIR, or in a container another /dev/shm.
std::optional<std::pair<std::string, std::string>> name_and_path(const Opening& opening,
                                                                 const FileIdentity& identity) {
  if (opening.target.starts_with("/memfd:")) return std::nullopt;
  const std::string own = opening.target.substr(0, opening.target.rfind('/'));
  for (const std::string& directory : {own, format("/proc/{}/root{}", opening.pid, own)}) {
    for (const std::string& name : names_after(name_prefix, directory)) {
      const std::string path = channel_path(directory, name);
      if (identity_at(path) == identity) return std::pair(name, path);
    }
  }
  return std::nullopt;
}

// The receiver's, if it lives, as that lasts longest.
const Opening& best_opening(const std::vector<Opening>& openings) {
  const auto seated = std::ranges::find_if(openings, [](const Opening& opening) {
    return !opening.locks.empty() && std::ranges::min(opening.locks).first < max_seats;
  });
  return seated != openings.end() ? *seated : openings.front();
}

class Search {
 public:
  explicit Search(std::optional<pid_t> root) : root_(root), openings_(find_openings()) {}

  Discovery run() && {
    if (!root_) {
      for (const std::string& name : names_after(name_prefix, channel_directory())) {
        add(name, channel_path(channel_directory(), name), true);
      }
    }
    for (const auto& [identity, openings] : openings_) {
      if (!is_wanted(openings)) continue;
      const Opening opening = best_opening(openings);
      if (const auto named = name_and_path(opening, identity)) {
        if (root_ || !is_directory_chosen()) add(named->first, named->second, false);
      } else {
        add(std::nullopt, opening.path, false);
      }
    }
    return std::move(found_);
  }

 private:
  bool is_wanted(const std::vector<Opening>& openings) const {
    return std::ranges::any_of(openings, [&](const Opening& opening) {
      return !root_ || descends_from(opening.pid, *root_);
    });
  }

  // What has just gone, or is another user's, is passed over in silence.
  void add(std::optional<std::string> name, const std::string& path, bool must_be_segment) {
    try {
      Descriptor file = open_plain(path);
      if (!file && errno != ENOENT && errno != ESRCH && errno != EACCES) {
        fail_on_file("open", quote(path));
      }
      if (!file || (!must_be_segment && !has_segment_magic(file))) return;
      Channel channel = make_channel(std::move(name), path, std::move(file), openings_);
      if (channel.file.geometry().pattern == Pattern::channel)
        found_.channels.push_back(std::move(channel));
    } catch (const Error& error) {
      if (!must_be_segment && error.code() == Errc::not_a_segment) return;
      if (std::ranges::count(found_.errors, error.what()) == 0) {
        found_.errors.emplace_back(error.what());
      }
    }
  }

  std::optional<pid_t> root_;
  Openings openings_;  // A channel takes its own out, and so is found once.
  Discovery found_;
};

}  // namespace

// Merely opening a pipe or a device can disturb it, and a descriptor's number may have been reused.
Descriptor open_plain(const std::string& path) {
  const Descriptor place(open(path.c_str(), O_PATH | O_CLOEXEC));
  if (!place) return {};
  if (!S_ISREG(place.status().st_mode)) {
    fail(Errc::not_a_segment, "{} is not a plain file, so not a ringfeed segment", quote(path));
  }
  return Descriptor(open(place.self_path().c_str(), O_RDONLY | O_CLOEXEC));
}

Discovery discover(const InspectArguments& arguments) {
  if (arguments.channel) {
    Openings openings = find_openings();
    Discovery found;
    found.channels.push_back(open_requested(*arguments.channel, openings));
    const Channel& requested = found.channels[0];
    if (requested.name || requested.openings.empty()) return found;
    const FileIdentity identity = requested.identity;
    Discovery nearby = Search(best_opening(requested.openings).pid).run();
    for (Channel& other : nearby.channels) {
      if (!other.name && other.identity != identity) found.channels.push_back(std::move(other));
    }
    return found;
  }
  if (arguments.pid && access(format("/proc/{}/fd", *arguments.pid).c_str(), R_OK) != 0) {
    if (errno == ENOENT) fail(Errc::no_channel, "there is no process {}", *arguments.pid);
    fail(Errc::system, "cannot look into process {}; run as its owner", *arguments.pid);
  }
  return Search(arguments.pid).run();
}

bool is_directory_chosen() {
  const char* const chosen = std::getenv("RINGFEED_DIR");
  return chosen != nullptr && *chosen != '\0';
}

bool Channel::is_still_there() const { return identity_at(path) == identity; }

std::vector<std::string> names_after(std::string_view prefix, const std::string& directory) {
  std::vector<std::string> names;
  for (const std::string& file : names_in(directory)) {
    if (file.starts_with(prefix)) names.push_back(file.substr(prefix.size()));
  }
  return names;
}

std::string channel_path(const std::string& directory, const std::string& name) {
  return format("{}/{}{}", directory, name_prefix, name);
}

}  // namespace ringfeed::tools

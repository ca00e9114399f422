#pragma once

#include <optional>
#include <string>

namespace ringfeed::tools {

/// Removes that channel, or every named one, if no process is a party to it. Says what it did, and
/// returns false if it could not do what was asked.
bool clean(const std::optional<std::string>& name);

}  // namespace ringfeed::tools

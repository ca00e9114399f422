#pragma once

#include <string_view>

namespace ringfeed::detail {

/// Whether a drain leaves a dataset of this name on the host.
constexpr bool stays_on_host(std::string_view dataset_name) {
  return dataset_name.starts_with("ringfeed.host.");
}

}  // namespace ringfeed::detail

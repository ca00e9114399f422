// Sizes as people write them, for options that come from text.
//
//     ReceiverOptions options{.capacity = parse_size("512MiB")};
#pragma once

#include <cstddef>
#include <string_view>

namespace ringfeed {

/// Reads "4096", "64KiB", "1.5 GiB" or "10MB" as bytes. KiB, MiB, GiB and TiB, or just K, M, G and
/// T, are powers of 1024; kB, MB, GB and TB are powers of 1000. Case does not matter.
std::size_t parse_size(std::string_view text);

}  // namespace ringfeed

// How a new receiver takes the place of one that died.
#pragma once

#include <vector>

#include "segment.hpp"

namespace ringfeed::detail {

/// Whether `segment`, which has no receiver, had one that died and left bookmarks.
bool can_be_taken_over(const Segment& segment);

/// Puts each lane's cursor back to its bookmark, and returns what was lent before that. Gives the
/// bookmarks, by lane. It may be killed at any instruction, and run again.
std::vector<Bookmark> rewind_to_bookmarks(Segment& segment);

}  // namespace ringfeed::detail

// What the machine itself can do.
#pragma once

#include "trial.hpp"

namespace bench {

/// Two processes take turns to write one word.
Reading cache_line_round_trip(const Trial& trial);

/// One thread copies each message to the same place, and no one reads it.
Reading memcpy_rate(const Trial& trial);

}  // namespace bench

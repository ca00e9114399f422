// The drain and the outfeed, beside their back end's own copy. No source is rewritten between
// copies, so this is the cost of moving data and not of making it.
#pragma once

#include "trial.hpp"

namespace bench {

Reading drain(const Trial& trial, const std::string& device_name);
Reading bare_write(const Trial& trial, const std::string& device_name);

Reading outfeed(const Trial& trial, const std::string& device_name);
Reading bare_read(const Trial& trial, const std::string& device_name);

}  // namespace bench

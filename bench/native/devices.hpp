// The drain and the outfeed, beside their back end's own copy. No source is rewritten between
// copies, so this is the cost of moving data and not of making it.
#pragma once

#include "trial.hpp"

namespace bench {

Reading drain(const std::string& device_name, const Trial& trial);
Reading bare_write(const std::string& device_name, const Trial& trial);

Reading outfeed(const std::string& device_name, const Trial& trial);
Reading bare_read(const std::string& device_name, const Trial& trial);

}  // namespace bench

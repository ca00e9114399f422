#include "loads.hpp"

namespace {

unsigned loads_left = 0;
void (*due)() = nullptr;

}  // namespace

void fuzz::before_load(unsigned loads, void (*action)()) {
  loads_left = loads;
  due = action;
}

// The compiler calls these, under -fsanitize-coverage=trace-loads.
#define BEFORE_LOAD(size)                            \
  extern "C" void __sanitizer_cov_load##size() {     \
    if (loads_left != 0 && --loads_left == 0) due(); \
  }
BEFORE_LOAD(1)
BEFORE_LOAD(2)
BEFORE_LOAD(4)
BEFORE_LOAD(8)
BEFORE_LOAD(16)

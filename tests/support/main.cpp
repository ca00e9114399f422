#define DOCTEST_CONFIG_IMPLEMENT
// Tests kill and stop their children, which must not report that as a crash of their own.
#define DOCTEST_CONFIG_NO_POSIX_SIGNALS
#include <doctest/doctest.h>

#include "support/sandbox.hpp"

namespace {
bool has_skipped = false;
}

void test::skip(const std::string& why) {
  MESSAGE("skipped: " << why);
  has_skipped = true;
}

// ctest runs one case at a time, and takes 77 to mean that it was skipped.
int main(int argc, char** argv) {
  const int status = doctest::Context(argc, argv).run();
  return status == 0 && has_skipped ? 77 : status;
}

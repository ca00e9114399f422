#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
// Tests kill and stop their children, which must not report that as a crash of their own.
#define DOCTEST_CONFIG_NO_POSIX_SIGNALS
#include <doctest/doctest.h>

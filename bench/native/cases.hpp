#pragma once

namespace bench {

/// Puts those of the compiler and the peers in the report's context.
void add_versions();
/// Registers every trial that this build and this machine can run.
void add_trials();

}  // namespace bench

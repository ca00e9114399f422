// The library is compiled as for ThreadSanitizer, which turns each atomic operation into a call
// that carries its memory order. hooks.cpp takes those calls, and the futex's, and gives them to
// Relacy. So what is checked is the library's own source, unchanged.
#pragma once

#include <cstddef>

namespace hooks {

/// One fault to put in on the way, to show that it would be caught.
enum class Fault {
  none,
  relaxed_writes,  // Of the words given to aim_at().
  relaxed_reads,
  no_fence,
  no_membarrier,
  no_wake,
};

inline Fault fault = Fault::none;
inline bool membarrier_is_refused = false;

/// The words at `first` and every `stride` bytes after it.
void aim_at(const void* first, std::size_t count = 1, std::size_t stride = 1);

/// Call around each execution.
void begin();
void end();

/// Tells Relacy of an access to a record's bytes. Records that start on one page count as one.
void note_read(const void* bytes);
void note_write(const void* bytes);

}  // namespace hooks

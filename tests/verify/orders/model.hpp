// Relacy behind plain functions, as its headers redefine `new`, `errno` and the memory orders.
#pragma once

#include <cstddef>
#include <cstdint>

namespace model {

/// Makes a case's objects, runs each of its threads, and destroys it.
struct Program {
  void (*before)();
  void (*thread)(unsigned index);
  void (*after)();
};

constexpr unsigned threads = 3;

/// Runs `program` under random schedules. Returns what Relacy found, or null; and sets `executions`
/// to the number that were run.
const char* explore(const Program& program, std::uint64_t& executions);

// Memory orders are numbered as __ATOMIC_RELAXED and its fellows are.
enum class Change { exchange, add, subtract, bit_and, bit_or };

/// An atomic word that starts as zero. It lasts until after the execution.
struct Word;
Word* new_word();
std::uint64_t load(Word* word, int order);
void store(Word* word, std::uint64_t value, int order);
std::uint64_t change(Word* word, Change how, std::uint64_t operand, int order);
bool compare_exchange(Word* word, std::uint64_t& expected, std::uint64_t value, int order,
                      int failure_order);
void fence(int order);
void fence_every_thread();

/// There is no timeout, so a lost wake-up is a deadlock.
void sleep_on(Word* word);
/// Returns how many it woke.
int wake(Word* word, int most);

/// Plain memory, whose accesses must be ordered. It lasts until after the execution.
struct Plain;
Plain* new_plain();
void read(Plain* plain);
void write(Plain* plain);

void yield();
void require(bool condition);

}  // namespace model

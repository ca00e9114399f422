#include "model.hpp"

#include <relacy/relacy.hpp>
#include <sstream>
#undef new
#undef delete

namespace model {

struct Word : rl::generic_atomic<std::uint64_t, true> {};
struct Plain : rl::var<int> {
  Plain() : rl::var<int>(0) {}
};

namespace {

// Relacy watches the heap, so these stay off it.
template <class T>
class Arena {
 public:
  T* make() {
    RL_ASSERT(used_ < most);
    return new (room_[used_++]) T;
  }
  void clear() {
    while (used_ > 0) reinterpret_cast<T*>(room_[--used_])->~T();
  }

 private:
  static constexpr std::size_t most = 4096;
  alignas(T) char room_[most][sizeof(T)];
  std::size_t used_ = 0;
};

Arena<Word> words;
Arena<Plain> plains;
Program program;

struct Suite : rl::test_suite<Suite, threads> {
  void before() { program.before(); }
  void thread(unsigned index) { program.thread(index); }
  void after() {
    program.after();
    words.clear();
    plains.clear();
  }
};

rl::memory_order order_of(int order) {
  const rl::memory_order orders[] = {rl::mo_relaxed, rl::mo_consume, rl::mo_acquire,
                                     rl::mo_release, rl::mo_acq_rel, rl::mo_seq_cst};
  return orders[order];
}

}  // namespace

const char* explore(const Program& chosen, std::uint64_t& executions) {
  program = chosen;
  rl::ostringstream ignored;
  rl::test_params params;
  params.iteration_count = executions;
  params.execution_depth_limit = 1000000;
  params.output_stream = params.progress_stream = &ignored;
  // Not simulate(), which runs a failed execution again, over the objects that it abandoned.
  const bool passed = rl::run_test<Suite, rl::random_scheduler<threads>>(params, ignored, false) ==
                      rl::test_result_success;
  executions = params.stop_iteration;
  return passed ? nullptr : rl::test_result_str(params.test_result);
}

// Relacy never gives a word's initial value as a stale one, but it does one that was stored.
Word* new_word() {
  const rl::preemption_disabler at_once(rl::ctx());
  Word* const word = words.make();
  word->store(0, rl::mo_relaxed, $);
  return word;
}

std::uint64_t load(Word* word, int order) { return word->load(order_of(order), $); }
void store(Word* word, std::uint64_t value, int order) { word->store(value, order_of(order), $); }

std::uint64_t change(Word* word, Change how, std::uint64_t operand, int order) {
  switch (how) {
    case Change::exchange: return word->exchange(operand, order_of(order), $);
    case Change::add: return word->fetch_add(operand, order_of(order), $);
    case Change::subtract: return word->fetch_sub(operand, order_of(order), $);
    case Change::bit_and: return word->fetch_and(operand, order_of(order), $);
    default: return word->fetch_or(operand, order_of(order), $);
  }
}

bool compare_exchange(Word* word, std::uint64_t& expected, std::uint64_t value, int order,
                      int failure_order) {
  return word->compare_exchange(rl::bool_t<false>(), expected, value, order_of(order),
                                order_of(failure_order), $);
}

void fence(int order) { rl::atomic_thread_fence(order_of(order), $); }
void fence_every_thread() { rl::systemwide_fence($); }
void sleep_on(Word* word) { word->wait(rl::ctx(), false, false, $); }
int wake(Word* word, int most) { return word->wake(rl::ctx(), most, $); }

Plain* new_plain() { return plains.make(); }
void read(Plain* plain) { static_cast<void>((*plain)($).load()); }
void write(Plain* plain) { (*plain)($) = 1; }

void yield() { rl::yield(1, $); }
void require(bool condition) { RL_ASSERT(condition); }

}  // namespace model

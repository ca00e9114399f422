#include "hooks.hpp"

#include <linux/futex.h>
#include <linux/membarrier.h>
#include <malloc.h>
#include <sys/syscall.h>

#include <cstdint>
#include <cstdlib>
#include <ctime>
#include <map>
#include <new>

#include "model.hpp"

namespace hooks {
namespace {

using Address = std::uintptr_t;

struct Aim {
  Address first;
  std::size_t count;
  std::size_t stride;
};

bool running = false;
Aim aim{};
long microseconds = 0;
// A word joins the model when it is first changed from zero. Its memory keeps its latest value.
auto& words = *new std::map<Address, model::Word*>;
auto& plains = *new std::map<Address, model::Plain*>;

Address address_of(const volatile void* pointer) { return reinterpret_cast<Address>(pointer); }

int order_for(const volatile void* word, int order, Fault weakening) {
  const Address offset = address_of(word) - aim.first;
  const bool aimed = offset < aim.count * aim.stride && offset % aim.stride == 0;
  return aimed && fault == weakening ? __ATOMIC_RELAXED : order;
}

model::Word* known_word(const volatile void* memory) {
  const auto found = running ? words.find(address_of(memory)) : words.end();
  return found != words.end() ? found->second : nullptr;
}

// Null for one that did not start as zero, like the count of a std::shared_ptr.
template <class T>
model::Word* word_to_change(volatile T* memory) {
  model::Word* const word = known_word(memory);
  if (word != nullptr || !running || *memory != 0) return word;
  return words[address_of(memory)] = model::new_word();
}

template <class T>
T load(const volatile T* memory, int order) {
  model::Word* const word = known_word(memory);
  if (word == nullptr) return *memory;
  return static_cast<T>(model::load(word, order_for(memory, order, Fault::relaxed_reads)));
}

template <class T>
void store(volatile T* memory, T value, int order) {
  if (model::Word* const word = word_to_change(memory)) {
    model::store(word, value, order_for(memory, order, Fault::relaxed_writes));
  }
  *memory = value;
}

template <class T, class Apply>
T change(volatile T* memory, model::Change how, T operand, int order, Apply apply) {
  if (model::Word* const word = word_to_change(memory)) {
    model::change(word, how, operand, order_for(memory, order, Fault::relaxed_writes));
  }
  const T before = *memory;
  *memory = static_cast<T>(apply(before, operand));
  return before;
}

template <class T>
bool compare_exchange(volatile T* memory, T* expected, T value, int order, int failure_order) {
  model::Word* const word = word_to_change(memory);
  if (word == nullptr) std::abort();
  std::uint64_t found = *expected;
  const bool is_swapped = model::compare_exchange(
      word, found, value, order_for(memory, order, Fault::relaxed_writes), failure_order);
  *expected = static_cast<T>(found);
  if (is_swapped) *memory = value;
  return is_swapped;
}

model::Plain* plain_at(const void* bytes) {
  model::Plain*& plain = plains[address_of(bytes) / 4096];
  return plain != nullptr ? plain : plain = model::new_plain();
}

// As the kernel does it: the word is compared with its latest value, or changed, under a lock.
int futex(volatile std::uint32_t* memory, long operation, std::uint32_t value, long encoded) {
  if (operation == FUTEX_WAIT) {
    model::yield();
    if (*memory == value) model::sleep_on(known_word(memory));
    return 0;
  }
  if (fault == Fault::no_wake) return 0;
  if (operation == FUTEX_WAKE_OP) {
    const auto kept = ~static_cast<std::uint32_t>(encoded >> 12 & 0xfff);
    change(memory, model::Change::bit_and, kept, __ATOMIC_SEQ_CST, std::bit_and());
  }
  return model::wake(known_word(memory), static_cast<int>(std::min(value, model::threads)));
}

void forget_words_in(void* memory) {
  static bool forgetting = false;  // Erasing from the map comes back here.
  if (!running || memory == nullptr || forgetting) return;
  forgetting = true;
  words.erase(words.lower_bound(address_of(memory)),
              words.lower_bound(address_of(memory) + malloc_usable_size(memory)));
  forgetting = false;
}

}  // namespace

void aim_at(const void* first, std::size_t count, std::size_t stride) {
  aim = {address_of(first), count, stride};
}

void begin() { running = true; }

void end() {
  running = false;
  words.clear();
  plains.clear();
}

void note_read(const void* bytes) { model::read(plain_at(bytes)); }
void note_write(const void* bytes) { model::write(plain_at(bytes)); }

}  // namespace hooks

// These take the place of Relacy's own, which would count the library's tables as leaks.
void* operator new(std::size_t size) { return std::malloc(size); }
void* operator new[](std::size_t size) { return std::malloc(size); }
void operator delete(void* memory) noexcept {
  hooks::forget_words_in(memory);
  std::free(memory);
}
void operator delete[](void* memory) noexcept { operator delete(memory); }
void operator delete(void* memory, std::size_t) noexcept { operator delete(memory); }
void operator delete[](void* memory, std::size_t) noexcept { operator delete(memory); }

#define CHANGE_HOOK(bits, name, how, apply)                                                  \
  std::uint##bits##_t __tsan_atomic##bits##_##name(volatile std::uint##bits##_t* memory,     \
                                                   std::uint##bits##_t operand, int order) { \
    return hooks::change(memory, model::Change::how, operand, order, apply);                 \
  }

#define HOOKS(bits)                                                                          \
  std::uint##bits##_t __tsan_atomic##bits##_load(const volatile std::uint##bits##_t* memory, \
                                                 int order) {                                \
    return hooks::load(memory, order);                                                       \
  }                                                                                          \
  void __tsan_atomic##bits##_store(volatile std::uint##bits##_t* memory,                     \
                                   std::uint##bits##_t value, int order) {                   \
    hooks::store(memory, value, order);                                                      \
  }                                                                                          \
  CHANGE_HOOK(bits, exchange, exchange, [](auto, auto value) { return value; })              \
  CHANGE_HOOK(bits, fetch_add, add, std::plus())                                             \
  CHANGE_HOOK(bits, fetch_sub, subtract, std::minus())                                       \
  CHANGE_HOOK(bits, fetch_and, bit_and, std::bit_and())                                      \
  CHANGE_HOOK(bits, fetch_or, bit_or, std::bit_or())

extern "C" {

HOOKS(8)
HOOKS(32)
HOOKS(64)

// Only std::weak_ptr uses this, on a count that is not in the model.
bool __tsan_atomic32_compare_exchange_weak(volatile std::uint32_t* memory, std::uint32_t* expected,
                                           std::uint32_t value, int, int) {
  if (hooks::known_word(memory) != nullptr) std::abort();
  return __atomic_compare_exchange_n(memory, expected, value, false, 0, 0);
}

bool __tsan_atomic32_compare_exchange_strong(volatile std::uint32_t* memory,
                                             std::uint32_t* expected, std::uint32_t value,
                                             int order, int failure_order) {
  return hooks::compare_exchange(memory, expected, value, order, failure_order);
}

bool __tsan_atomic64_compare_exchange_strong(volatile std::uint64_t* memory,
                                             std::uint64_t* expected, std::uint64_t value,
                                             int order, int failure_order) {
  return hooks::compare_exchange(memory, expected, value, order, failure_order);
}

void __tsan_atomic_thread_fence(int order) {
  if (hooks::running && hooks::fault != hooks::Fault::no_fence) model::fence(order);
}

// The rest of the instrumentation is not needed.
void __tsan_atomic_signal_fence(int) {}
void __tsan_init() {}
void __tsan_func_entry() {}
void __tsan_func_exit() {}
void __tsan_vptr_update() {}
#define PLAIN_HOOKS(size)     \
  void __tsan_read##size() {} \
  void __tsan_write##size() {}
PLAIN_HOOKS(1)
PLAIN_HOOKS(2)
PLAIN_HOOKS(4)
PLAIN_HOOKS(8)
PLAIN_HOOKS(16)
PLAIN_HOOKS(_range)

// The linker sends the library's calls of these three here.

long __wrap_syscall(long number, long first, long second, long third, long, long, long sixth) {
  if (number == SYS_futex) {
    return hooks::futex(reinterpret_cast<std::uint32_t*>(first), static_cast<int>(second),
                        static_cast<std::uint32_t>(third), sixth);
  }
  if (number != SYS_membarrier) std::abort();
  if (hooks::membarrier_is_refused) return -1;
  if (static_cast<int>(first) == MEMBARRIER_CMD_GLOBAL_EXPEDITED &&
      hooks::fault != hooks::Fault::no_membarrier) {
    model::fence_every_thread();
  }
  return 0;
}

// Each spin is over at once. The coarse clock stands still, so no probe hides a lost wake-up.
int __wrap_clock_gettime(clockid_t clock, timespec* time) {
  const long now = clock == CLOCK_MONOTONIC_COARSE ? 1 : hooks::microseconds += 200;
  *time = {now / 1'000'000, now % 1'000'000 * 1000};
  return 0;
}

int __wrap_sched_getcpu() { return 0; }
}

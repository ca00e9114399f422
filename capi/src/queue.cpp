#include "queue.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>

#include <algorithm>
#include <climits>
#include <vector>

#include "bell.hpp"
#include "fail.hpp"

namespace ringfeed::detail::acltdt {
namespace {

constexpr std::uint32_t plain_capacity = 64;

// A queue is not full or empty just because another call is copying, so the turn is awaited this
// long whatever the timeout. No longer, as the process that has it may have been stopped.
constexpr Timeout turn_patience = std::chrono::seconds(1);

struct Span {
  std::size_t start;
  std::size_t end;
};

}  // namespace

Queue::Queue(std::uint32_t device, std::string_view name, std::uint32_t capacity)
    : file_(device, name), header_(file_.header()) {
  std::uint32_t unset = 0;
  if (header_.capacity.compare_exchange_strong(unset, capacity)) announce();
}

std::size_t Queue::capacity() const {
  const std::uint32_t capacity = header_.capacity.load();
  return capacity != 0 ? std::min(capacity, max_capacity) : plain_capacity;
}

std::size_t Queue::size() const {
  // Both at one moment.
  std::uint64_t tail = 0;
  std::uint64_t head = 0;
  do {
    tail = header_.tail.load();
    head = header_.head.load();
  } while (tail != header_.tail.load());
  if (head - tail > max_capacity) file_.fail_corrupt();
  return head - tail;
}

// Does `act` once it has the turn and `ready()`. It never sleeps with the turn.
template <class Ready, class Act>
bool Queue::in_turn(std::size_t turn_byte, Timeout timeout, Ready ready, Act act) {
  Deadline deadline(timeout);
  Deadline for_the_turn(turn_patience);
  while (true) {
    const std::uint32_t seen = header_.changes.load();
    const bool wants_turn = ready();
    // Locks of its own, so that this call also excludes the other threads of this process.
    if (std::optional<ByteLocks> turn;
        wants_turn && turn.emplace(file_.file()).try_hold(turn_byte)) {
      const ScopeExit pass_on([&] {
        turn.reset();
        announce();
      });
      if (!ready()) continue;
      act();
      return true;
    }
    Nanoseconds remaining = deadline.remaining(now());
    if (wants_turn) remaining = std::max(remaining, for_the_turn.remaining(now()));
    if (remaining <= Nanoseconds::zero()) return false;
    if (stopped_.load()) fail(Errc::stopped, "the handle was stopped or destroyed");
    // A process that is killed announces nothing.
    const timespec nap{0, std::min(remaining, longest_sleep).count()};
    syscall(SYS_futex, &header_.changes, FUTEX_WAIT, seen, &nap, nullptr, 0);
  }
}

void Queue::announce() noexcept {
  header_.changes.fetch_add(1);
  syscall(SYS_futex, &header_.changes, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// After the newest message, if those pages exist and are free; else in the first gap. So pages are
// reused, and the file grows only when it is full or no gap will do.
std::size_t Queue::find_room(std::size_t size) const {
  const std::uint64_t head = header_.head.load();
  const std::size_t waiting = this->size();
  if (waiting == 0) return first_message_offset;
  const auto span_of = [&](std::uint64_t message) {
    const QueueHeader::Place& place = header_.places[message % max_capacity];
    const std::size_t offset = place.offset.load();
    return Span{offset, offset + place.size.load()};
  };
  std::size_t start = span_of(head - 1).end;
  // The messages run from one end of the file to the other, as while a queue fills.
  if (span_of(head - waiting).start == first_message_offset && start >= first_message_offset &&
      start == header_.extent.load()) {
    return start;
  }

  std::vector<Span> taken;
  taken.reserve(waiting);
  for (std::uint64_t message = head - waiting; message != head; ++message) {
    taken.push_back(span_of(message));
  }
  const auto overlaps = [&](const Span& span) {
    return start < span.end && span.start < start + size;
  };
  if (start < first_message_offset || start + size > header_.extent.load() ||
      std::ranges::any_of(taken, overlaps)) {
    if (!std::ranges::is_sorted(taken, {}, &Span::start))
      std::ranges::sort(taken, {}, &Span::start);
    start = first_message_offset;
    for (const Span& span : taken) {
      if (overlaps(span)) start = span.end;
    }
  }
  return start;
}

bool Queue::send(std::size_t size, const std::function<void(std::size_t)>& write, Timeout timeout) {
  const auto has_room = [&] { return this->size() < capacity(); };
  return in_turn(sending_byte, timeout, has_room, [&] {
    const std::size_t offset = find_room(size);
    write(offset);
    const std::uint64_t head = header_.head.load();
    header_.extent.store(std::max(header_.extent.load(), offset + size));
    header_.places[head % max_capacity].offset.store(offset);
    header_.places[head % max_capacity].size.store(size);
    header_.head.store(head + 1);
  });
}

bool Queue::receive(const std::function<void(std::size_t, std::size_t)>& read, Timeout timeout) {
  const auto has_message = [&] { return size() != 0; };
  return in_turn(receiving_byte, timeout, has_message, [&] {
    const std::uint64_t tail = header_.tail.load();
    const std::size_t offset = header_.places[tail % max_capacity].offset.load();
    const std::size_t size = header_.places[tail % max_capacity].size.load();
    if (const std::size_t end = file_.size(); size > end || offset > end - size) {
      file_.fail_corrupt();
    }
    read(offset, size);
    header_.tail.store(tail + 1);
  });
}

void Queue::clear() {
  const auto always = [] { return true; };
  if (!in_turn(receiving_byte, std::chrono::seconds(5), always,
               [&] { header_.tail.store(header_.head.load()); })) {
    fail(Errc::system, "a process has stalled while receiving; resume or end it");
  }
}

void Queue::stop() noexcept {
  stopped_.store(true);
  announce();
}

}  // namespace ringfeed::detail::acltdt

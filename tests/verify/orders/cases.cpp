// Small programs over the real ring, queue, stream and table, for Relacy to run in many orders: as
// they are, and with faults.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>

#include "entries.hpp"
#include "fast_path.hpp"
#include "hooks.hpp"
#include "model.hpp"
#include "queue_lane.hpp"
#include "queue_seat.hpp"
#include "stream_lane.hpp"
#include "stream_seat.hpp"

namespace {

using namespace ringfeed;
using namespace ringfeed::detail;
using hooks::Fault;
using Kind = ring::Entry::Kind;

enum class Target { nothing, stamp, tail, holders, bookmark, flags, links, nodes };
Target target = Target::nothing;

/// A party that may sleep makes the other fence, which would hide a weak order. One that polls,
/// with its bell clear, does not.
enum class Waiting { polls, sleeps, sleeps_without_membarrier };
Waiting waiting = Waiting::polls;

template <class Attempt>
auto* await(Attempt attempt) {
  for (Deadline deadline(waiting == Waiting::polls ? no_wait : forever);; model::yield()) {
    if (auto* const result = attempt(deadline)) return result;
  }
}

// Where readers share a block, the two sides map it at different addresses.
const void* name_of(const Mapping& block) { return std::bit_cast<const void*>(block.offset()); }

/// One lane with the least room, so that memory is soon used again.
class Case {
 public:
  explicit Case(std::string_view name = "", Succession succession = Succession::none,
                std::uint32_t seats = 1)
      : reader_(name, {.options = {.senders = 1, .receivers = seats, .capacity = 64 * kib},
                       .succession = succession}),
        writer_(reader_.handle(), {}) {
    const Address address(reader_.handle());
    const auto segment = address.open(address.find());
    const Lane lane = segment->map_lane(0, Pages::expect);
    Cursor& cursor = lane.control->cursors[0];
    if (target == Target::stamp)
      hooks::aim_at(&lane.slots->stamp, lane.slot_mask + 1, sizeof(Slot));
    if (target == Target::holders) hooks::aim_at(&lane.blocks->holders, 8, sizeof(BlockSlot));
    if (target == Target::tail) hooks::aim_at(&cursor.tail);
    if (target == Target::bookmark) hooks::aim_at(&cursor.bookmark);
    if (target == Target::flags) hooks::aim_at(&segment->header().seat_flags);
    if (waiting == Waiting::polls) lane.sender_bell->state = reader_.seat().bell.state = 0;
    model::require(peek().kind == Kind::joined);
    reader_.pop();
  }

 protected:
  void send(std::size_t size, int number) {
    std::byte* const place =
        await([&](Deadline& deadline) { return writer_.reserve(size, deadline); });
    hooks::note_write(place);
    place[0] = static_cast<std::byte>(number);
    writer_.commit();
  }

  const FullEntry& peek() {
    return *await([&](Deadline& deadline) { return reader_.peek(deadline); });
  }

  static void check(const std::byte* bytes, int number) {
    hooks::note_read(bytes);
    model::require(bytes[0] == static_cast<std::byte>(number));
  }

  SeatReader reader_;
  LaneWriter writer_;
};

/// Records go round the ring, and each side waits for the other.
struct Records : Case {
  void thread(unsigned index) {
    for (int number = 0; number < 6; ++number) {
      if (index == 0) send(8 * kib, number);
      if (index == 1) {
        check(peek().bytes.data(), number);
        reader_.pop();
      }
    }
  }
};

/// The same through the fast paths, and with bells that are clear.
struct Flood : Case {
  Flood() {
    for (int count = 0; count < 1100; ++count) {
      send(64, 0);
      peek();
      reader_.pop();
    }
  }

  void thread(unsigned index) {
    for (int number = 1; number <= 4; ++number) {
      if (index == 0) {
        const std::array<std::byte, 64> record{static_cast<std::byte>(number)};
        model::require(FastPath::write(writer_, record.size(),
                                       [&](std::byte* place) { copy_tiny(place, record); }));
      } else if (index == 1) {
        const FullEntry* const quick = FastPath::peek(reader_);
        const FullEntry& entry = quick != nullptr ? *quick : peek();
        model::require(entry.bytes[0] == static_cast<std::byte>(number));
        if (!FastPath::pop(reader_)) reader_.pop();
      }
    }
  }
};

/// Blocks are lent, read and dropped on a third thread, and used again.
struct Blocks : Case {
  static constexpr int count = 4;
  std::array<StorageRef, count> leases;
  std::atomic<std::uint32_t> passed{0};

  void thread(unsigned index) {
    for (int number = 0; number < count; ++number) {
      StorageRef& lease = leases[static_cast<std::size_t>(number)];
      if (index == 0) {
        send(32 * kib, number);
      } else if (index == 1) {
        const FullEntry& entry = peek();
        lease = entry.record_lease;
        passed.fetch_add(1, std::memory_order_release);
        check(entry.bytes.data(), number);
        reader_.pop();
      } else {
        while (static_cast<int>(passed.load(std::memory_order_acquire)) <= number) model::yield();
        check(lease.bytes(), number);
        lease = {};
      }
    }
  }
};

/// A record is read again after the cursor has passed it, as by a successor.
struct Bookmarks : Case {
  Bookmarks() : Case("orders-" + std::to_string(getpid()), Succession::possible) {}

  // The last overwrites the first, as soon as the bookmark has passed the second.
  static constexpr std::array sizes{8 * kib, 8 * kib, 8 * kib, 7 * kib, 4 * kib};

  void thread(unsigned index) {
    const std::byte* first = nullptr;
    for (int number = 0; const std::size_t size : sizes) {
      if (index == 0) send(size, number);
      if (index == 1) {
        const std::byte* const bytes = peek().bytes.data();
        check(bytes, number);
        reader_.pop();
        if (number == 0) first = bytes;
        if (number == 1) check(first, 0);
        if (number != 0) reader_.lane(0)->save(reader_.lane(0)->here(0));
      }
      ++number;
    }
  }
};

/// The receiver is stopped from another thread, after a commit that must still be delivered.
struct Stop : Case {
  void thread(unsigned index) {
    if (index == 0) {
      send(100, 1);
      reader_.stop();
    }
    for (int looks = 0; index == 1 && looks < 30; ++looks) {
      if (reader_.stopped()) return model::require(reader_.lane(0)->ready());
    }
  }
};

/// A broadcast's seat is taken again, after another number of records each time, while the sender
/// goes round its ring and its blocks.
struct Retaking : Case {
  static constexpr std::uint32_t count = 10;
  static inline std::uint32_t executions = 0;
  std::optional<SeatReader> newcomer;
  std::atomic<std::uint32_t> sent{0};
  std::atomic<std::uint32_t> joined{0};

  Retaking() : Case("", Succession::none, 2) {
    ++executions;
    // The guide shows newcomers that it has read the sender's joining.
    const auto change = reader_.changing_place([](std::uint32_t) { return EpochNotes{}; });
    SeatReader leaver(reader_.handle(), {});
    Deadline at_once(no_wait);
    model::require(leaver.peek(at_once) != nullptr);
    leaver.pop();
    leaver.seat().bell.state = 0;
  }

  void write(std::uint32_t number) {
    const bool in_block = number % 3 == 0;
    std::byte* const place = await([&](Deadline& deadline) {
      return writer_.reserve(in_block ? 32 * kib : 8 * kib, deadline);
    });
    hooks::note_write(in_block ? name_of(*writer_.block(0)) : place);
    place[0] = static_cast<std::byte>(number);
    writer_.commit();
  }

  // A block is read after its entry has been consumed.
  static void read_all(SeatReader& seat) {
    for (std::uint64_t next = 0; next < count;) {
      const FullEntry& entry = *await([&](Deadline& deadline) { return seat.peek(deadline); });
      const bool is_given = !seat.current_is_missed();
      const StorageRef lease = entry.record_lease;
      const auto number = static_cast<int>(entry.sequence);
      next = entry.sequence + 1;
      if (is_given && !lease) check(entry.bytes.data(), number);
      seat.pop();
      if (!lease) continue;
      hooks::note_read(name_of(*static_cast<LentBlock*>(lease.get())->mapping()));
      model::require(lease.bytes()[0] == static_cast<std::byte>(number));
    }
  }

  void thread(unsigned index) {
    for (std::uint32_t number = 0; index == 0 && number < count; ++number) {
      while (number == count - 1 && joined.load(std::memory_order_relaxed) == 0) model::yield();
      write(number);
      sent.store(number + 1, std::memory_order_relaxed);
    }
    if (index == 1) read_all(reader_);
    if (index != 2) return;
    while (sent.load(std::memory_order_relaxed) < executions % 7) model::yield();
    newcomer.emplace(reader_.handle(), Settings{});
    joined.store(1, std::memory_order_relaxed);
    read_all(*newcomer);
  }
};

/// One bell alone, which has been clear.
struct ClearBell {
  Bell bell{};
  Party party{};
  Ringer ringer;
  Sleeper sleeper{bell, party};
  std::atomic<std::uint32_t> published{0};

  void thread(unsigned index) {
    for (std::uint32_t number = 1; number <= 2; ++number) {
      if (index == 0) {
        published.store(number, std::memory_order_release);
        ringer.ring(bell);
      } else if (index == 1) {
        sleeper.note_progress();
        sleeper.note_progress();
        Deadline deadline(forever);
        sleeper.wait([&] { return published.load(std::memory_order_acquire) >= number; }, deadline);
      }
    }
  }
};

/// Two put the same keys, all under one root, while a third looks for them.
struct Filling {
  static constexpr std::array<std::uint64_t, 3> keys{0, 1, 3};
  GrowingFile file{Descriptor(memfd_create("table", 0)), "the table", ""};
  Entries entries{file, {table_magic, table_layout_version, 0, 48 * kib, {}, {}}};
  std::array<int, keys.size()> stored{};

  Filling() {
    // All of it at once: growing takes a real mutex, which would stop every one of Relacy's
    // threads.
    file.grow_to(64 * kib);
    file.fault_in(0, 64 * kib);
    std::byte* const start = file.at(0, 64 * kib);
    const std::size_t links = (64 * kib - sizeof(TableHeader)) / sizeof(Link);
    if (target == Target::links) hooks::aim_at(start + sizeof(TableHeader), links, sizeof(Link));
  }

  void thread(unsigned index) {
    for (std::size_t nth = 0; nth < keys.size(); ++nth) {
      const std::size_t place = index == 1 ? keys.size() - 1 - nth : nth;
      const EntryKey key{keys[place], std::nullopt};
      const auto write = [&](std::byte* room) {
        hooks::note_write(room);
        room[0] = static_cast<std::byte>(place + 1);
      };
      if (index != 2 && entries.put(key, 4 * kib, false, write) == Table::Put::stored) {
        model::require(++stored[place] == 1);
      }
      const std::optional<EntryValue> found = entries.find(key);
      model::require(found || index == 2);
      if (!found) continue;
      hooks::note_read(found->bytes.data());
      model::require(found->bytes[0] == static_cast<std::byte>(place + 1));
    }
  }
};

/// A queue of two with the least ring. One or two put, and the rest get; with `sleeps`, each waits
/// for the others at the queue's bells.
template <unsigned producers>
struct Queueing {
  static constexpr int items = 20;

  struct Producer {
    explicit Producer(QueueList& list) : lane(QueueLane::claim(list, 0)), writer(lane) {}
    std::shared_ptr<QueueLane> lane;
    LaneWriter writer;
  };

  QueueRules rules;
  QueueList list{Address("", Pattern::queue)
                     .create({.options = {.capacity = 128 * kib},
                              .pattern = Pattern::queue,
                              .ring_bytes = 64 * kib},
                             [this](Segment& segment) {
                               segment.pattern_header<QueueHeader>().rules = rules;
                             })};
  std::array<std::optional<Producer>, producers> putting;
  std::array<std::optional<QueueSeat>, model::threads - producers> seats;
  std::array<int, items> times_got{};

  explicit Queueing(QueueRules chosen = {2, 0, 1}) : rules(chosen) {
    for (auto& each : putting) each.emplace(list);
    for (auto& each : seats) each.emplace(list);
    const Lane& lane = list.lane(0);
    if (target == Target::nodes) hooks::aim_at(lane.ring + lane.ring_mask + 1, 4 * items, 8);
  }

  template <class Ready>
  static void wait_at(CrowdBell bell, Ready ready) {
    Deadline deadline(waiting == Waiting::polls ? no_wait : forever);
    while (!ready() && !bell.wait(ready, deadline)) model::yield();
  }

  void put(Producer& producer, int number) {
    producer.lane->stage();
    std::byte* place = nullptr;
    for (Deadline at_once(no_wait); (place = producer.writer.reserve(12 * kib, at_once)) == nullptr;
         model::yield()) {
      producer.lane->make_room();
    }
    hooks::note_write(place);
    place[0] = static_cast<std::byte>(number);
    producer.writer.commit();
    wait_at(list.producers(), [&] { return producer.lane->link(); });
  }

  void get(QueueSeat& seat) {
    std::optional<QueueItem> item;
    wait_at(list.consumers(), [&] { return (item = list.take(seat.index())).has_value(); });
    FullEntry entry;
    seat.load(*item, entry);
    hooks::note_read(entry.bytes.data());
    model::require(++times_got.at(static_cast<std::size_t>(entry.bytes[0])) == 1);
    list.finish(*item);
  }

  void thread(unsigned index) {
    for (unsigned number = index; index < producers && number < items; number += producers)
      put(*putting.at(index), static_cast<int>(number));
    for (std::size_t nth = 0; index >= producers && nth < items / seats.size(); ++nth)
      get(*seats.at(index - producers));
  }
};

/// Two subscribers borrow frames, whose blocks the publisher uses again.
struct Streaming {
  static constexpr std::uint64_t frames = 8;
  std::shared_ptr<StreamLane> lane = std::make_shared<StreamLane>("s", StreamRules{1, 1}, 2, 0600);
  LaneWriter writer{lane};
  std::array<StreamSeat, 2> seats{{{"s", false, no_wait}, {"s", false, no_wait}}};

  Streaming() {
    if (target == Target::holders) hooks::aim_at(&lane->lane.blocks->holders, 8, sizeof(BlockSlot));
  }

  void thread(unsigned index) {
    for (std::uint64_t number = 0; index == 2 && number < frames; ++number) {
      Deadline at_once(no_wait);
      std::byte* const place = writer.reserve(40 * kib, at_once);
      hooks::note_write(name_of(*writer.block(0)));
      place[0] = static_cast<std::byte>(number);
      writer.commit();
    }
    for (; index != 2 && seats.at(index).first_unseen() < frames; model::yield()) {
      StreamSeat& seat = seats.at(index);
      Deadline deadline(waiting == Waiting::polls ? no_wait : forever);
      FullEntry entry;
      if (seat.await(true, deadline) != StreamSeat::News::frame || !seat.load(entry)) continue;
      hooks::note_read(name_of(*static_cast<LentBlock*>(entry.record_lease.get())->mapping()));
      model::require(entry.bytes[0] == static_cast<std::byte>(entry.sequence));
      seat.consume(StreamSeat::News::frame);
    }
  }
};

/// A consumer holds its items and exits cleanly, while a collector says task_done for each and a
/// joiner waits. The joiner must see what the collector wrote, and no loss.
struct Collecting {
  static constexpr int items = 3;

  Queueing<1> queue{{0, 1, 1}};
  std::array<std::byte, items> saved{};

  Collecting() {
    for (int number = 0; number < items; ++number) queue.put(*queue.putting[0], number);
  }

  void thread(unsigned index) {
    QueueList& list = queue.list;
    const std::uint32_t seat = queue.seats[0]->index();
    if (index == 0) {
      while (std::optional<QueueItem> item = list.take(seat)) list.hold(*item);
      list.disown(seat);
      list.recover(seat);
    } else if (index == 1) {
      for (const std::byte& result : saved) {
        hooks::note_write(&result);
        while (!list.finish_any()) model::yield();
      }
    } else {
      while (!list.all_done()) model::yield();
      for (const std::byte& result : saved) hooks::note_read(&result);
      model::require(list.header().lost.load(std::memory_order_acquire) == 0);
    }
  }
};

template <class Subject>
constexpr model::Program program_of() {
  static_assert(model::threads == 3);
  struct Holder {
    static Subject*& subject() {
      static Subject* subject = nullptr;
      return subject;
    }
  };
  return {[] {
            hooks::begin();
            Holder::subject() = new Subject;
          },
          [](unsigned index) {
            bool threw = false;
            try {
              Holder::subject()->thread(index);
            } catch (const Error&) {
              threw = true;
            }
            model::require(!threw);
          },
          [] {
            delete Holder::subject();
            hooks::end();
          }};
}

struct Check {
  const char* name;
  model::Program program;
  Waiting waiting;
  std::uint64_t executions;
  Fault fault = Fault::none;
  Target target = Target::nothing;
};

using enum Waiting;
using enum Fault;
constexpr model::Program records = program_of<Records>();
constexpr model::Program flood = program_of<Flood>();
constexpr model::Program blocks = program_of<Blocks>();
constexpr model::Program bookmarks = program_of<Bookmarks>();
constexpr model::Program stop = program_of<Stop>();
constexpr model::Program retaking = program_of<Retaking>();
constexpr model::Program clear_bell = program_of<ClearBell>();
constexpr model::Program filling = program_of<Filling>();
constexpr model::Program one_producer = program_of<Queueing<1>>();
constexpr model::Program two_producers = program_of<Queueing<2>>();
constexpr model::Program collecting = program_of<Collecting>();
constexpr model::Program streaming = program_of<Streaming>();

const Check checks[] = {
    {"stamp stored relaxed", records, polls, 1000, relaxed_writes, Target::stamp},
    {"stamp loaded relaxed", records, polls, 1000, relaxed_reads, Target::stamp},
    {"the same in a flood", flood, sleeps, 100, relaxed_reads, Target::stamp},
    {"cursor stored relaxed", records, polls, 1000, relaxed_writes, Target::tail},
    {"cursor loaded relaxed", records, polls, 1000, relaxed_reads, Target::tail},
    {"holders cleared relaxed", blocks, polls, 1000, relaxed_writes, Target::holders},
    {"holders loaded relaxed", blocks, polls, 1000, relaxed_reads, Target::holders},
    {"bookmark stored relaxed", bookmarks, polls, 1000, relaxed_writes, Target::bookmark},
    {"bookmark loaded relaxed", bookmarks, polls, 1000, relaxed_reads, Target::bookmark},
    {"flags loaded relaxed", stop, polls, 1000, relaxed_reads, Target::flags},
    {"no fence for a newcomer", retaking, polls, 3000, no_fence},
    {"newcomer's flags relaxed", retaking, polls, 3000, relaxed_writes, Target::flags},
    {"link stored relaxed", filling, polls, 1000, relaxed_writes, Target::links},
    {"link loaded relaxed", filling, polls, 1000, relaxed_reads, Target::links},
    {"node stored relaxed", one_producer, polls, 1000, relaxed_writes, Target::nodes},
    {"node loaded relaxed", one_producer, polls, 1000, relaxed_reads, Target::nodes},
    {"no fence at a crowd's bell", one_producer, sleeps, 3000, no_fence},
    {"task_done relaxed", collecting, polls, 1000, relaxed_writes, Target::nodes},
    {"no wake in a queue", one_producer, sleeps, 1000, no_wake},
    {"frame let go relaxed", streaming, polls, 3000, relaxed_writes, Target::holders},
    {"frame's holders relaxed", streaming, polls, 3000, relaxed_reads, Target::holders},
    {"no wake in a stream", streaming, sleeps, 1000, no_wake},
    {"no fence", clear_bell, sleeps, 500'000, no_fence},
    {"no membarrier", clear_bell, sleeps, 100'000, no_membarrier},
    {"no wake", records, sleeps, 1000, no_wake},

    {"records, polling", records, polls, 3000},
    {"records, sleeping", records, sleeps, 3000},
    {"records, no membarrier", records, sleeps_without_membarrier, 3000},
    {"flood", flood, sleeps, 200},
    {"blocks, polling", blocks, polls, 3000},
    {"blocks, sleeping", blocks, sleeps, 3000},
    {"bookmarks, polling", bookmarks, polls, 3000},
    {"bookmarks, sleeping", bookmarks, sleeps, 3000},
    {"stop", stop, polls, 3000},
    {"a newcomer", retaking, polls, 3000},
    {"table", filling, polls, 20'000},
    {"two consumers, polling", one_producer, polls, 2000},
    {"two consumers, sleeping", one_producer, sleeps, 2000},
    {"two producers, polling", two_producers, polls, 2000},
    {"two producers, sleeping", two_producers, sleeps, 2000},
    {"a clean exit", collecting, polls, 2000},
    {"stream, polling", streaming, polls, 2000},
    {"stream, sleeping", streaming, sleeps, 2000},
    {"clear bell", clear_bell, sleeps, 500'000},
};

// In a process of its own, as Relacy abandons an execution that fails.
bool is_as_expected(const Check& check) {
  std::fflush(stdout);
  if (fork() == 0) {
    hooks::fault = check.fault;
    hooks::membarrier_is_refused = check.waiting == Waiting::sleeps_without_membarrier;
    waiting = check.waiting;
    target = check.target;
    std::uint64_t executions = check.executions;
    const char* const finding = model::explore(check.program, executions);
    const bool expected = (finding != nullptr) == (check.fault != Fault::none);
    std::printf("%-28s %7lu executions: %s%s\n", check.name, executions,
                finding != nullptr ? finding : "no fault found", expected ? "" : "  <-- WRONG");
    std::fflush(stdout);
    _exit(expected ? 0 : 1);
  }
  int status = 0;
  wait(&status);
  if (WIFSIGNALED(status)) std::printf("%-28s crashed\n", check.name);
  return status == 0;
}

}  // namespace

// With an argument, it runs only the checks that have those words in their names.
int main(int argc, char** argv) {
  // A case that fails leaves its name behind.
  std::string directory = "/dev/shm/ringfeed-verify-XXXXXX";
  if (mkdtemp(directory.data()) == nullptr) return 1;
  setenv("RINGFEED_DIR", directory.c_str(), 1);
  bool passed = true;
  for (const Check& check : checks) {
    if (argc < 2 || std::string_view(check.name).find(argv[1]) != std::string_view::npos)
      passed &= is_as_expected(check);
  }
  std::filesystem::remove_all(directory);
  return passed ? 0 : 1;
}

// Senders of random sizes, killed and stopped at random, and a receiver that checks every byte.
#include <sys/stat.h>
#include <sys/wait.h>

#include <atomic>
#include <fstream>
#include <random>
#include <thread>

#include "verify/shared.hpp"

namespace {

constexpr std::uint32_t lanes = 3;
constexpr const char* channel = "soak";

/// How far the receiver is in one lane. It is one word, as the receiver may be killed too.
struct Progress {
  std::uint64_t next : 40;
  std::uint64_t life : 23;
  std::uint64_t death_told : 1;
};

struct Board {
  struct alignas(128) Sent {
    std::atomic<std::uint64_t> datasets;
  };
  std::array<Sent, lanes> sent;
  std::array<std::atomic<Progress>, lanes> received;
  std::atomic<std::uint64_t> bytes, deaths, repeats, reported_lost;
  alignas(128) std::atomic<bool> time_to_finish;
};

Board& board = make_shared_with_children<Board>();

struct Label {
  std::uint64_t sequence;
  std::uint64_t life;
  std::uint64_t checksum;
};

std::uint64_t checksum_of(std::span<const std::byte> bytes, std::uint64_t seed) {
  std::uint64_t sum = seed + bytes.size();
  for (std::size_t offset = 0; offset < bytes.size(); offset += sizeof sum) {
    std::uint64_t word = 0;
    std::memcpy(&word, bytes.data() + offset, std::min(sizeof word, bytes.size() - offset));
    sum = std::rotl(sum, 5) * 0x9e37'79b9'7f4a'7c15 ^ word;
  }
  return sum;
}

// Mostly small, often in a block, now and then sliced.
std::size_t random_size(std::mt19937_64& random) {
  const std::uint64_t kind = random() % 100'000;
  return random() % (kind < 3 ? 6 * mib : kind < 200 ? 400 * kib : kind < 2000 ? 16 * kib : 256);
}

void run_sender(std::uint32_t lane, std::uint64_t life, Timeout await_restart) {
  Sender sender(channel, {.lane = lane, .timeout = forever, .await_restart = await_restart});
  std::atomic<std::uint64_t>& sent = board.sent[lane].datasets;
  std::uint64_t sequence =
      segment_named(channel)->map_lane(lane, detail::Pages::expect).control->records;
  expect(sequence - sent <= 1, "the lane has all that earlier senders committed, and no more");
  std::mt19937_64 random(life);
  const auto fill_and_label = [&](std::span<std::byte> bytes) {
    fill(bytes, random());
    return Label{sequence, life, checksum_of(bytes, sequence * lanes + lane)};
  };
  Buffer repeated(64);
  for (sent = sequence; !board.time_to_finish; sent.store(++sequence, std::memory_order_release)) {
    // Every other thousand is of one size, and copied in: that takes the short cuts.
    if (sequence / 1000 % 2 == 0) {
      const Label label = fill_and_label(repeated);
      sender.send({bytes_view(std::as_bytes(std::span(&label, 1))), bytes_view(repeated)});
      continue;
    }
    Reservation batch =
        sender.reserve({bytes_spec(sizeof(Label)), bytes_spec(random_size(random))});
    const Label label = fill_and_label(batch[1].bytes());
    std::memcpy(batch[0].bytes().data(), &label, sizeof label);
    batch.commit();
  }
  sender.finish();
}

Label checked_label(const Dataset& dataset) {
  Label label{};
  expect(dataset.size() == 2 && dataset[0].bytes().size() == sizeof label, "a dataset is whole");
  std::memcpy(&label, dataset[0].bytes().data(), sizeof label);
  expect(label.sequence == dataset.sequence() &&
             label.checksum ==
                 checksum_of(dataset[1].bytes(), label.sequence * lanes + dataset.lane()),
         "a dataset is intact");
  return label;
}

class Checker {
 public:
  explicit Checker(bool successor) : may_repeat_(successor) {}

  void take(Dataset& dataset) {
    const Label label = checked_label(dataset);
    const Progress before = board.received[dataset.lane()];
    if (is_repeat(label.sequence, before)) return;
    expect(label.life == before.life || before.life == 0 || before.death_told,
           "a death is told before the successor's data");
    board.received[dataset.lane()].store(
        {(label.sequence + 1) & ((1ULL << 40U) - 1), label.life & ((1U << 23U) - 1), 0},
        std::memory_order_release);
    detail::count(board.bytes, dataset[1].bytes().size());
    if (dataset[1].bytes().size() >= 32 * kib || label.sequence % 1024 == 0) {
      std::swap(dataset, kept_[random_() % kept_.size()]);
      if (!dataset.empty()) checked_label(dataset);
    }
  }

  void lose(const DatasetLost& lost) {
    Progress progress = board.received[lost.lane()];
    if (is_repeat(lost.sequence(), progress)) return;
    ++progress.next;
    board.received[lost.lane()] = progress;
    ++board.reported_lost;
  }

  static void mourn(const SenderDied& death) {
    Progress progress = board.received[death.lane()];
    progress.death_told = 1;
    board.received[death.lane()] = progress;
    ++board.deaths;
  }

 private:
  bool is_repeat(std::uint64_t sequence, const Progress& progress) {
    if (sequence == progress.next) return false;
    expect(sequence + 1 == progress.next && std::exchange(may_repeat_, false),
           "none is missed, and only a successor repeats one");
    ++board.repeats;
    return true;
  }

  bool may_repeat_;
  std::mt19937_64 random_{1};
  std::vector<Dataset> kept_ = std::vector<Dataset>(32);
};

void run_receiver(bool successor) {
  Receiver receiver(channel, {.senders = lanes, .capacity = 4 * mib, .take_over = successor});
  Checker checker(successor);
  for (Dataset dataset;;) {
    try {
      if (receiver.receive(dataset) == Status::end) return;
      checker.take(dataset);
    } catch (const SenderDied& death) {
      Checker::mourn(death);
    } catch (const DatasetLost& lost) {
      expect(successor, lost.what());
      checker.lose(lost);
    }
  }
}

/// The most that was in use over some time.
struct Usage {
  std::size_t heap_kib = 0;
  std::size_t segment_kib = 0;
  std::size_t mappings = 0;

  void sample(pid_t receiver) {
    const std::string process = "/proc/" + std::to_string(receiver);
    std::ifstream status(process + "/status");
    std::string line;
    while (std::getline(status, line)) {
      if (line.starts_with("RssAnon:")) heap_kib = std::max(heap_kib, std::stoul(line.substr(8)));
    }
    std::size_t lines = 0;
    for (std::ifstream maps(process + "/maps"); std::getline(maps, line);) ++lines;
    mappings = std::max(mappings, lines);
    struct stat file {};
    stat(path_of(channel).c_str(), &file);
    segment_kib = std::max(segment_kib, static_cast<std::size_t>(file.st_blocks) / 2);
  }

  bool is_near(const Usage& earlier) const {
    const auto near = [](std::size_t now, std::size_t then) { return now <= then + then / 4; };
    return near(heap_kib, earlier.heap_kib) && near(segment_kib, earlier.segment_kib) &&
           near(mappings, earlier.mappings);
  }
};

class Soak {
 public:
  explicit Soak(bool kill_receiver) : kill_receiver_(kill_receiver) {
    parties_[lanes].emplace([] { run_receiver(false); });
    for (std::uint32_t lane = 0; lane < lanes; ++lane) start(lane);
  }

  void run(std::chrono::seconds duration, std::uint64_t datasets) {
    const Clock::time_point start = Clock::now();
    Clock::time_point last_progress = start;
    for (std::uint64_t seen = 0; Clock::now() < start + duration || seen < datasets;) {
      std::this_thread::sleep_for(std::chrono::microseconds(random_() % 100'000));
      disturb();
      usage_[Clock::now() < start + duration / 2 ? 0 : 1].sample(parties_[lanes]->pid());
      if (std::exchange(seen, received()) != seen) last_progress = Clock::now();
      expect(Clock::now() < last_progress + 60s, "datasets keep coming");
    }
    board.time_to_finish = true;
    alarm(120);
    for (std::optional<Child>& party : parties_) expect(party->join() == 0, "each ends well");
    for (std::uint32_t lane = 0; lane < lanes; ++lane) {
      expect(board.received[lane].load().next == board.sent[lane].datasets, "all sent is received");
    }
    report(Clock::now() - start);
    // A short run has yet to meet its largest datasets.
    expect(duration < 10min || usage_[1].is_near(usage_[0]), "memory is flat");
  }

 private:
  static std::uint64_t received() {
    std::uint64_t datasets = 0;
    for (const auto& lane : board.received) datasets += lane.load().next;
    return datasets;
  }

  void start(std::uint32_t party) {
    const std::uint64_t life = ++lives_;
    parties_[party].emplace([&] {
      if (party == lanes) return run_receiver(true);
      run_sender(party, life, kill_receiver_ ? forever : no_wait);
    });
  }

  void disturb() {
    const auto party = static_cast<std::uint32_t>(random_() % parties_.size());
    Child& child = *parties_[party];
    if (random_() % 2 == 0 || (party == lanes && !kill_receiver_)) {
      child.stop();
      std::this_thread::sleep_for(std::chrono::milliseconds(random_() % 150));
      child.resume();
      ++stops_;
    } else {
      kill(child.pid(), SIGKILL);
      expect(child.join() == -SIGKILL, "no party fails by itself");
      ++(party == lanes ? receiver_kills_ : sender_kills_);
      start(party);
    }
    siginfo_t ended{};
    waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT);
    expect(ended.si_pid == 0, std::string("no party fails by itself, but one ended by ") +
                                  (ended.si_code == CLD_EXITED ? "status " : "signal ") +
                                  std::to_string(ended.si_status));
  }

  void report(Clock::duration elapsed) const {
    std::printf("%ld s, %lu datasets, %lu MiB, %lu stops, %lu senders killed, %lu deaths told\n",
                elapsed / 1s, received(), board.bytes / mib, stops_, sender_kills_,
                board.deaths.load());
    std::printf("%lu receivers killed, %lu repeats, %lu reported as lost\n", receiver_kills_,
                board.repeats.load(), board.reported_lost.load());
    for (const Usage& half : usage_) {
      std::printf("most in the %s half: heap %zu KiB, segment %zu KiB, %zu mappings\n",
                  &half == usage_.data() ? "first" : "second", half.heap_kib, half.segment_kib,
                  half.mappings);
    }
  }

  bool kill_receiver_;
  std::array<std::optional<Child>, lanes + 1> parties_;  // The receiver is last.
  std::mt19937_64 random_{2};
  std::array<Usage, 2> usage_;
  std::uint64_t lives_ = 0;
  std::uint64_t stops_ = 0;
  std::uint64_t sender_kills_ = 0;
  std::uint64_t receiver_kills_ = 0;
};

}  // namespace

int main(int argc, char** argv) try {
  const std::string_view victims = argc == 4 ? argv[1] : "";
  if (victims != "senders" && victims != "all") {
    std::fputs("usage: soak senders|all SECONDS DATASETS\n", stderr);
    return 2;
  }
  const PrivateDirectory directory;
  Soak(victims == "all").run(std::chrono::seconds(std::stol(argv[2])), std::stoul(argv[3]));
  expect(directory.empty(), "nothing is left behind");
} catch (const std::exception& error) {
  std::fprintf(stderr, "soak: %s\n", error.what());
  return 1;
}

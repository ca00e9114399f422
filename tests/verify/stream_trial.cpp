// The victim publishes, subscribes, or opens and leaves a name, and the others must go on.
#include <ringfeed/queue.hpp>
#include <ringfeed/stream.hpp>

#include "verify/trial.hpp"

namespace test {
namespace {

constexpr std::array<std::string_view, 4> publisher_operations{"publish-large", "publish-small",
                                                               "succeed", "close-stream"};
constexpr std::array<std::string_view, 4> subscriber_operations{"latest-large", "latest-small",
                                                                "subscribe", "drop-frame"};
constexpr std::array<std::string_view, 4> namer_operations{"open-queue", "leave-queue",
                                                           "open-stream", "leave-stream"};

constexpr PublisherOptions stream_options{.keep = 2, .borrow = 2, .max_subscribers = 2};

/// A frame follows from its number, and all but one in four are large.
class Picture : public Parcel {
 public:
  explicit Picture(std::uint64_t number)
      : Parcel(number % 4 == 1 ? small_dataset : large_dataset, number) {}
};

bool is_whole(const Dataset& frame) { return Picture(frame.sequence()).matches(frame); }

/// Sends more frames than the ring or the blocks keep, and the viewer gets each.
void expect_frames_flow(Publisher& publisher, Subscriber& viewer, std::uint64_t first) {
  for (std::uint64_t number = first; number < first + 10; ++number) {
    publisher.send(Picture(number).views());
    Dataset frame;
    expect(viewer.latest(frame, no_wait) == Status::ok, "a frame comes");
    expect(frame.sequence() == number && is_whole(frame), "it is the newest, and whole");
  }
}

void expect_only_the_last_are_held() {
  const detail::Lane lane =
      segment_named(swept_channel, detail::Pattern::stream)->map_lane(0, detail::Pages::expect);
  for (const detail::BlockSlot& block : std::span(lane.blocks, detail::blocks_per_lane)) {
    expect(block.holders == 0 || (block.holders == detail::kept_bit &&
                                  block.entry + stream_options.keep >= lane.head()),
           "no block is held for good");
  }
}

void be_the_publisher(const Trial& trial) {
  make_time_repeatable();
  std::optional<Publisher> publisher;
  trial.perform("succeed", [&] { publisher.emplace(swept_channel, stream_options); });
  for (const auto& [operation, number] :
       {std::pair("publish-large", 4U), std::pair("publish-small", 5U)}) {
    const Picture picture(number);
    trial.perform(operation, [&] { publisher->send(picture.views()); });
  }
  trial.perform("close-stream", [&] { publisher->close(); });
}

void run_publishing(const Trial& trial) {
  std::optional<Publisher> publisher(std::in_place, swept_channel, stream_options);
  Subscriber viewer(swept_channel);
  Dataset kept;
  Dataset frame;
  for (std::uint64_t number = 0; number < 4; ++number) publisher->send(Picture(number).views());
  publisher->close();
  publisher.reset();
  Tracee victim([&] { be_the_publisher(trial); });
  expect(viewer.latest(kept, no_wait) == Status::ok, "the first publisher's frame comes");
  expect(viewer.latest(frame, no_wait) == Status::end, "and then its end");
  meet_fate(trial, victim);

  std::uint64_t next = 4;
  int endings = 0;
  bool has_died = false;
  const auto read_on = [&](Timeout timeout) {
    try {
      Status status = Status::ok;
      while ((status = viewer.receive(frame, timeout)) == Status::ok)
        expect(frame.sequence() == next++ && is_whole(frame), "its frames are in order, and whole");
      if (status == Status::end) ++endings;
    } catch (const SenderDied&) {
      has_died = true;
      ++endings;
    }
  };
  read_on(no_wait);
  if (trial.fate == Fate::stopped) {
    expect(victim.resume_and_join() == 0, "the victim ends well");
    read_on(no_wait);
    expect(next == 6 && endings == 1 && !has_died, "a stop is not taken for a death");
  } else if (trial.operation != "succeed") {
    if (endings == 0) read_on(trial.notice);
    expect(endings == 1, "an ending is reported in time");
    expect(has_died || (trial.operation == "close-stream" && next == 6), "a death is no clean end");
  }

  publisher.emplace(swept_channel, stream_options);
  read_on(no_wait);
  expect(endings <= 1, "an ending is reported once");
  expect_frames_flow(*publisher, viewer, next);
  expect(kept.sequence() == 3 && is_whole(kept), "a held frame is unchanged");
  kept.clear();
  expect_only_the_last_are_held();
}

void be_the_subscriber(const Trial& trial) {
  make_time_repeatable();
  std::optional<Subscriber> viewer;
  trial.perform("subscribe", [&] { viewer.emplace(swept_channel); });
  std::array<Dataset, 2> frames;
  trial.perform("latest-small", [&] { static_cast<void>(viewer->receive(frames[0], no_wait)); });
  trial.perform("latest-large", [&] { static_cast<void>(viewer->latest(frames[1], no_wait)); });
  for (const Dataset& frame : frames) expect(is_whole(frame), "the victim's frames are whole");
  fill(frames[1][0].bytes(), 77);
  trial.perform("drop-frame", [&] { frames[1].clear(); });
}

void run_subscribing(const Trial& trial) {
  Publisher publisher(swept_channel, stream_options);
  Subscriber viewer(swept_channel);
  for (std::uint64_t number = 0; number < 3; ++number) publisher.send(Picture(number).views());
  Tracee victim([&] { be_the_subscriber(trial); });
  meet_fate(trial, victim);

  Dataset frame;
  expect(viewer.latest(frame, no_wait) == Status::ok && is_whole(frame), "no write shows");
  frame.clear();
  expect_frames_flow(publisher, viewer, 3);
  if (trial.fate == Fate::stopped) expect(victim.resume_and_join() == 0, "the victim ends well");
  Subscriber successor(swept_channel);
  expect_frames_flow(publisher, successor, 13);
  expect_only_the_last_are_held();
}

template <class User>
void run_naming_of(const Trial& trial, std::string_view opening, std::string_view leaving) {
  Tracee victim([&] {
    std::optional<User> user;
    try {
      trial.perform(opening, [&] { user.emplace(swept_channel); });
    } catch (const Error& error) {
      if (error.code() != Errc::lane_taken) throw;  // The survivor is the publisher.
    }
    trial.perform(leaving, [&] { user.reset(); });
  });
  meet_fate(trial, victim);

  std::optional<User> survivor;
  try {
    survivor.emplace(swept_channel);
  } catch (const Error& error) {
    expect(trial.fate == Fate::stopped &&
               (error.code() == Errc::lane_taken ||
                (error.code() == Errc::seat_taken && trial.operation == leaving)),
           "only a live publisher, or a stop while the name is removed, is in the way");
  }
  if (trial.fate == Fate::stopped) expect(victim.resume_and_join() == 0, "the victim ends well");
  if (!survivor) survivor.emplace(swept_channel);

  Dataset got;
  if constexpr (std::is_same_v<User, Queue>) {
    survivor->put(Picture(0).views());
    expect(Queue(swept_channel).get(got, no_wait) == Status::ok, "the name is the survivor's");
  } else {
    survivor->send(Picture(0).views());
    Subscriber viewer(swept_channel, {.timeout = no_wait});
    expect(viewer.latest(got, no_wait) == Status::ok, "the name is the survivor's");
  }
}

void run_naming(const Trial& trial) {
  if (trial.operation.ends_with("queue"))
    return run_naming_of<Queue>(trial, "open-queue", "leave-queue");
  run_naming_of<Publisher>(trial, "open-stream", "leave-stream");
}

}  // namespace

const Role publisher_role{"publisher", publisher_operations, true, run_publishing, 1};
const Role subscriber_role{"subscriber", subscriber_operations, true, run_subscribing, 1};
const Role namer_role{"namer", namer_operations, false, run_naming, 0};

}  // namespace test

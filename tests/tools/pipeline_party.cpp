// One party to a pipeline, as slow, greedy or stuck as a test asks for.
//
//     pipeline_party receive|send|loader NAME [OPTION=VALUE]...
//
// It prints a line once it is in that state, and stays in it until it is killed.
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <map>
#include <thread>

#include <ringfeed/ringfeed.hpp>

namespace {

using namespace ringfeed;

std::map<std::string, std::string> options;

std::uint32_t number(const std::string& name, std::uint32_t otherwise = 0) {
  return options.contains(name) ? static_cast<std::uint32_t>(std::stoul(options[name])) : otherwise;
}

std::optional<std::uint32_t> maybe(const std::string& name) {
  return options.contains(name) ? std::optional(number(name)) : std::nullopt;
}

void nap(std::uint32_t milliseconds) {
  std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
}

void announce(const std::string& line) { dprintf(STDOUT_FILENO, "%s\n", line.c_str()); }

[[noreturn]] void hang() {
  while (true) pause();
}

ReceiverOptions channel_options() {
  return {.senders = maybe("senders"),
          .depth = maybe("depth"),
          .capacity = maybe("capacity"),
          .ordered = number("ordered") != 0,
          .receivers = number("receivers", 1)};
}

template <class Result, class End>
void receive(End end) {
  announce(end.handle());
  std::vector<Result> kept;
  for (std::uint32_t count = 0; count != number("count", ~0U);) {
    Result dataset;
    try {
      if (end.receive(dataset, number("poll") != 0 ? no_wait : forever) != Status::ok) {
        nap(1);
        continue;
      }
    } catch (const LaneError&) {
      continue;
    }
    if (count++ < number("keep")) kept.push_back(dataset);
    nap(number("pause"));
  }
  if (options["then"] == "stop") end.stop();
  if (options["then"] == "close") static_cast<void>(End(std::move(end)));
  announce("done");
  hang();
}

Reservation reserve_batch(Sender& sender) {
  const std::string key = options.contains("key") ? options["key"] : "image";
  return sender.reserve({{key,
                          {parse_dtype(options.contains("dtype") ? options["dtype"] : "uint8"),
                           {number("rows", 64), 1024}}},
                         {"label", {DType::int64, {4}}}});
}

void send(const std::string& channel) {
  std::optional<Sender> sender(std::in_place, channel, SenderOptions{.lane = maybe("lane")});
  if (!options.contains("count")) announce("sending");
  try {
    for (std::uint32_t count = 0; count != number("count", ~0U); ++count) {
      Reservation batch = reserve_batch(*sender);
      if (count % number("burst", 1) == 0) nap(number("pause"));
      batch.commit();
    }
  } catch (const Error&) {
    hang();  // It stays attached to a channel whose receiver has gone.
  }
  const std::string then = options["then"];
  std::optional<Reservation> open;
  if (then == "reserve") open = reserve_batch(*sender);
  if (then == "abort") sender->abort(options["reason"]);
  if (then == "finish" || then == "leave") sender->finish();
  if (then == "leave") sender.reset();
  announce("done");
  hang();
}

// As a loader's worker: it makes a batch for each index that comes on a channel of its own.
[[noreturn]] void work(const std::string& batches, std::uint32_t lane, int handles) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  Receiver indices("", {.senders = 1});
  Sender sender(batches, {.lane = lane});
  dprintf(handles, "%s", indices.handle().c_str());
  for (Dataset index; indices.receive(index) == Status::ok;) {
    nap(lane == maybe("slow_worker") ? 150 : number("work"));
    reserve_batch(sender).commit();
  }
  hang();
}

void load() {
  const std::uint32_t workers = number("workers");
  Receiver batches("", {.senders = workers, .depth = 4});
  std::vector<Sender> indices;
  const std::array<std::int64_t, 1> index{};
  for (std::uint32_t lane = 0; lane < workers; ++lane) {
    std::array<int, 2> ends{};
    std::array<char, 256> handle{};
    if (pipe(ends.data()) != 0) std::abort();
    if (fork() == 0) work(batches.handle(), lane, ends[1]);
    if (read(ends[0], handle.data(), handle.size() - 1) <= 0) std::abort();
    indices.emplace_back(handle.data());
    for (std::uint32_t ahead = 0; ahead < number("prefetch", 2); ++ahead) {
      indices.back().send({TensorView(index)});
    }
  }
  announce(batches.handle());
  Dataset batch;
  std::vector<std::uint32_t> taken(workers);
  for (std::uint32_t lane = 0;; lane = (lane + 1) % workers) {
    // An eager loader takes batches as they come, and puts them in order itself.
    for (; taken[lane] == 0; ++taken[batch.lane()]) {
      const bool eager = number("eager") != 0;
      if ((eager ? batches.receive(batch) : batches.receive_from(lane, batch)) != Status::ok)
        return;
    }
    --taken[lane];
    indices[lane].send({TensorView(index)});
    nap(number("step"));
  }
}

}  // namespace

int main(int argc, char** argv) try {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const std::vector<std::string> words(argv + 1, argv + argc);
  for (const std::string& word : std::span(words).subspan(2)) {
    options[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  }
  if (options.contains("command")) prctl(PR_SET_NAME, options["command"].c_str());
  if (words[0] == "send") {
    send(words[1]);
  } else if (words[0] == "loader") {
    load();
  } else if (options.contains("device")) {
    receive<DeviceDataset>(Drain(words[1], open_device(options["device"]), channel_options()));
  } else {
    receive<Dataset>(Receiver(words[1], channel_options()));
  }
  return 1;
} catch (const std::exception& error) {
  dprintf(STDERR_FILENO, "%s\n", error.what());
  return 1;
}

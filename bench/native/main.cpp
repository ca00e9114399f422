// Runs one trial, and prints its figures as JSON. suite.py says which are run.
//
//   ringfeed_trial SCENARIO [SUBJECT] [OPTION=NUMBER]...    The options are those of a Trial.
//   ringfeed_trial describe
#include <unistd.h>

#include <iostream>

#include <boost/version.hpp>
#include <ringfeed/device.hpp>

#include "devices.hpp"
#include "limits.hpp"
#include "links/bare_ring.hpp"
#include "links/message_queue.hpp"
#include "links/moodycamel.hpp"
#include "links/ringfeed.hpp"
#include "links/unix_socket.hpp"
#include "scenarios.hpp"
#ifdef WITH_LINKED_PEERS
#include "links/iceoryx.hpp"
#include "links/zeromq.hpp"
#endif

namespace bench {

void fail(const char* why) {
  std::cerr << "ringfeed_trial: " << why << '\n';
  _exit(1);
}

namespace {

template <class Link>
Reading run_link(const std::string& scenario, const Trial& trial) {
  if (scenario == "flood") return flood<Link>(trial);
  if (scenario == "paced" && trial.pace != 0) return paced<Link>(trial);
  if (scenario == "idle") return idle<Link>(trial);
  if (scenario == "round-trip") return round_trip<Link>(trial);
  fail("there is no such scenario, or it needs a pace");
}

Reading run(const std::string& scenario, const std::string& subject, Trial trial) {
  if (scenario == "cache-line") return cache_line_round_trip(trial);
  if (scenario == "memcpy") return memcpy_rate(trial);
  if (scenario == "drain") return drain(trial, subject);
  if (scenario == "bare-write") return bare_write(trial, subject);
  if (scenario == "outfeed") return outfeed(trial, subject);
  if (scenario == "bare-read") return bare_read(trial, subject);

  if (subject == "ring") return run_link<RingLink>(scenario, trial);
  trial.named = subject == "named-channel";
  if (subject == "channel" || trial.named) return run_link<ChannelLink>(scenario, trial);
  if (subject == "bare") return run_link<BareRing>(scenario, trial);

  if (subject == "message-queue") return run_link<MessageQueueLink>(scenario, trial);
  if (subject == "socket") return run_link<SocketLink>(scenario, trial);
  if (subject == "moodycamel") {
    return trial.size == 64 ? run_link<MoodycamelValues>(scenario, trial)
                            : run_link<MoodycamelPointers>(scenario, trial);
  }
#ifdef WITH_LINKED_PEERS
  if (subject == "zeromq") return run_link<ZeroMqLink>(scenario, trial);
  if (subject == "iceoryx") return run_link<IceoryxLink<Waiting::polling>>(scenario, trial);
  if (subject == "iceoryx-wait-set")
    return run_link<IceoryxLink<Waiting::wait_set>>(scenario, trial);
#endif
  fail("this build has no such transport; `make bench` installs them all");
}

void set_option(Trial& trial, const std::string& name, const std::string& value) {
  const std::map<std::string, std::size_t*> counts{
      {"size", &trial.size},        {"senders", &trial.senders}, {"tensors", &trial.tensors},
      {"shapes", &trial.shapes},    {"depth", &trial.depth},     {"pace", &trial.pace},
      {"pause_ns", &trial.pause_ns}};
  require(name == "seconds" || counts.contains(name), "there is no such option");
  require(std::stod(value) > 0, "an option must be above zero");
  if (name == "seconds") {
    trial.duration = Seconds(std::stod(value));
  } else {
    *counts.at(name) = std::stoul(value);
  }
}

void describe() {
  std::cout << R"({"versions": {"compiler": ")" << RINGFEED_COMPILER << R"(", "Boost": ")"
            << BOOST_VERSION / 100'000 << '.' << BOOST_VERSION / 100 % 1000;
#ifdef WITH_LINKED_PEERS
  std::cout << R"(", "iceoryx": ")" << ICEORYX_VERSION << R"(", "ZeroMQ": ")" << ZMQ_VERSION_MAJOR
            << '.' << ZMQ_VERSION_MINOR << '.' << ZMQ_VERSION_PATCH;
#endif
  const char* separator = R"("}, "devices": [")";
  for (const std::string& name : ringfeed::list_devices()) {
    std::cout << std::exchange(separator, R"(", ")") << name;
  }
  std::cout << "\"]}\n";
}

void run_command(const std::vector<std::string>& arguments) {
  require(!arguments.empty(), "name a scenario; bench/native/main.cpp lists them");
  if (arguments[0] == "describe") return describe();
  Trial trial;
  std::string subject;
  for (const std::string& argument : std::span(arguments).subspan(1)) {
    const std::size_t equals = argument.find('=');
    if (equals == std::string::npos) {
      subject = argument;
    } else {
      set_option(trial, argument.substr(0, equals), argument.substr(equals + 1));
    }
  }
  require(trial.size % (8 * trial.tensors) == 0, "each tensor must be a multiple of 8 bytes");

  const char* separator = "{";
  for (const auto& [name, figure] : run(arguments[0], subject, trial)) {
    std::cout << std::exchange(separator, ", ") << '"' << name << "\": " << figure;
  }
  std::cout << "}\n";
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  try {
    bench::run_command({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    bench::fail(error.what());
  }
}

#include "arguments.hpp"

#include <charconv>
#include <cstdlib>

#include <CLI/CLI.hpp>
#include <ringfeed/size.hpp>

#include "terminal.hpp"

namespace ringfeed::tools {
namespace {

constexpr const char* inspect_examples = R"(Examples:
  inspect-ring                     list your channels, each with a verdict
  inspect-ring train               why is channel "train" slow or stuck?
  inspect-ring --pid 4242 --watch  follow the loaders of a training job
  inspect-ring train --check       a health probe
  inspect-ring ./saved-segment     look at a copy, after a crash
  inspect-ring --file message.bin  explain a message in the wire format

Exit status: 0; 1 for an error, or if --check finds a fault; 2 for bad usage.)";

constexpr const char* command_examples = R"(Examples:
  ringfeed receive train --out got &  ringfeed send train a.npy b.npy
  ringfeed record train --out epoch.rec --senders 4
  ringfeed replay train epoch.rec --epochs 10

`ringfeed COMMAND --help` has more.
Exit status: 0 for a clean end; 1 for a failure; 2 for bad usage.)";

using Store = std::function<void(const std::string&)>;

CLI::Option* add(CLI::App& app, const char* name, const char* type, const char* help,
                 const Store& store) {
  const auto take = [store](const CLI::results_t& values) {
    for (const std::string& value : values) store(value);
    return true;
  };
  return app.add_option(name, take, help)->type_name(type);
}

template <class Target>
CLI::Option* add_text(CLI::App& app, const char* name, const char* type, Target& target,
                      const char* help) {
  return add(app, name, type, help, [&target, name](const std::string& text) {
    if (text.empty()) throw CLI::ValidationError(name, "it is empty");
    target = text;
  });
}

template <class Number>
Number parse_number(const char* name, const std::string& text, Number least, Number most) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() ||
      !(value >= least && value <= most)) {
    throw CLI::ValidationError(
        name, format("{} is not a number from {} to {}", quote(text), least, most));
  }
  return value;
}

template <class Target>
CLI::Option* add_integer(CLI::App& app, const char* name, Target& target, int least, int most,
                         const char* help) {
  return add(app, name, "N", help, [=, &target](const std::string& text) {
    target = static_cast<std::uint32_t>(parse_number(name, text, least, most));
  });
}

CLI::Option* add_seconds(CLI::App& app, const char* name, double& target, const char* help) {
  return add(app, name, "SECONDS", help, [name, &target](const std::string& text) {
    target = parse_number(name, text, 0.01, 1e6);
  });
}

void add_timeout(CLI::App& app, Timeout& target, const char* help) {
  add(app, "--timeout", "SECONDS", help, [&target](const std::string& text) {
    target = std::chrono::duration<double>(parse_number("--timeout", text, 0.0, 1e9));
  });
}

CLI::Option* add_switch(CLI::App& app, const char* name, bool& target, const std::string& help) {
  return app.add_flag_callback(
      name, [&target] { target = true; }, help);
}

void parse(CLI::App& app, int argc, char** argv) {
  app.set_version_flag("--version", app.get_name() + " " RINGFEED_VERSION);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    std::exit(app.exit(request));
  } catch (const CLI::ParseError& error) {
    complain(format("{}; see --help", error.what()));
    std::exit(exit_usage);
  }
}

CLI::App& add_command(CLI::App& app, CommandArguments& arguments, CommandArguments::Action action,
                      const char* name, const char* help, const char* examples) {
  CLI::App& command = *app.add_subcommand(name, help);
  command.footer(std::string("Examples:\n") + examples);
  command.callback([&arguments, action] { arguments.action = action; });
  if (action != CommandArguments::Action::devices) {
    add_text(command, "NAME", "", arguments.channel, "The channel")->required();
  }
  return command;
}

void add_sender_options(CLI::App& command, CommandArguments& arguments) {
  add_integer(command, "--lane", arguments.sender.lane, 0, 1023, "The lane to take (default: any)");
  add_timeout(command, arguments.sender.timeout, "How long to wait for the channel (default: 30)");
}

void add_receiver_options(CLI::App& command, CommandArguments& arguments) {
  ReceiverOptions& options = arguments.receiver;
  add_integer(command, "--senders", options.senders, 1, 1024,
              "End when this many have finished (default: 1)");
  add_integer(command, "--count", arguments.count, 1, INT_MAX, "End after this many datasets");
  add_timeout(command, arguments.timeout, "Fail if no dataset comes for this long");
  add_switch(command, "--ordered", options.ordered, "Take the lanes strictly in turn");
  add_integer(command, "--depth", options.depth, 1, 65'536, "The datasets that may wait in a lane");
  add(command, "--capacity", "SIZE", "A lane's memory, like 512MiB", [&](const std::string& text) {
    try {
      options.capacity = parse_size(text);
    } catch (const Error& error) {
      throw CLI::ValidationError("--capacity", error.what());
    }
  });
  add_switch(command, "--overwrite", arguments.overwrite, "Replace what an earlier run wrote");
}

}  // namespace

InspectArguments parse_inspect_arguments(int argc, char** argv) {
  InspectArguments arguments;
  CLI::App app("Shows why a ringfeed channel is slow or stuck, without disturbing it.",
               "inspect-ring");
  app.footer(inspect_examples);
  CLI::Option* const name = add_text(app, "NAME", "", arguments.channel,
                                     "A channel, or with a slash the path of a segment");
  CLI::Option* const pid = add_integer(app, "--pid", arguments.pid, 1, INT_MAX,
                                       "The channels of a process and its descendants");
  CLI::Option* const file = add_text(app, "--file", "MESSAGE", arguments.message_file,
                                     "Explain a saved message item by item");
  CLI::Option* const json = add_switch(app, "--json", arguments.json, "Print JSON");
  CLI::Option* const prometheus =
      add_switch(app, "--prometheus", arguments.prometheus, "Print Prometheus metrics");
  CLI::Option* const watch =
      add_switch(app, "--watch", arguments.watch, "Keep looking, with graphs; q quits");
  CLI::Option* const check =
      add_switch(app, "--check", arguments.check, "Exit with 1 if a channel is dead or stalled");
  CLI::Option* const clean =
      add_switch(app, "--clean", arguments.clean, "Remove channels whose every party is dead");
  add_seconds(app, "--interval", arguments.interval, "How long to measure for (default: 1)");
  add_seconds(app, "--stall-after", arguments.stall_after,
              "How long without progress is a stall (default: 30)");
  pid->excludes(name);
  file->excludes(name, pid, prometheus, watch, check, clean);
  clean->excludes(pid, json, prometheus, watch, check);
  prometheus->excludes(json, watch);
  check->excludes(watch);
  // Each option's list of the others would bury its help.
  struct Terse : CLI::Formatter {
    std::string make_option_opts(const CLI::Option* option) const override {
      return option->get_type_size() == 0 ? "" : " " + option->get_type_name();
    }
  };
  app.formatter(std::make_shared<Terse>());
  app.get_formatter()->column_width(26);
  parse(app, argc, argv);
  return arguments;
}

CommandArguments parse_command_arguments(int argc, char** argv) {
  using Action = CommandArguments::Action;
  CommandArguments arguments;
  CLI::App app("Moves tensors between files and ringfeed channels.", "ringfeed");
  app.footer(command_examples);
  app.require_subcommand(0, 1);  // Requiring one would hide the name of a misspelled one.
  app.callback([&] {
    if (app.get_subcommands().empty()) {
      throw CLI::RequiredError("A command (send, receive, record, replay or devices)");
    }
  });

  CLI::App& send = add_command(app, arguments, Action::send, "send",
                               "Send .npy files, one dataset each, then the end marker",
                               "  ringfeed send train batches/*.npy\n"
                               "  zcat big.npy.gz | ringfeed send train - --lane 2");
  add(send, "FILE", "", "A .npy file, or - for standard input",
      [&](const std::string& file) { arguments.files.push_back(file); })
      ->required()
      ->expected(1, -1)
      ->allow_extra_args();
  add_sender_options(send, arguments);

  CLI::App& receive = add_command(app, arguments, Action::receive, "receive",
                                  "Write each tensor that comes as DIR/DATASET-TENSOR.npy",
                                  "  ringfeed receive train --out got\n"
                                  "  ringfeed receive train --out got --senders 4 --device cuda:0");
  add_text(receive, "--out", "DIR", arguments.path, "Made if it is missing")->required();
  add_text(receive, "--device", "D", arguments.device, "Pass the tensors through this device");
  add_receiver_options(receive, arguments);

  CLI::App& record =
      add_command(app, arguments, Action::record, "record", "Save a stream to one file",
                  "  ringfeed record train --out epoch.rec --senders 4\n"
                  "  ringfeed record train --out - --count 100 | zstd > first.rec.zst");
  add_text(record, "--out", "FILE", arguments.path, "A file, or - for standard output")->required();
  add_receiver_options(record, arguments);

  CLI::App& replay =
      add_command(app, arguments, Action::replay, "replay", "Send a saved stream at full speed",
                  "  ringfeed replay train epoch.rec --epochs 10\n"
                  "  zstdcat first.rec.zst | ringfeed replay train -");
  add_text(replay, "FILE", "", arguments.path, "A recording, or - for standard input")->required();
  add_integer(replay, "--epochs", arguments.epochs, 1, INT_MAX, "Play it this many times");
  add_sender_options(replay, arguments);

  add_command(app, arguments, Action::devices, "devices", "List the devices, the best first",
              "  ringfeed devices");
  parse(app, argc, argv);
  return arguments;
}

}  // namespace ringfeed::tools

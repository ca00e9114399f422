#include <sys/stat.h>

#include <ringfeed/sender.hpp>

#include "commands.hpp"
#include "deadline.hpp"
#include "interruption.hpp"
#include "npy.hpp"
#include "recording.hpp"

namespace ringfeed::tools {
namespace {

/// Whatever goes wrong in `body` reaches the receiver as the reason for an abnormal end.
template <class Body>
void with_sender(const CommandArguments& arguments, Body body) {
  const WaitHook while_awaiting_the_channel(Interruptible<Sender>::throw_if_interrupted);
  Interruptible<Sender> sender(arguments.channel, arguments.sender);
  try {
    try {
      body(*sender);
    } catch (const Stopped&) {
      Interruptible<Sender>::throw_if_interrupted();
      throw;
    }
  } catch (const std::exception& error) {
    sender->abort(error.what());
    throw;
  }
}

bool can_be_read_once(const std::string& path) {
  struct stat status {};
  return path == "-" || (stat(path.c_str(), &status) == 0 && S_ISFIFO(status.st_mode));
}

// A misspelled name should not end a receiver's epoch. Returns the bytes to come, if that is known.
std::optional<std::size_t> check_files(const std::vector<std::string>& paths) {
  std::size_t total = 0;
  bool known = true;
  for (const std::string& path : paths) {
    if (can_be_read_once(path)) {
      known = false;
      continue;
    }
    try {
      Input input(path);
      total += read_npy_header(input).data_bytes();
    } catch (const Error& error) {
      fail(error.code(), "{} (nothing was sent)", error.what());
    }
  }
  return known ? std::optional(total) : std::nullopt;
}

void send_file(Sender& sender, const std::string& path, Progress& progress) {
  Input input(path);
  const NpyHeader header = read_npy_header(input);
  if (header.spec.dtype != DType::string) {
    Reservation dataset = sender.reserve({header.spec});
    read_npy_elements(input, header, dataset[0].bytes(), progress);
    dataset.commit();
    return;
  }
  const std::vector<std::byte> payload = read_npy_strings(input, header, progress);
  const TensorView strings(DType::string, header.spec.shape, payload);
  StructureBuilder structure;
  const bool text = header.kind == 'U';
  const std::string descr =
      strings_descr(text, header.element_bytes / (text ? sizeof(char32_t) : 1));
  structure.list(1).tagged(std::string(strings_tag) + descr).tensor(0);
  sender.send(DatasetView{.tensors = {&strings, 1}, .structure = structure.encoded()});
}

void send_epoch(Sender& sender, RecordingReader& recording, Progress& progress) {
  while (const std::optional<Message> message = recording.next()) {
    sender.send(DatasetView{message->tensors, message->name,
                            message->structure ? message->structure->encoded() : Bytes()});
    progress.add_bytes(recording.last_bytes());
    progress.add_dataset();
  }
  progress.add_bytes(recording.last_bytes());
  sender.finish();
}

}  // namespace

void send_files(const CommandArguments& arguments) {
  Progress progress("sent", check_files(arguments.files));
  with_sender(arguments, [&](Sender& sender) {
    for (const std::string& path : arguments.files) {
      send_file(sender, path, progress);
      progress.add_dataset();
    }
    sender.finish();
  });
}

void replay_recording(const CommandArguments& arguments) {
  if (arguments.epochs > 1 && can_be_read_once(arguments.path)) {
    fail(Errc::invalid_argument, "a pipe can be played only once; give --epochs a file's name");
  }
  RecordingReader recording(arguments.path);
  std::optional<std::size_t> total = recording.remaining();
  if (total) *total *= arguments.epochs;
  Progress progress("sent", total);
  with_sender(arguments, [&](Sender& sender) {
    for (std::size_t epoch = 0; epoch < arguments.epochs; ++epoch) {
      if (epoch != 0) recording = RecordingReader(arguments.path);
      send_epoch(sender, recording, progress);
    }
  });
}

}  // namespace ringfeed::tools

#include <sys/stat.h>

#include <ringfeed/sender.hpp>

#include "commands.hpp"
#include "deadline.hpp"
#include "interruption.hpp"
#include "numpy_files.hpp"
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
std::optional<std::size_t> check_files(const CommandArguments& arguments) {
  std::size_t total = 0;
  bool known = true;
  for (const std::string& path : arguments.files) {
    if (can_be_read_once(path)) {
      known = false;
      continue;
    }
    try {
      for (const SavedArray& array : NumpyFile(path, arguments.max_unpacked).list()) {
        total += array.header.data_bytes();
      }
    } catch (const Error& error) {
      fail(error.code(), "{} (nothing was sent)", error.what());
    }
  }
  return known ? std::optional(total) : std::nullopt;
}

// An archive is a dict. Any other file is a list, which needs a structure only for tags.
StructureBuilder structure_of(const std::vector<SavedArray>& arrays, bool is_archive) {
  const auto has_tag = [](const SavedArray& array) { return !array.header.dtype.tag.empty(); };
  StructureBuilder structure;
  if (!is_archive && std::ranges::none_of(arrays, has_tag)) return structure;
  is_archive ? structure.dict(arrays.size()) : structure.list(arrays.size());
  for (std::size_t index = 0; index < arrays.size(); ++index) {
    if (is_archive) structure.text(arrays[index].name);
    if (has_tag(arrays[index])) structure.tagged(arrays[index].header.dtype.tag);
    structure.tensor(index);
  }
  return structure;
}

void send_in_place(Sender& sender, NumpyFile& file, const std::vector<SavedArray>& arrays,
                   Progress& progress) {
  std::vector<TensorSpec> specs;
  specs.reserve(arrays.size());
  for (const SavedArray& array : arrays) specs.push_back(array.header.spec());
  const StructureBuilder structure = structure_of(arrays, file.is_archive());
  Reservation dataset =
      sender.reserve(DatasetSpec{.tensors = specs, .structure = structure.encoded()});

  const auto require_unchanged = [&](bool is_same) {
    if (is_same) return;
    fail(Errc::invalid_argument, "{} changed while it was read; send it again", file.label());
  };
  std::size_t count = 0;
  file.read([&](const SavedArray& array, Source& elements) {
    require_unchanged(count < arrays.size() && array.header.dtype == arrays[count].header.dtype &&
                      array.header.shape == arrays[count].header.shape);
    read_npy_elements(elements, array.header, dataset[count++].bytes(), progress);
  });
  require_unchanged(count == arrays.size());
  dataset.commit();
}

void send_copy(Sender& sender, NumpyFile& file, Progress& progress) {
  std::vector<SavedArray> arrays;
  std::vector<TensorView> tensors;
  std::vector<std::vector<std::byte>> strings;
  std::vector<std::unique_ptr<std::byte[]>> numbers;
  file.read([&](const SavedArray& array, Source& elements) {
    const NpyHeader& header = arrays.emplace_back(array).header;
    MutableBytes payload;
    if (header.dtype.wire == DType::string) {
      payload = strings.emplace_back(read_npy_strings(elements, header, progress));
    } else {
      // Left untouched, so that a header alone cannot claim the memory.
      const std::size_t size = header.data_bytes();
      if (!numbers.emplace_back(new (std::nothrow) std::byte[size])) {
        fail(Errc::too_large, "{} has an array of {}, which memory cannot hold; split it",
             elements.label(), format_size(size));
      }
      payload = {numbers.back().get(), size};
      read_npy_elements(elements, header, payload, progress);
    }
    tensors.emplace_back(header.dtype.wire, header.spec().shape, payload);
  });
  const StructureBuilder structure = structure_of(arrays, file.is_archive());
  sender.send(DatasetView{.tensors = tensors, .structure = structure.encoded()});
}

// Room can be reserved only if every size is known first, which those of strings are not.
void send_file(Sender& sender, NumpyFile file, Progress& progress) {
  if (!file.can_list()) return send_copy(sender, file, progress);
  const std::vector<SavedArray> arrays = file.list();
  const bool has_strings = std::ranges::any_of(
      arrays, [](const SavedArray& array) { return array.header.dtype.wire == DType::string; });
  has_strings ? send_copy(sender, file, progress) : send_in_place(sender, file, arrays, progress);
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
  Progress progress("sent", check_files(arguments));
  with_sender(arguments, [&](Sender& sender) {
    for (const std::string& path : arguments.files) {
      send_file(sender, NumpyFile(path, arguments.max_unpacked), progress);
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

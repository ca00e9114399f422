#include "recording.hpp"

#include <fcntl.h>
#include <sys/stat.h>

namespace ringfeed::tools {
namespace {

constexpr std::uint32_t recording_version = 1;

template <class Number>
Bytes bytes_of(const Number& number) {
  return std::as_bytes(std::span(&number, 1));
}

template <class Number>
bool read_number(Input& input, Number& number) {
  return input.read(std::as_writable_bytes(std::span(&number, 1))) == sizeof number;
}

bool exists(const std::string& path) {
  struct stat status {};
  return lstat(path.c_str(), &status) == 0;
}

Descriptor open_recording(const std::string& path) {
  Descriptor file(path == "-" ? fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0)
                              : open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  if (!file) fail_on_file("create", quote(path));
  if (isatty(file.get()) != 0) {
    fail(Errc::invalid_argument, "a recording is not for a terminal; pipe it or name a file");
  }
  return file;
}

}  // namespace

RecordingWriter::RecordingWriter(const std::string& path)
    : label_(path == "-" ? "standard output" : quote(path)),
      unused_path_(path == "-" || exists(path) ? "" : path),
      file_(open_recording(path)),
      replaces_something_(path != "-" && lseek(file_.get(), 0, SEEK_END) > 0) {}

RecordingWriter::~RecordingWriter() {
  if (!unused_path_.empty() && lseek(file_.get(), 0, SEEK_END) == 0) unlink(unused_path_.c_str());
}

void RecordingWriter::start() {
  unused_path_.clear();
  if (replaces_something_ &&
      (ftruncate(file_.get(), 0) != 0 || lseek(file_.get(), 0, SEEK_SET) != 0)) {
    fail_on_file("replace", label_);
  }
  write_all(file_.get(), as_bytes(recording_magic), label_);
  write_all(file_.get(), bytes_of(recording_version), label_);
}

void RecordingWriter::write(Bytes message) {
  torn_ = true;
  write_all(file_.get(), bytes_of(std::uint64_t{message.size()}), label_);
  write_all(file_.get(), message, label_);
  torn_ = false;
}

void RecordingWriter::abort(std::string_view reason) noexcept {
  try {
    // After half a message, a marker would be read as the rest of its tensor.
    if (!torn_) write(encode_abnormal(reason));
  } catch (const std::exception&) {
    // It reads as cut off, which is no clean end either.
  }
}

RecordingReader::RecordingReader(const std::string& path) : input_(path) {
  input_.read(message_, recording_magic.size());
  std::uint32_t version = 0;
  if (as_text(message_) != recording_magic || !read_number(input_, version)) {
    fail(Errc::invalid_argument, "{} is not a recording; make one with `ringfeed record`",
         input_.label());
  }
  if (version != recording_version) {
    fail(
        Errc::wrong_version,
        "{} is a recording of version {}, and this ringfeed reads {}; use the release that made it",
        input_.label(), version, recording_version);
  }
}

std::optional<Message> RecordingReader::next() {
  Message message = read_message();
  if (message.kind == Message::Kind::abnormal) refuse("ends abnormally", message.reason);
  if (message.kind == Message::Kind::tensors) {
    ++datasets_;
    return message;
  }
  if (std::byte extra{}; read_number(input_, extra))
    refuse("is corrupt", "it goes on after its end");
  return std::nullopt;
}

Message RecordingReader::read_message() {
  std::uint64_t size = 0;
  const bool may_be_whole = read_number(input_, size) && size <= input_.remaining().value_or(size);
  if (may_be_whole) input_.read(message_, size);
  if (!may_be_whole || message_.size() != size) refuse("is cut off", "record or copy it again");
  try {
    return decode(message_);
  } catch (const FormatError& error) {
    refuse("is corrupt", error.what());
  }
}

void RecordingReader::refuse(const char* what, std::string_view detail) const {
  fail(Errc::malformed_message, "the recording {} {} after {}: {}", input_.label(), what,
       counted(datasets_, "dataset"), printable(detail));
}

}  // namespace ringfeed::tools

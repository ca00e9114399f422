// A stream in a file, as docs/command.md describes it.
#pragma once

#include <string>
#include <vector>

#include <ringfeed/codec.hpp>

#include "files.hpp"

namespace ringfeed::tools {

class RecordingWriter : boost::noncopyable {
 public:
  /// "-" is standard output. What a file holds stays until start(), and a new one goes without it.
  explicit RecordingWriter(const std::string& path);
  ~RecordingWriter();

  bool replaces_something() const { return replaces_something_; }
  void start();
  void write(Bytes message);
  /// Ends it abnormally, if it can still be written.
  void abort(std::string_view reason) noexcept;

 private:
  std::string label_;
  std::string unused_path_;  // Of a file that this made, until it is started.
  Descriptor file_;
  bool replaces_something_;
  bool torn_ = false;
};

class RecordingReader {
 public:
  explicit RecordingReader(const std::string& path);

  /// The next dataset, until the next call; nothing at a clean end. Any other end throws.
  std::optional<Message> next();

  /// What the last dataset took of the file, and what is left of that unless it is a pipe.
  std::size_t last_bytes() const { return sizeof(std::uint64_t) + message_.size(); }
  std::optional<std::size_t> remaining() const { return input_.remaining(); }

 private:
  Message read_message();
  [[noreturn]] void refuse(const char* what, std::string_view detail) const;

  Input input_;
  std::vector<std::byte> message_;
  std::size_t datasets_ = 0;
};

}  // namespace ringfeed::tools

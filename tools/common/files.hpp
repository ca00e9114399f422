#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bytes.hpp"
#include "descriptor.hpp"
#include "words.hpp"

namespace ringfeed::tools {

/// How the files that the commands read begin.
inline constexpr std::string_view npy_magic = "\x93NUMPY";
inline constexpr std::string_view recording_magic = "\x89ringfeedrec";

/// Reports errno. `action` is a verb, and `label` what it was done to.
[[noreturn]] void fail_on_file(const char* action, std::string_view label);

void write_all(int descriptor, Bytes bytes, std::string_view label);

/// The names in a directory, sorted; none if it cannot be read.
std::vector<std::string> names_in(const std::string& directory);

/// Bytes to read in order.
class Source {
 public:
  const std::string& label() const { return label_; }
  /// The bytes not yet read, unless it is a pipe.
  virtual std::optional<std::size_t> remaining() const = 0;

  /// Returns less than was asked for only at the end.
  std::size_t read(MutableBytes room);
  /// The same into `bytes`, which grows only as they come, whatever `size` claims.
  void read(std::vector<std::byte>& bytes, std::size_t size);

 protected:
  explicit Source(std::string label) : label_(std::move(label)) {}
  Source(Source&&) = default;
  Source& operator=(Source&&) = default;
  ~Source() = default;

 private:
  /// Returns zero only at the end.
  virtual std::size_t read_some(MutableBytes room) = 0;

  std::string label_;
};

/// A file or a pipe, read from its start. "-" is standard input.
class Input final : public Source {
 public:
  explicit Input(const std::string& path);

  const Descriptor& file() const { return file_; }
  std::optional<std::size_t> remaining() const override;

 private:
  std::size_t read_some(MutableBytes room) override;

  Descriptor file_;
};

/// A file that gets its name only once it is whole.
class WholeFile : boost::noncopyable {
 public:
  explicit WholeFile(const std::string& path);
  ~WholeFile();

  const Descriptor& file() const { return file_; }
  void finish();

 private:
  std::string path_;
  std::string partial_;
  Descriptor file_;
};

}  // namespace ringfeed::tools

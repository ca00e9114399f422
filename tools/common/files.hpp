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

/// A file or a pipe, read from its start. "-" is standard input.
class Input {
 public:
  explicit Input(const std::string& path);

  const std::string& label() const { return label_; }
  /// The bytes not yet read, unless it is a pipe.
  std::optional<std::size_t> remaining() const;

  /// Returns less than was asked for only at the end.
  std::size_t read(MutableBytes room);
  /// The same into `bytes`, which grows only as they come, whatever `size` claims.
  void read(std::vector<std::byte>& bytes, std::size_t size);

 private:
  std::string label_;
  Descriptor file_;
};

}  // namespace ringfeed::tools

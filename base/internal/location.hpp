#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "descriptor.hpp"

namespace ringfeed::detail {

/// What goes by a name or a handle.
struct Naming {
  const char* noun;         // For errors.
  std::string_view prefix;  // Of a named one's file.
};

/// Where a shared file is found: a name in RINGFEED_DIR, or the handle of an unnamed one, which is
/// "/proc/PID/fd/N@INODE". Any "/proc/PID/fd/N" will do for a descriptor passed by other means.
/// If that is an empty memfd that can be sealed, create() uses it.
class Location {
 public:
  /// An empty `text` stands for an unnamed file that is yet to be created.
  Location(std::string_view text, const Naming& naming);

  bool is_name() const { return !directory_.empty(); }
  bool is_handle() const { return !is_name() && !path_.empty(); }
  const std::string& label() const { return label_; }
  /// Empty unless it is a name.
  const std::string& directory() const { return directory_; }
  const std::string& path() const { return path_; }
  std::string handle(const Descriptor& file) const;

  /// The file that is there now, if any.
  Descriptor find() const;
  bool leads_to(const Descriptor& file) const { return file.is_at(path_); }

  /// Nothing if only the machine's memory limits it.
  std::optional<std::size_t> free_space() const;

  /// Gives a new, empty file to `prepare`, which keeps it open, before anyone else can see it.
  /// Returns false if the name was taken in the meantime.
  bool create(unsigned mode, const std::function<void(Descriptor)>& prepare) const;

 private:
  Descriptor find_by_handle() const;
  [[noreturn]] void fail_to_create() const;

  const char* noun_;
  std::string text_;
  std::string directory_;
  std::string path_;
  std::string label_;
};

/// Gives a range of a shared file its pages, so that touching them cannot raise SIGBUS. Returns
/// false if there is no room. `label` names the file in other errors.
bool allocate_pages(const Descriptor& file, std::size_t offset, std::size_t size,
                    const std::string& label);

}  // namespace ringfeed::detail

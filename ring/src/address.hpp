#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "byte_locks.hpp"
#include "geometry.hpp"
#include "segment.hpp"

namespace ringfeed::detail {

/// Where a channel is found: a name in RINGFEED_DIR, or the handle of an unnamed one, which is
/// "/proc/PID/fd/N@INODE". Any "/proc/PID/fd/N" will do for a descriptor passed by other means.
/// If that is an empty memfd that can be sealed, a receiver creates the channel in it.
class Address {
 public:
  /// An empty `text` stands for an unnamed channel that is yet to be created.
  explicit Address(std::string_view text);

  bool is_name() const { return !directory_.empty(); }
  bool is_handle() const { return !is_name() && !path_.empty(); }
  const std::string& label() const { return label_; }
  std::string handle(const Segment& segment) const;

  /// The file that is there now, if any.
  Descriptor find() const;
  std::shared_ptr<Segment> open(Descriptor file) const;

  /// Creates a segment and lets `prepare` finish it before anyone else can see it. Returns null if
  /// the name was taken in the meantime.
  std::shared_ptr<Segment> create(const Settings& settings,
                                  const std::function<void(Segment&)>& prepare) const;

  bool leads_to(const Descriptor& file) const { return file.is_at(path_); }
  /// Removes the name if it still leads to `file` and that has no receiver, unless another party is
  /// doing just that, or taking over.
  void remove(const Descriptor& file, ByteLocks& locks) const;
  /// For a party that has let go of its byte: removes the name if it was the last.
  void leave(const Segment& segment, ByteLocks& locks) const noexcept;

 private:
  Descriptor find_by_handle() const;
  std::shared_ptr<Segment> create_named(const Settings& settings,
                                        const std::function<void(Segment&)>& prepare) const;

  std::string text_;
  std::string directory_;
  std::string path_;
  std::string label_;
};

}  // namespace ringfeed::detail

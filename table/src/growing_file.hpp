#pragma once

#include <atomic>
#include <list>
#include <string>

#include "mapping.hpp"

namespace ringfeed::detail {

/// A shared file that any process may lengthen. An address in it stays good
/// for as long as this lasts. Thread-safe, in a forked child too.
class GrowingFile : boost::noncopyable {
 public:
  /// `label` names it in errors, and `directory` is empty for a memfd.
  GrowingFile(Descriptor file, std::string label, std::string directory)
      : file_(std::move(file)), label_(std::move(label)), directory_(std::move(directory)) {}

  const Descriptor& file() const { return file_; }
  const std::string& label() const { return label_; }

  /// Throws if the file ends before this range does.
  std::byte* at(std::size_t offset, std::size_t size) const {
    // The acquires pair with the releases in reach().
    const std::size_t known = reach_.load(std::memory_order_acquire);
    if (offset > known || size > known - offset) reach(offset, size);
    return start_.load(std::memory_order_acquire) + offset;
  }

  /// Of an address that at() gave.
  std::size_t offset_of(const std::byte* address) const;

  /// Makes it at least this long. Throws `out_of_shared_memory`.
  void grow_to(std::size_t size);
  /// Gives a range its pages, so that writing it cannot raise SIGBUS. Throws the same.
  void fault_in(std::size_t offset, std::size_t size);
  /// Within what grow_to() has given, and with no need of fault_in().
  void write(std::size_t offset, Bytes bytes);

 private:
  void reach(std::size_t offset, std::size_t size) const;
  [[noreturn]] void fail_no_room(std::size_t size) const;
  std::size_t length() const { return static_cast<std::size_t>(file_.status().st_size); }

  Descriptor file_;
  std::string label_;
  std::string directory_;
  /// Each starts with the file, and is twice as long as the last at least. So a table takes address
  /// space for what it holds, and not for its capacity.
  mutable std::list<Mapping> mappings_;
  mutable std::atomic<std::byte*> start_{nullptr};
  mutable std::atomic<std::size_t> reach_{0};  // What is both mapped and known to be in the file.
  std::atomic<std::size_t> ready_chunk_{SIZE_MAX};  // The last that was faulted in whole.
};

}  // namespace ringfeed::detail

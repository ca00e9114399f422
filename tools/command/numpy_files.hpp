// Whole files as NumPy saves them: arrays one after another, or a .npz, which is a zip of .npy
// files.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include <ringfeed/codec.hpp>

#include "npy.hpp"

namespace ringfeed::tools {

/// The most that a zip holds without its 64-bit extension.
inline constexpr std::size_t max_arrays_in_file = 65'535;

struct SavedArray {
  std::string name;  // In an archive.
  NpyHeader header;
};

class NumpyFile {
 public:
  using Use = std::function<void(const SavedArray&, Source& elements)>;

  /// Refuses an archive that says it unpacks to over `max_unpacked`. None unpacks past what it
  /// says.
  NumpyFile(const std::string& path, std::size_t max_unpacked);

  const std::string& label() const { return input_.label(); }
  bool is_archive() const { return static_cast<bool>(archive_); }

  /// Only arrays that come one after another from a pipe cannot be listed before they are read.
  bool can_list() const { return is_archive() || start_.has_value(); }
  /// Reads and checks the headers alone.
  std::vector<SavedArray> list();
  /// `use` must read all of each array's elements.
  void read(const Use& use) { walk(use, true); }

 private:
  void open_archive(Bytes start);
  void walk(const Use& use, bool reads_elements);
  void walk_archive(const Use& use, bool reads_elements);
  void walk_arrays(const Use& use, bool reads_elements);
  void require_within_limit(std::size_t unpacked) const;

  Input input_;
  std::size_t max_unpacked_;
  std::optional<off_t> start_;  // Of the first header, if the file can be read again.
  Descriptor archive_;
};

/// Names each array for its place in the dataset's structure, as docs/command.md says.
void write_npz(const std::string& path, const DatasetView& dataset);

}  // namespace ringfeed::tools

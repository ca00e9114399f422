#include <fcntl.h>
#include <sys/mman.h>

#include <set>

#include <unzip.h>

#include "numpy_files.hpp"

namespace ringfeed::tools {
namespace {

// What it takes to read one string, however short.
constexpr std::size_t string_overhead = 64;

[[noreturn]] void refuse_file(std::string_view label, const std::string& why) {
  fail(Errc::invalid_argument, "{} {}", label, why);
}

[[noreturn]] void refuse_as_damaged(std::string_view label) {
  refuse_file(label, "is damaged or cut off; save or copy it again");
}

void require_few_enough(std::string_view label, std::size_t arrays) {
  if (arrays <= max_arrays_in_file) return;
  refuse_file(label, format("has over {} arrays; stack some of them", max_arrays_in_file));
}

[[noreturn]] void refuse_excess(const Source& input, const NpyHeader& header) {
  refuse_file(input.label(),
              format("goes on after an array of {} bytes, with what is not an array; save it again",
                     header.data_bytes()));
}

std::string read_magic(Source& input) {
  std::vector<std::byte> bytes;
  input.read(bytes, npy_magic.size());
  return std::string(as_text(bytes));
}

struct Member {
  std::string path;
  unz_file_info64 info{};

  // What a zip program adds of its own accord.
  bool is_clutter() const {
    return path.ends_with('/') || path.starts_with("__MACOSX/") || path.ends_with(".DS_Store");
  }
};

class Archive : boost::noncopyable {
 public:
  Archive(const Descriptor& file, std::string_view label)
      : file_(file), label_(label), zip_(unzOpen64(file.self_path().c_str()), unzClose) {
    // minizip takes a zip with no members, which is its closing record alone, for a bad one.
    constexpr off_t closing_record_bytes = 22;
    const bool is_empty = file.status().st_size == closing_record_bytes && has_at(0, "PK\5\6");
    if (!zip_ && !is_empty) refuse_as_damaged(label_);
  }

  unzFile get() const { return zip_.get(); }

  bool has_at(std::size_t offset, std::string_view text) const {
    std::string found(text.size(), '\0');
    return pread(file_.get(), found.data(), found.size(), static_cast<off_t>(offset)) ==
               std::ssize(text) &&
           found == text;
  }

  template <class Use>
  void for_each_member(Use use) const {
    if (!zip_) return;
    std::size_t count = 0;
    for (int status = unzGoToFirstFile(get()); status != UNZ_END_OF_LIST_OF_FILE;
         status = unzGoToNextFile(get())) {
      Member member;
      const auto describe = [&] {
        return unzGetCurrentFileInfo64(get(), &member.info, member.path.data(), member.path.size(),
                                       nullptr, 0, nullptr, 0) == UNZ_OK;
      };
      if (status != UNZ_OK || !describe()) refuse_as_damaged(label_);
      member.path.resize(member.info.size_filename);
      if (!describe()) refuse_as_damaged(label_);
      require_few_enough(label_, ++count);
      if (!member.is_clutter()) use(member);
    }
  }

 private:
  const Descriptor& file_;
  std::string_view label_;
  std::unique_ptr<void, int (*)(unzFile)> zip_;
};

/// The member that for_each_member() is at.
class OpenMember final : public Source, boost::noncopyable {
 public:
  OpenMember(const Archive& archive, const Member& member, std::string_view archive_label)
      : Source(format("{} in {}", quote(member.path), archive_label)),
        zip_(archive.get()),
        remaining_(member.info.uncompressed_size) {
    const uLong method = member.info.compression_method;
    if ((member.info.flag & 1U) != 0 || (method != 0 && method != Z_DEFLATED)) {
      refuse_file(label(),
                  "is encrypted, or compressed by another method than deflate; save it "
                  "with numpy.savez or numpy.savez_compressed");
    }
    if (unzOpenCurrentFile(zip_) != UNZ_OK) refuse_as_damaged(label());
    // No checksum covers the name, but it is written twice. minizip does not compare the two.
    const auto extra = static_cast<std::size_t>(unzGetLocalExtrafield(zip_, nullptr, 0));
    const std::size_t name_at = unzGetCurrentFileZStreamPos64(zip_) - extra - member.path.size();
    if (!archive.has_at(name_at, member.path)) refuse_as_damaged(label());
  }
  ~OpenMember() { unzCloseCurrentFile(zip_); }

  std::optional<std::size_t> remaining() const override { return remaining_; }

  void check_checksum() {
    if (unzCloseCurrentFile(zip_) != UNZ_OK) refuse_as_damaged(label());
  }

 private:
  std::size_t read_some(MutableBytes room) override {
    const auto size = static_cast<unsigned>(std::min({room.size(), remaining_, 16 * mib}));
    if (size == 0) return 0;
    const int got = unzReadCurrentFile(zip_, room.data(), size);
    if (got <= 0) refuse_as_damaged(label());
    remaining_ -= static_cast<std::size_t>(got);
    return static_cast<std::size_t>(got);
  }

  unzFile zip_;
  std::size_t remaining_;
};

}  // namespace

NumpyFile::NumpyFile(const std::string& path, std::size_t max_unpacked)
    : input_(path), max_unpacked_(max_unpacked) {
  const std::string magic = read_magic(input_);
  if (magic.starts_with("PK")) {
    open_archive(as_bytes(magic));
  } else if (magic != npy_magic) {
    refuse_file(label(), "is not a .npy or .npz file; write it with numpy.save or numpy.savez");
  } else if (input_.remaining()) {
    start_ = lseek(input_.file().get(), 0, SEEK_CUR);
  }
}

void NumpyFile::open_archive(Bytes start) {
  // A zip is read from its end, so one from a pipe is first kept in memory.
  const bool is_pipe = !input_.remaining();
  archive_ = Descriptor(is_pipe ? memfd_create("npz", MFD_CLOEXEC)
                                : fcntl(input_.file().get(), F_DUPFD_CLOEXEC, 0));
  if (!archive_) fail_on_file("open", label());
  std::vector<std::byte> bytes(start.begin(), start.end());
  for (std::size_t kept = 0; is_pipe && !bytes.empty(); input_.read(bytes, mib)) {
    require_within_limit(kept += bytes.size());
    write_all(archive_.get(), bytes, "a copy of " + label());
  }
}

void NumpyFile::require_within_limit(std::size_t unpacked) const {
  if (unpacked <= max_unpacked_) return;
  fail(Errc::too_large, "{} would unpack to over {}; split it, or raise --max-unpacked", label(),
       format_size(max_unpacked_));
}

std::vector<SavedArray> NumpyFile::list() {
  std::vector<SavedArray> arrays;
  walk([&](const SavedArray& array, Source&) { arrays.push_back(array); }, false);
  return arrays;
}

void NumpyFile::walk(const Use& use, bool reads_elements) {
  is_archive() ? walk_archive(use, reads_elements) : walk_arrays(use, reads_elements);
}

void NumpyFile::walk_archive(const Use& use, bool reads_elements) {
  const Archive archive(archive_, label());
  std::size_t unpacked = 0;
  const auto count = [&](std::size_t bytes) {
    require_within_limit(bytes);
    require_within_limit(unpacked += bytes);
  };
  archive.for_each_member([&](const Member& member) { count(member.info.uncompressed_size); });

  std::set<std::string> names;
  archive.for_each_member([&](const Member& member) {
    OpenMember input(archive, member, label());
    if (read_magic(input) != npy_magic) {
      refuse_file(input.label(), "is not a .npy file; write the archive with numpy.savez");
    }
    const std::size_t extension = member.path.ends_with(".npy") ? 4 : 0;
    const SavedArray array{member.path.substr(0, member.path.size() - extension),
                           read_npy_header(input)};
    if (!is_utf8(array.name)) refuse_file(input.label(), "has a name that is not UTF-8; rename it");
    if (!names.insert(array.name).second) refuse_file(input.label(), "is there twice; drop one");
    if (input.remaining() != array.header.data_bytes()) refuse_excess(input, array.header);
    if (array.header.dtype.wire == DType::string) count(array.header.elements * string_overhead);
    use(array, input);
    if (reads_elements) input.check_checksum();
  });
}

void NumpyFile::walk_arrays(const Use& use, bool reads_elements) {
  const int file = input_.file().get();
  if (start_) lseek(file, *start_, SEEK_SET);
  for (std::size_t count = 1;; ++count) {
    require_few_enough(label(), count);
    const SavedArray array{"", read_npy_header(input_)};
    use(array, input_);
    if (!reads_elements) lseek(file, static_cast<off_t>(array.header.data_bytes()), SEEK_CUR);
    const std::string magic = read_magic(input_);
    if (magic.empty()) return;
    if (magic != npy_magic) refuse_excess(input_, array.header);
  }
}

}  // namespace ringfeed::tools

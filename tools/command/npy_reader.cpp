#include <algorithm>

#include <boost/locale/encoding_utf.hpp>

#include "npy.hpp"

namespace ringfeed::tools {
namespace {

constexpr std::size_t read_step = 16 * mib;

/// The place in row-major order of each element of a column-major file, in turn.
class ColumnMajorWalk {
 public:
  explicit ColumnMajorWalk(const Shape& shape) : axes_(shape.size()) {
    std::size_t stride = 1;
    for (std::size_t axis = shape.size(); axis-- > 0; stride *= axes_[axis].size) {
      axes_[axis] = {static_cast<std::size_t>(shape[axis]), stride, 0};
    }
  }

  std::size_t next() {
    const std::size_t place = place_;
    for (Axis& axis : axes_) {
      place_ += axis.stride;
      if (++axis.index < axis.size) break;
      place_ -= std::exchange(axis.index, 0) * axis.stride;
    }
    return place;
  }

 private:
  struct Axis {
    std::size_t size;
    std::size_t stride;
    std::size_t index;
  };

  std::vector<Axis> axes_;
  std::size_t place_ = 0;
};

void make_little_endian(MutableBytes bytes, const NpyHeader& header) {
  if (!header.dtype.needs_swapping) return;
  const std::size_t word = header.dtype.kind == 'U'   ? sizeof(char32_t)
                           : header.dtype.kind == 'c' ? header.dtype.bytes / 2
                                                      : header.dtype.bytes;
  for (std::size_t offset = 0; offset < bytes.size(); offset += word) {
    std::ranges::reverse(bytes.subspan(offset, word));
  }
}

/// Calls `use(place, bytes)` for each element, with its place in row-major order.
template <class Use>
void for_each_element(Source& input, const NpyHeader& header, Progress& progress, Use use) {
  const std::size_t size = header.dtype.bytes;
  const std::size_t step = read_step / std::clamp<std::size_t>(size, 1, read_step);
  ColumnMajorWalk walk(header.shape);
  std::vector<std::byte> bytes;
  for (std::size_t first = 0; first < header.elements; first += step) {
    const std::size_t count = std::min(step, header.elements - first);
    input.read(bytes, count * size);
    if (bytes.size() != count * size) refuse_as_cut_off(input, header);
    make_little_endian(bytes, header);
    for (std::size_t nth = 0; nth < count; ++nth) {
      use(header.fortran_order ? walk.next() : first + nth, Bytes(bytes).subspan(nth * size, size));
    }
    progress.add_bytes(bytes.size());
  }
}

// NumPy pads each string with zeros.
std::string string_of(Bytes element, const NpyHeader& header, const Source& input) {
  if (header.dtype.kind == 'S') {
    const std::string_view text = as_text(element);
    return std::string(text.substr(0, text.find_last_not_of('\0') + 1));
  }
  std::u32string text(element.size() / sizeof(char32_t), U'\0');
  copy_bytes(reinterpret_cast<std::byte*>(text.data()), element);
  text.resize(text.find_last_not_of(U'\0') + 1);
  namespace conv = boost::locale::conv;
  try {
    return conv::utf_to_utf<char>(text, conv::stop);
  } catch (const conv::conversion_error&) {
    fail(Errc::invalid_argument, "{} has text that is not valid Unicode; save it as bytes",
         input.label());
  }
}

}  // namespace

void read_npy_elements(Source& input, const NpyHeader& header, MutableBytes room,
                       Progress& progress) {
  if (header.fortran_order && !room.empty()) {
    for_each_element(input, header, progress, [&](std::size_t place, Bytes element) {
      copy_bytes(&room[place * element.size()], element);
    });
    return;
  }
  for (std::size_t done = 0; done < room.size(); done += read_step) {
    const MutableBytes part = room.subspan(done, std::min(read_step, room.size() - done));
    if (input.read(part) != part.size()) refuse_as_cut_off(input, header);
    make_little_endian(part, header);
    progress.add_bytes(part.size());
  }
}

std::vector<std::byte> read_npy_strings(Source& input, const NpyHeader& header,
                                        Progress& progress) {
  // Gathered as they come, so that a header alone cannot claim the memory for them all.
  std::vector<std::pair<std::size_t, std::string>> strings;
  for_each_element(input, header, progress, [&](std::size_t place, Bytes element) {
    strings.emplace_back(place, string_of(element, header, input));
  });
  std::vector<std::string_view> in_order(strings.size());
  for (const auto& [place, text] : strings) in_order[place] = text;
  if (!header.shape.empty()) return pack_strings(in_order);
  const Bytes scalar = as_bytes(in_order.front());
  return {scalar.begin(), scalar.end()};
}

}  // namespace ringfeed::tools

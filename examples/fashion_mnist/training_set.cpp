#include "training_set.hpp"

#include <endian.h>

#include <memory>
#include <stdexcept>

#include <zlib.h>

namespace {

constexpr std::uint32_t most_samples = 1'000'000;

/// An IDX file is a code, the big-endian dims, then the bytes. `sample_dims` are all but the first.
std::vector<std::uint8_t> read_idx(const std::string& path,
                                   const std::vector<std::size_t>& sample_dims) {
  const auto require = [&](bool condition, const char* otherwise) {
    if (condition) return;
    throw std::runtime_error(path + otherwise +
                             "; install Debian's dataset-fashion-mnist, or give --data");
  };
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  require(file != nullptr, " cannot be opened");
  const auto read = [&](void* into, std::size_t size) {
    require(gzfread(into, 1, size, file.get()) == size, " is damaged or cut short");
  };
  const auto read_number = [&] {
    std::uint32_t number = 0;
    read(&number, sizeof number);
    return be32toh(number);
  };

  constexpr std::uint32_t unsigned_bytes = 0x800;
  require(read_number() == unsigned_bytes + 1 + sample_dims.size(),
          " is not the expected IDX file");
  std::size_t size = read_number();
  require(size >= 1 && size <= most_samples, " does not hold 1 to 1,000,000 samples");
  for (const std::size_t dim : sample_dims) {
    require(read_number() == dim, " does not hold 28x28 images");
    size *= dim;
  }
  std::vector<std::uint8_t> bytes(size);
  read(bytes.data(), size);
  // Reading on to the end is what makes zlib compare the checksum.
  int error = Z_OK;
  const bool at_end = gzgetc(file.get()) == -1;
  gzerror(file.get(), &error);
  require(at_end && error == Z_OK, " is damaged or too long");
  return bytes;
}

}  // namespace

TrainingSet::TrainingSet(const std::string& directory)
    : labels(read_idx(directory + "/train-labels-idx1-ubyte.gz", {})),
      pixels(read_idx(directory + "/train-images-idx3-ubyte.gz", {side, side})) {
  if (pixels.size() != labels.size() * image_size) {
    throw std::runtime_error("the images and the labels in " + directory + " differ in number");
  }
}

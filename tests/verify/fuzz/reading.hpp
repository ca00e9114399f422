// Reads all of what the library has accepted, so that the sanitizers see any byte out of bounds.
#pragma once

#include <cstdlib>

#include <ringfeed/codec.hpp>

namespace fuzz {

using namespace ringfeed;

inline void require(bool condition) {
  if (!condition) std::abort();
}

inline void read(std::span<const std::byte> bytes) {
  static volatile std::byte sink;
  for (std::size_t offset = 0; offset < bytes.size(); offset += 512) sink = bytes[offset];
  if (!bytes.empty()) sink = bytes.back();
}

inline void read(const TensorView& tensor) {
  read(tensor.bytes());
  const TensorView checked_again(tensor.dtype(), tensor.shape(), tensor.bytes());
  if (tensor.dtype() != DType::string) return;
  std::size_t strings = 1;
  for (const std::int64_t dim : tensor.shape()) strings *= static_cast<std::size_t>(dim);
  for (std::size_t index = 0; index < strings; ++index) {
    read(std::as_bytes(std::span(tensor.string(index))));
  }
}

/// Writes `value` again through its accessors.
inline void rebuild(const Structure& value, std::size_t tensors, StructureBuilder& copy) {
  using Kind = Structure::Kind;
  switch (value.kind()) {
    case Kind::none: copy.none(); return;
    case Kind::boolean: copy.boolean(value.boolean()); return;
    case Kind::integer: copy.integer(value.integer()); return;
    case Kind::real: copy.real(value.real()); return;
    case Kind::text: copy.text(value.text()); return;
    case Kind::bytes: copy.bytes(value.bytes()); return;
    case Kind::tensor:
      require(value.tensor() < tensors);
      copy.tensor(value.tensor());
      return;
    case Kind::tagged:
      copy.tagged(value.tag());
      return rebuild(Structure::parse(value.encoded().subspan(5 + value.tag().size()), tensors),
                     tensors, copy);
    case Kind::list: copy.list(value.size()); break;
    case Kind::tuple: copy.tuple(value.size()); break;
    case Kind::dict:
      copy.dict(value.size());
      if (const auto found = value.find("key")) read(found->encoded());
  }
  for (const Structure& child : value.children()) rebuild(child, tensors, copy);
}

inline void read(const Structure& structure, std::size_t tensors) {
  StructureBuilder copy;
  rebuild(structure, tensors, copy);
  require(std::equal(copy.encoded().begin(), copy.encoded().end(), structure.encoded().begin(),
                     structure.encoded().end()));
}

}  // namespace fuzz

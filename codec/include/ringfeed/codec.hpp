// Datasets to and from the ItemInfo wire format (docs/wire-format.md), with no channel.
//
//     const std::vector<std::byte> bytes = encode({.tensors = {&image, 1}, .name = "first"});
//     const Message message = decode(bytes);
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include <ringfeed/error.hpp>
#include <ringfeed/structure.hpp>
#include <ringfeed/tensor_view.hpp>

namespace ringfeed {

/// A dataset to encode or send.
struct DatasetView {
  std::span<const TensorView> tensors{};
  std::string_view name{};
  /// From StructureBuilder::encoded() or Structure::encoded(). Empty for a plain list of tensors.
  std::span<const std::byte> structure{};
};

/// A decoded message. It points into the bytes that it was decoded from.
struct Message {
  enum class Kind { tensors, end, abnormal };

  Kind kind = Kind::tensors;
  std::vector<TensorView> tensors;
  std::string_view name;
  std::optional<Structure> structure;
  std::string_view reason;  ///< Of an abnormal marker.
};

/// How the items of a message are spaced.
enum class Layout {
  aligned,  ///< Each payload starts on a multiple of 64 bytes.
  packed,
};

/// A dataset as one message of the wire format.
std::vector<std::byte> encode(const DatasetView& dataset, Layout layout = Layout::aligned);
/// The marker of a clean end.
std::vector<std::byte> encode_end();
/// The marker of an abnormal end.
std::vector<std::byte> encode_abnormal(std::string_view reason = {});

/// Encodes a dataset as several messages of at most `slice_bytes` of payload each.
std::vector<std::vector<std::byte>> encode_slices(const DatasetView& dataset,
                                                  std::size_t slice_bytes,
                                                  Layout layout = Layout::aligned);

/// Reads a message of either layout. Throws FormatError, naming the item, field and offset.
Message decode(std::span<const std::byte> message);
Message decode(std::vector<std::byte>&& message) = delete;  // The result would dangle.

/// Puts sliced datasets back together.
class Reassembler {
 public:
  /// Refuses a dataset of more than `max_dataset` bytes.
  explicit Reassembler(std::size_t max_dataset);
  Reassembler(Reassembler&& other) noexcept;
  Reassembler& operator=(Reassembler&& other) noexcept;
  ~Reassembler();

  /// Takes the next message of a sliced dataset, and returns the dataset after its last. That
  /// lasts until the next call. An error discards what had come so far.
  std::optional<Message> add(std::span<const std::byte> message);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ringfeed

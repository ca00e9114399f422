// The dicts, lists and plain values around a dataset's tensors: writing them, and reading them.
//
//     StructureBuilder builder;
//     builder.dict(2).text("image").tensor(0).text("step").integer(7);
//     assert(Structure::parse(builder.encoded(), 1)["step"].integer() == 7);
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace ringfeed {

namespace detail {
struct StructureAccess;
}

/// A view of one value in the nest of dicts, lists and plain values around a dataset's tensors.
/// It lasts as long as the dataset or the builder that it came from. Asking a value for what its
/// kind does not have throws.
class Structure {
 public:
  enum class Kind : std::uint8_t {
    none = 0,
    boolean = 1,
    integer = 2,
    real = 3,
    text = 4,
    bytes = 5,
    tensor = 6,
    list = 7,
    tuple = 8,
    dict = 9,
    tagged = 10,  ///< A label and one value: what one language knows and another may skip.
  };

  static constexpr std::size_t max_depth = 64;

  /// Checks `encoded` as the structure of a dataset of `tensors` tensors. Throws FormatError.
  static Structure parse(std::span<const std::byte> encoded, std::size_t tensors);

  Kind kind() const noexcept { return static_cast<Kind>(*start_); }

  bool boolean() const;
  std::int64_t integer() const;
  double real() const;
  std::string_view text() const;
  std::span<const std::byte> bytes() const;
  /// The index of a tensor in the dataset.
  std::size_t tensor() const;

  /// The label of a tagged value, or nothing.
  std::string_view tag() const noexcept;
  /// The value inside any tags. Every accessor but kind() and tag() looks through them.
  Structure untagged() const noexcept;

  /// The number of values in a list or tuple, or of pairs in a dict.
  std::size_t size() const;
  /// The values of a list or tuple, or the keys and values of a dict in turn.
  std::vector<Structure> children() const;
  /// A value of a list or tuple.
  Structure operator[](std::size_t index) const;
  /// The value of a dict under a text key.
  Structure operator[](std::string_view key) const;
  std::optional<Structure> find(std::string_view key) const;

  /// This value as it is written on the wire.
  std::span<const std::byte> encoded() const noexcept;

 private:
  friend struct detail::StructureAccess;
  explicit Structure(const std::byte* start) : start_(start) {}
  const std::byte* body(Kind wanted) const;

  const std::byte* start_;
};

/// Writes a structure from the outside in. A container is followed by its contents.
class StructureBuilder {
 public:
  StructureBuilder& none();
  StructureBuilder& boolean(bool value);
  StructureBuilder& integer(std::int64_t value);
  StructureBuilder& real(double value);
  /// `value` is UTF-8.
  StructureBuilder& text(std::string_view value);
  StructureBuilder& bytes(std::span<const std::byte> value);
  StructureBuilder& tensor(std::size_t index);
  StructureBuilder& list(std::size_t values);
  StructureBuilder& tuple(std::size_t values);
  StructureBuilder& dict(std::size_t pairs);
  StructureBuilder& tagged(std::string_view label);

  /// What has been written, for a DatasetView. It is checked when the dataset is sent or encoded.
  std::span<const std::byte> encoded() const noexcept { return encoded_; }
  /// Starts again, keeping the memory.
  void clear() noexcept { encoded_.clear(); }

 private:
  StructureBuilder& put(Structure::Kind kind, std::span<const std::byte> body);
  StructureBuilder& put_count(Structure::Kind kind, std::size_t count);
  StructureBuilder& put_string(Structure::Kind kind, std::span<const std::byte> string);

  std::vector<std::byte> encoded_;
};

}  // namespace ringfeed

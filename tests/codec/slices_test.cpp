#include <array>

#include "codec/messages.hpp"

namespace {

// Ten bytes in slices of four, then a tensor that is not cut.
struct Sliced {
  Buffer large = pattern(10, 1);
  Buffer small = pattern(3, 2);
  std::array<TensorView, 2> tensors{TensorView(DType::uint8, {2, 5}, large),
                                    TensorView(DType::uint8, {3}, small)};
  std::vector<Buffer> messages = encode_slices({.tensors = tensors}, 4);
  Reassembler reassembler{mib};

  bool refuses(const std::vector<Buffer>& sequence, std::string_view words) {
    return fails(Errc::malformed_message, words, [&] {
      for (const Buffer& message : sequence) reassembler.add(message);
    });
  }
};

template <class T>
T field(const Buffer& message, std::size_t offset) {
  T value;
  std::memcpy(&value, &message.at(offset), sizeof value);
  return value;
}

}  // namespace

TEST_CASE_FIXTURE(Sliced, "slices carry the fields that the format asks for") {
  REQUIRE(messages.size() == 4);
  for (std::size_t index = 0; index < 4; ++index) {
    CHECK(field<std::int32_t>(messages[index], 4) == (index < 3 ? 3 : 4));
    CHECK(field<std::uint16_t>(messages[index], 28) == (index < 3 ? 3 : 0));
    CHECK(field<std::uint16_t>(messages[index], 30) == index % 3);
    CHECK(field<std::uint64_t>(messages[index], 56) == std::array{4U, 4U, 2U, 3U}[index]);
    CHECK(field<std::int64_t>(messages[index], 64) == (index < 3 ? 2 : 3));
  }
  CHECK_FAILS(malformed_message, "Reassembler", decode(messages[0]));
}

TEST_CASE("a dataset comes back whole from slices of any size") {
  const Buffer numbers = pattern(96, 3);
  const Buffer words = pack_strings(std::array<std::string_view, 2>{"first", "second"});
  const std::array tensors{TensorView(DType::float32, {4, 6}, numbers),
                           TensorView(DType::string, {2}, words), TensorView(DType::int8, {0}, {})};
  StructureBuilder structure;
  structure.dict(1).text("x").tensor(2);
  Reassembler reassembler(mib);
  for (std::size_t slice = 1; slice < 100; ++slice) {
    std::optional<Message> whole;
    for (const Buffer& message : encode_slices({tensors, "name", structure.encoded()}, slice,
                                               slice % 2 == 0 ? Layout::aligned : Layout::packed)) {
      REQUIRE_FALSE(whole);
      whole = reassembler.add(message);
    }
    REQUIRE(whole);
    REQUIRE(same_tensors(whole->tensors, tensors));
    REQUIRE(whole->name == "name");
    REQUIRE((*whole->structure)["x"].tensor() == 2);
  }
}

TEST_CASE_FIXTURE(Sliced, "one message may hold several slices") {
  std::vector<Buffer> packed = encode_slices({.tensors = tensors}, 4, Layout::packed);
  Buffer last_two = patched(packed[2], 12, 2);
  const Buffer last = patched(patched(packed[3], 12, 2), 8, 1);
  last_two.insert(last_two.end(), last.begin(), last.end());
  reassembler.add(packed[0]);
  reassembler.add(packed[1]);
  CHECK(same_tensors(reassembler.add(last_two).value().tensors, tensors));
}

TEST_CASE_FIXTURE(Sliced, "slices that do not follow on are refused, and the next dataset is not") {
  CHECK(refuses({messages[0], messages[2]}, "slice 2 came where 1 was expected"));
  CHECK(refuses({messages[0], messages[0]}, "slice 0 came where 1 was expected"));
  CHECK(refuses({messages[1]}, "slice 1 came where 0 was expected"));
  CHECK(refuses({messages[0], patched(patched(messages[1], 64, 5L), 72, 2L)}, "dims"));
  CHECK(refuses({messages[0], patched(messages[1], 28, std::uint16_t{4})}, "sliceNum"));
  CHECK(refuses({messages[0], patched(messages[1], 4, 4)}, "ends inside a tensor"));
  CHECK(refuses({messages[0], encode_end()}, "a slice was expected"));
  CHECK(refuses({messages[0], messages[1], patched(messages[1], 30, std::uint16_t{2})},
                "come to 12 bytes"));
  const auto two_slices = [&](std::size_t index) {
    return patched(messages[index], 28, std::uint16_t{2});
  };
  CHECK(refuses({two_slices(0), two_slices(1)}, "come to 8 bytes, in a tensor of 10"));

  for (std::size_t index = 0; index < 3; ++index) CHECK_FALSE(reassembler.add(messages[index]));
  CHECK(same_tensors(reassembler.add(messages[3]).value().tensors, tensors));
}

TEST_CASE_FIXTURE(Sliced, "limits on slices are refused at once") {
  CHECK_FAILS(too_large, "max_dataset", reassembler.add(patched(messages[0], 64, 1L << 40)));
  const Buffer many(65'536);
  const std::array too_many{TensorView(DType::uint8, {65'536}, many)};
  CHECK_FAILS(too_large, "65535 slices", encode_slices({.tensors = too_many}, 1));
  CHECK_FAILS(invalid_argument, "a byte at least", encode_slices({.tensors = too_many}, 0));
}

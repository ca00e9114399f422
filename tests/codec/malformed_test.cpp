#include <random>

#include "codec/messages.hpp"
#include "codec/wire_vectors.hpp"

namespace {

bool is_refused(const Buffer& message, std::string_view words) {
  return fails(Errc::malformed_message, words, [&] { return decode(message); });
}

}  // namespace

TEST_CASE("each bad field is named, with its item and its offset") {
  const Buffer good = from_hex(five_tensors_aligned_hex);
  constexpr std::size_t second = 152;
  CHECK(is_refused(patched(good, 0, 3), "item 0, version at offset 0"));
  CHECK(is_refused(patched(good, 4, -1), "item 0, dataType at offset 4"));
  CHECK(is_refused(patched(good, 4, 5), "item 0, dataType at offset 4"));
  CHECK(is_refused(patched(good, 4, 1), "item 0, cnt at offset 12: a marker stands alone"));
  CHECK(is_refused(patched(good, second + 4, 3), "item 1, dataType at offset 156"));
  CHECK(is_refused(patched(good, second + 8, 0), "item 1, curCnt at offset 160"));
  CHECK(is_refused(patched(good, 12, 0), "item 0, cnt at offset 12"));
  CHECK(is_refused(patched(good, 12, -1), "item 0, cnt at offset 12"));
  CHECK(is_refused(patched(good, second + 12, 4), "item 1, cnt at offset 164"));
  CHECK(is_refused(patched(good, 16, 5), "item 0, tensorType at offset 16"));
  CHECK(is_refused(patched(good, 16, -1), "item 0, tensorType at offset 16"));
  CHECK(is_refused(patched(good, 20, 129), "item 0, dimNum at offset 20"));
  CHECK(is_refused(patched(good, 24, 8), "item 0, dynamicBitSize at offset 24"));
  CHECK(is_refused(patched(good, 24, -1), "item 0, dynamicBitSize at offset 24"));
  CHECK(is_refused(patched(good, 28, std::uint16_t{2}), "item 0, sliceNum at offset 28"));
  CHECK(is_refused(patched(good, 30, std::uint16_t{1}), "item 0, sliceId at offset 30"));
  CHECK(is_refused(patched(good, 56, 25L), "item 0, dataLen at offset 56"));
  CHECK(is_refused(patched(good, 64, -2L), "item 0, dims at offset 64"));
  // The product of these wraps round to the right number of elements.
  CHECK(is_refused(patched(patched(good, 64, (1L << 62) + 1), 72, 6L), "item 0, dims"));

  Buffer longer = good;
  longer.push_back({});
  CHECK(is_refused(longer, "1 bytes are left over"));
  CHECK(is_refused(patched(encode_abnormal("why"), 4, 1), "an end marker has no payload"));
  CHECK(is_refused(patched(patched(good, 0, 1), second, 1), "item 1, version at offset 152"));
}

TEST_CASE("reserved bytes are ignored") {
  const Buffer message = patched(from_hex(five_tensors_packed_hex), 40, -1L);
  CHECK(decode(message).tensors.size() == 5);
}

TEST_CASE("string offsets are checked") {
  const Buffer good = from_hex(strings_packed_hex);
  constexpr std::size_t dims = 71 + 64;
  constexpr std::size_t pairs = dims + 8;
  CHECK(is_refused(patched(good, 56, -1L), "item 0, dataLen"));
  CHECK(is_refused(patched(good, dims, 4L), "cannot hold the offsets of 4 strings"));
  CHECK(is_refused(patched(good, pairs, 0L), "string 0"));
  CHECK(is_refused(patched(good, pairs + 16, 53L), "string 1"));
  CHECK(is_refused(patched(good, pairs + 40, 4L), "string 2"));
  CHECK(is_refused(patched(good, pairs + 40, -1L), "string 2"));
}

TEST_CASE("a message that is cut off anywhere is refused") {
  for (const std::string_view hex : {five_tensors_aligned_hex, strings_packed_hex, abnormal_hex}) {
    for (Buffer message = from_hex(hex); !message.empty();) {
      message.pop_back();
      REQUIRE(is_refused(Buffer(message), "malformed message: item"));
    }
  }
}

TEST_CASE("a damaged message is refused, or decodes to tensors inside it") {
  std::mt19937 random(2);
  int accepted = 0;
  for (int round = 0; round < 20'000; ++round) {
    Buffer message = from_hex(round % 2 == 0 ? strings_aligned_hex : five_tensors_packed_hex);
    for (auto changes = 1 + random() % 3; changes > 0; --changes) {
      message[random() % message.size()] =
          static_cast<std::byte>(random() % 2 == 0 ? random() : random() % 5);
    }
    try {
      for (const TensorView& tensor : decode(message).tensors) {
        const TensorView checked_again(tensor.dtype(), tensor.shape(), tensor.bytes());
        REQUIRE(tensor.bytes().data() + tensor.bytes().size() <= message.data() + message.size());
      }
      ++accepted;
    } catch (const FormatError&) {
      continue;
    }
  }
  CHECK(accepted > 1000);
  CHECK(accepted < 19'000);
}

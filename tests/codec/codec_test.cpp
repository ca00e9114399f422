#include <array>
#include <map>
#include <random>

#include "codec/messages.hpp"
#include "codec/wire_vectors.hpp"

namespace {

void check_vector(std::span<const TensorView> tensors, Layout layout, std::string_view hex) {
  const Buffer expected = from_hex(hex);
  CHECK(same(encode({.tensors = tensors}, layout), expected));
  const Message message = decode(expected);
  CHECK(message.kind == Message::Kind::tensors);
  CHECK(same_tensors(message.tensors, tensors));
}

}  // namespace

TEST_CASE("the worked messages are reproduced byte for byte") {
  const std::array<float, 6> matrix{0, 1, 2, 3, 4, 5};
  const std::array<std::uint8_t, 5> small{1, 2, 3, 4, 5};
  const std::array<std::int32_t, 1> negative{-7};
  const std::array<std::int64_t, 1> large{std::int64_t{1} << 40};
  const std::array five{TensorView(matrix, {2, 3}), TensorView(small), TensorView(negative, {}),
                        TensorView(DType::float64, {0}, {}), TensorView(large, {})};
  check_vector(five, Layout::aligned, five_tensors_aligned_hex);
  check_vector(five, Layout::packed, five_tensors_packed_hex);

  const std::string_view path = "cat.jpg";
  const Buffer words = pack_strings(std::array<std::string_view, 3>{"a", "", {"b\0c", 3}});
  const std::array strings{TensorView(DType::string, {}, std::as_bytes(std::span(path))),
                           TensorView(DType::string, {3}, words)};
  check_vector(strings, Layout::aligned, strings_aligned_hex);
  check_vector(strings, Layout::packed, strings_packed_hex);
  CHECK(strings[0].string() == "cat.jpg");
  CHECK(strings[1].string(1).empty());
  CHECK(strings[1].string(2) == std::string_view("b\0c", 3));

  CHECK(same(encode_end(), from_hex(end_of_sequence_hex)));
  CHECK(same(encode_abnormal(), from_hex(abnormal_hex)));
}

TEST_CASE("markers are told apart, whatever their dtype") {
  const Buffer old_end = patched(encode_end(), 16, std::int32_t{12});
  CHECK(decode(old_end).kind == Message::Kind::end);
  const Buffer abnormal = encode_abnormal("disk full");
  CHECK(decode(abnormal).kind == Message::Kind::abnormal);
  CHECK(decode(abnormal).reason == "disk full");
}

TEST_CASE("every dtype has its code and its size") {
  // The code, and the bytes that three elements take.
  const std::map<std::string_view, std::pair<int, std::size_t>> dtypes{
      {"float32", {0, 12}},     {"float16", {1, 6}},      {"int8", {2, 3}},
      {"int32", {3, 12}},       {"uint8", {4, 3}},        {"int16", {6, 6}},
      {"uint16", {7, 6}},       {"uint32", {8, 12}},      {"int64", {9, 24}},
      {"uint64", {10, 24}},     {"float64", {11, 24}},    {"bool", {12, 3}},
      {"complex64", {16, 24}},  {"complex128", {17, 48}}, {"bfloat16", {27, 6}},
      {"int4", {29, 2}},        {"uint1", {30, 1}},       {"complex32", {33, 12}},
      {"hifloat8", {34, 3}},    {"float8_e5m2", {35, 3}}, {"float8_e4m3fn", {36, 3}},
      {"float8_e8m0", {37, 3}}, {"float6_e3m2", {38, 3}}, {"float6_e2m3", {39, 3}},
      {"float4_e2m1", {40, 2}}, {"float4_e1m2", {41, 2}}};
  for (const auto& [name, facts] : dtypes) {
    const DType dtype = parse_dtype(name);
    CHECK(static_cast<int>(dtype) == facts.first);
    CHECK(dtype_name(dtype) == name);
    const Buffer payload = pattern(facts.second, 1);
    const std::array tensors{TensorView(dtype, {3}, payload)};
    const Buffer message = encode({.tensors = tensors});
    CHECK(same_tensors(decode(message).tensors, tensors));
  }
  CHECK(dtype_of<std::uint16_t> == DType::uint16);
  CHECK(dtype_of<long long> == DType::int64);
  CHECK(dtype_of<std::complex<double>> == DType::complex128);
  CHECK_FAILS(invalid_argument, "is not a dtype", parse_dtype(""));
}

TEST_CASE("a name counts as an item but not as a tensor") {
  const std::array<float, 1> one{1};
  const std::array tensors{TensorView(one)};
  const Buffer encoded = encode({.tensors = tensors, .name = "train"});
  CHECK(encoded[0] == std::byte{1});
  CHECK(encoded[12] == std::byte{2});
  CHECK(decode(encoded).name == "train");
  CHECK(same_tensors(decode(encoded).tensors, tensors));
}

TEST_CASE("a dataset of no tensors is a message, and no bytes are not") {
  const Buffer encoded = encode({});
  CHECK(decode(encoded).tensors.empty());
  CHECK_FAILS(malformed_message, "item 0, header at offset 0",
              decode(std::span<const std::byte>()));
}

TEST_CASE("random datasets survive both layouts") {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    std::vector<Buffer> payloads(random() % 6);
    std::vector<TensorView> tensors;
    for (Buffer& payload : payloads) {
      std::vector<std::int64_t> dims(random() % 8 == 0 ? Shape::max_rank : random() % 12, 1);
      for (std::size_t axis = 0; axis < dims.size() && axis < 4; ++axis)
        dims[axis] = static_cast<std::int64_t>(random() % 5);
      const TensorSpec spec{std::array{DType::uint8, DType::int4, DType::float64}[random() % 3],
                            Shape(dims)};
      payload = pattern(size_bytes(spec), random());
      tensors.emplace_back(spec.dtype, spec.shape, payload);
    }
    const std::string name(random() % 3, 'n');
    for (const Layout layout : {Layout::aligned, Layout::packed}) {
      const Buffer encoded = encode({.tensors = tensors, .name = name}, layout);
      const Message message = decode(encoded);
      REQUIRE(same_tensors(message.tensors, tensors));
      REQUIRE(message.name == name);
      for (const TensorView& tensor : message.tensors) {
        REQUIRE((layout == Layout::packed || (tensor.bytes().data() - encoded.data()) % 64 == 0));
      }
    }
  }
}

TEST_CASE("a view that is not a tensor is refused") {
  const std::array<float, 6> six{};
  const Buffer bytes(8);
  CHECK_FAILS(invalid_argument, "8 elements of float32 take 32 bytes, not 24",
              TensorView(six, {2, 4}));
  CHECK_FAILS(invalid_argument, "negative dim", TensorView(six, {-2, -3}));
  CHECK_FAILS(invalid_argument, "2^56", size_bytes({DType::uint8, {1L << 40, 1L << 40, 0}}));
  CHECK_FAILS(too_large, "rank 129", TensorView(six, Shape(std::vector<std::int64_t>(129, 1))));
  CHECK_FAILS(invalid_argument, "5 is not a dtype", TensorView(static_cast<DType>(5), {8}, bytes));
  CHECK_FAILS(invalid_argument, "pack_strings", TensorView(DType::string, {1}, bytes));
  CHECK_FAILS(invalid_argument, "holds float32, not int32", TensorView(six).as<std::int32_t>());
  CHECK_FAILS(invalid_argument, "not aligned",
              TensorView(DType::float32, {}, std::span(bytes).subspan(1, 4)).as<float>());
}

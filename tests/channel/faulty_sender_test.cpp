#include <array>
#include <random>

#include <ringfeed/ring.hpp>

#include "address.hpp"
#include "channel/channels.hpp"

TEST_CASE("a malformed message is an error, and the next dataset arrives") {
  Receiver receiver("");
  ring::Writer raw(receiver.handle());
  const Buffer payload = pattern(100, 1);
  const std::array tensors{bytes_view(payload)};
  const Buffer good = encode({.tensors = tensors}, Layout::packed);
  const auto refuses = [&](const Buffer& message, std::string_view words) {
    return raw.write(message) == Status::ok && raw.write(good) == Status::ok &&
           fails(Errc::malformed_message, words, [&] { return status_of(receiver); }) &&
           same(receive(receiver)[0].bytes(), payload);
  };
  CHECK(refuses({}, "dataset 0 of lane 0 was dropped"));
  CHECK(refuses(Buffer(good.begin(), good.end() - 1), "item 0, dataLen at offset 56"));
  CHECK(refuses(pattern(mib, 2), "version"));
  CHECK(refuses(encode_end(), "does not suit its entry"));
  CHECK(refuses(encode_slices({.tensors = tensors}, 60)[0], "does not suit its entry"));
  CHECK(refuses(encode_slices({.tensors = tensors}, 60)[1], "sliceId"));
  Buffer bad_structure = encode({.structure = StructureBuilder().none().encoded()});
  bad_structure.back() = std::byte{99};
  CHECK(refuses(bad_structure, "unknown kind"));
}

TEST_CASE("a writer that leaves without an end marker has not finished") {
  Receiver receiver("", {.senders = 1});
  { const ring::Writer raw(receiver.handle()); }
  CHECK_FAILS(sender_aborted, "without an end marker", status_of(receiver));
}

TEST_CASE("a corrupt lane spoils the epoch") {
  Receiver receiver("", {.senders = 2});
  send_and_finish(receiver.handle(), {}, {1});
  const detail::Address address(receiver.handle());
  address.open(address.find())->map_lane(0, detail::Pages::expect).slot(1).sequence = 9;
  CHECK_FAILS(corrupt_segment, "lane 0", status_of(receiver));
  send_and_finish(receiver.handle(), {}, {2});
  CHECK(receive_number(receiver) == 2);
  CHECK(caught<LaneError>([&] { return status_of(receiver); }).ends_epoch());
}

TEST_CASE("no flipped bit in a slot loses a dataset in silence") {
  for (unsigned bit = 0; bit < 64; ++bit) {
    CAPTURE(bit);
    Receiver receiver("", {.senders = 1});
    send_and_finish(receiver.handle(), {}, {1, 2});
    const detail::Address address(receiver.handle());
    address.open(address.find())->map_lane(0, detail::Pages::expect).slot(1).body ^= 1ULL << bit;
    try {
      int datasets = 0;
      while (status_of(receiver) == Status::ok) ++datasets;
      CHECK(datasets == 2);
    } catch (const Error& error) {
      CHECK(error.code() != Errc::system);
    }
  }
}

TEST_CASE("a corrupt lane that size() comes upon spoils the epoch too") {
  Receiver receiver("", {.senders = 1});
  const detail::Address address(receiver.handle());
  address.open(address.find())->header().lanes_in_use[0] = 1;
  CHECK_FAILS(corrupt_segment, "past the end", receiver.size());
  CHECK(caught<LaneError>([&] { return status_of(receiver); }).ends_epoch());
  receiver.stop();
  CHECK_THROWS_AS(status_of(receiver), Stopped);
}

TEST_CASE("whatever is scribbled in a lane, the receiver stays in bounds") {
  std::mt19937 random(5);
  const Buffer large(40 * kib);
  const Buffer strings = pack_strings(std::array<std::string_view, 2>{"a", "b"});
  int errors = 0;
  for (int round = 0; round < 400; ++round) {
    Receiver receiver("", {.senders = 1, .capacity = mib, .max_dataset = 4 * mib});
    Sender sender(receiver.handle());
    for (int count = 0; count < 2; ++count) {
      sender.send(
          {{"large", bytes_view(large)}, {"text", TensorView(DType::string, {2}, strings)}});
    }
    const Buffer sliced(600 * kib);
    static_cast<void>(sender.send({bytes_view(sliced)}, 1ns));

    const detail::Address address(receiver.handle());
    const detail::Lane lane = address.open(address.find())->map_lane(0, detail::Pages::expect);
    const std::array<std::span<std::byte>, 3> targets{
        std::as_writable_bytes(std::span(lane.slots, 6)),
        std::as_writable_bytes(std::span(lane.blocks, 3)), std::span(lane.ring, 1600)};
    for (int changes = 0; changes < 4; ++changes) {
      const std::span<std::byte> target = targets[random() % targets.size()];
      target[random() % target.size()] = static_cast<std::byte>(random() % 2 == 0 ? random() : 1);
    }

    Dataset dataset;
    for (int calls = 0; calls < 8; ++calls) {
      try {
        if (receiver.receive(dataset, no_wait) != Status::ok) continue;
      } catch (const Error&) {
        ++errors;
      }
      for (const Tensor& tensor : dataset) {
        const Buffer copy(tensor.bytes().begin(), tensor.bytes().end());
        REQUIRE_NOTHROW(TensorView(tensor.dtype(), tensor.shape(), copy));
      }
    }
  }
  CHECK(errors > 200);
}

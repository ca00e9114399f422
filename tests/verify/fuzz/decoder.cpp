// Any bytes as a message, and as changes to the messages of a good dataset, whole and sliced.
#include <array>

#include "reading.hpp"

namespace {

using namespace fuzz;
using Bytes = std::span<const std::byte>;
using Messages = std::vector<std::vector<std::byte>>;

void read_and_encode_again(const Message& message) {
  for (const TensorView& tensor : message.tensors) read(tensor);
  read(std::as_bytes(std::span(message.name)));
  read(std::as_bytes(std::span(message.reason)));
  if (message.structure) read(*message.structure, message.tensors.size());
  if (message.kind != Message::Kind::tensors) return;
  const auto again = encode(
      {message.tensors, message.name, message.structure ? message.structure->encoded() : Bytes()});
  require(decode(again).tensors.size() == message.tensors.size());
}

template <class Decode>
void attempt(Decode decode_it) {
  std::optional<Message> message;
  try {
    message = decode_it();
  } catch (const Error& error) {
    require(error.code() == Errc::malformed_message || error.code() == Errc::too_large);
  }
  if (message) read_and_encode_again(*message);
}

/// A whole message, and then the same dataset in slices.
Messages good_messages(Layout layout) {
  const std::array<std::int32_t, 12> numbers{};
  const auto strings = pack_strings(std::array<std::string_view, 3>{"a", "", "a longer one"});
  const std::array tensors{TensorView(numbers, {3, 4}), TensorView(DType::string, {3}, strings)};
  StructureBuilder structure;
  structure.dict(1).text("key").tagged("tag").list(2).tensor(0).tensor(1);
  const DatasetView dataset{tensors, "name", structure.encoded()};
  Messages messages = encode_slices(dataset, 24, layout);
  messages.insert(messages.begin(), encode(dataset, layout));
  return messages;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::byte* data, std::size_t size) {
  Reassembler reassembler(1 << 20);
  if (size == 0) return 0;
  const auto mode = std::to_integer<std::size_t>(*data) % 3;
  const Bytes input(data + 1, size - 1);
  if (mode == 2) {
    attempt([&] { return decode(input); });
    attempt([&] { return reassembler.add(input); });
    return 0;
  }

  static const std::array good{good_messages(Layout::aligned), good_messages(Layout::packed)};
  Messages messages = good[mode];
  for (Bytes change = input; change.size() >= 4; change = change.subspan(4)) {
    const auto number = [&](std::size_t index) {
      return std::to_integer<std::size_t>(change[index]);
    };
    std::vector<std::byte>& message = messages[number(0) % messages.size()];
    message[(number(1) + 256 * number(2)) % message.size()] = change[3];
  }
  attempt([&] { return decode(messages[0]); });
  for (const Bytes slice : std::span(messages).subspan(1)) {
    attempt([&] { return reassembler.add(slice); });
  }
  return 0;
}

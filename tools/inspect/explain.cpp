#include "explain.hpp"

#include <cstdio>

#include "contents.hpp"
#include "files.hpp"
#include "grid.hpp"

namespace ringfeed::tools {
namespace {

constexpr std::size_t largest_message = 16 * gib;
constexpr std::size_t longest_text = 48;

// The codec's errors always name the item, the field and the offset, in this form.
MessageFault fault_of(const FormatError& error) {
  MessageFault fault;
  fault.text = error.what();
  int field_start = 0;
  std::sscanf(error.what(), "malformed message: item %zu, %n", &fault.item, &field_start);
  const std::string rest = fault.text.substr(static_cast<std::size_t>(field_start));
  fault.field = rest.substr(0, rest.find(" at offset "));
  std::sscanf(&rest[fault.field.size()], " at offset %zu", &fault.offset);
  return fault;
}

std::size_t width_of_field(std::string_view field) {
  if (field == "sliceNum" || field == "sliceId") return 2;
  if (field == "dataLen" || field == "dims") return 8;
  return field == "header" || field.starts_with("payload") ? 1 : 4;
}

std::string point_at(const MessageFault& fault, Bytes message, const Terminal& terminal) {
  constexpr std::size_t row_bytes = 16;
  // The field starts a row, with one before it.
  const std::size_t first = fault.offset - std::min(fault.offset, row_bytes);
  const auto row = [&](std::size_t from, std::size_t to) {
    std::string line = format("{:>8} ", from);
    for (std::size_t at = from; at < std::min(to, message.size()); ++at) {
      line += format(" {:02x}", std::to_integer<unsigned>(message[at]));
    }
    return line + (to > message.size() ? " (end of file)\n" : "\n");
  };
  const std::string marks(3 * width_of_field(fault.field) - 1, '^');
  return (first < fault.offset ? row(first, fault.offset) : "") +
         row(fault.offset, fault.offset + row_bytes) +
         format("{:10}{}\n", "", terminal.paint(Style::bad, marks + " " + fault.field));
}

std::string excerpt(Bytes payload) {
  const std::string_view start = truncate_utf8(as_text(payload), longest_text);
  return quote(start) + (start.size() < payload.size() ? "..." : "");
}

std::string contents_of(const Item& item) {
  std::string text;
  if (holds_text(item)) {
    text = excerpt(item.payload);
  } else if (holds_tensor(item)) {
    text = describe_tensor(item.dtype, item.shape);
    if (item.dtype == DType::string && item.shape.empty()) text += " " + excerpt(item.payload);
  }
  if (item.slices != 0) text += format(", slice {} of 0 to {}", item.slice, item.slices - 1);
  if (item.kind == ItemKind::last_slice) text += ", ends a sliced dataset";
  if (item.kind == ItemKind::slice && item.slices == 0) text += ", in a sliced dataset";
  return text.starts_with(", ") ? text.substr(2) : text;
}

}  // namespace

std::vector<std::byte> read_message_file(const std::string& path) {
  Input input(path);
  std::vector<std::byte> message;
  input.read(message, sizeof(ItemInfo));
  for (const auto& [magic, what] :
       {std::pair{std::string_view("ringfeed"), "a segment; give its path without --file"},
        std::pair{recording_magic, "a recording; play it with `ringfeed replay`"},
        std::pair{npy_magic, "a .npy file; send it with `ringfeed send`"}}) {
    if (!as_text(message).starts_with(magic)) continue;
    fail(Errc::invalid_argument, "{} is not a message but {}", input.label(), what);
  }
  // A first header with an impossible count is enough to refuse an endless pipe or device.
  const bool foreign = message.size() == sizeof(ItemInfo) &&
                       snapshot<ItemInfo>(message.data()).count - 1 >= max_items;
  if (input.remaining().value_or(0) > largest_message) {
    fail(Errc::too_large, "{} is over the limit of {}", input.label(),
         format_size(largest_message));
  }
  std::vector<std::byte> rest;
  if (!foreign || input.remaining()) input.read(rest, largest_message);
  rest.insert(rest.begin(), message.begin(), message.end());
  return rest;
}

Explanation explain(Bytes message) {
  Explanation explanation{.message = message, .items = {}, .fault = {}};
  try {
    for (ItemReader reader(message); !reader.done();) {
      Item item;
      reader.next(item);
      explanation.items.push_back(std::move(item));
    }
    const ItemKind kind = explanation.items.front().kind;
    StructureChecker structures;
    if (kind == ItemKind::whole) check_contents(explanation.items, structures);
  } catch (const FormatError& error) {
    explanation.fault = fault_of(error);
  }
  return explanation;
}

const char* role_of(const Item& item) {
  if (is_marker(item.kind)) return item.kind == ItemKind::end ? "end" : "abnormal";
  return item.role == Role::tensor ? "tensor" : item.role == Role::name ? "name" : "structure";
}

std::string text_view(const Explanation& explanation, const Terminal& terminal) {
  using Align = Grid::Align;
  Grid table({{"ITEM", Align::right, 0},
              {"OFFSET", Align::right, 2},
              {"KIND", Align::left, 0},
              {"PAYLOAD AT", Align::right, 1},
              {"BYTES", Align::right, 3},
              {"KEY", Align::left, 4},
              {"CONTENTS", Align::left, 0}});
  const std::vector<std::string> keys = tensor_keys(explanation.items);
  std::size_t tensors = 0;
  for (const Item& item : explanation.items) {
    table.add({{std::to_string(item.index)},
               {std::to_string(item.offset)},
               {role_of(item)},
               {std::to_string(item.payload.data() - explanation.message.data())},
               {std::to_string(item.payload.size())},
               {item.role == Role::tensor ? printable(keys[tensors++]) : ""},
               {contents_of(item)}});
  }
  const std::string items = table.draw(terminal) + (explanation.items.empty() ? "" : "\n");
  if (explanation.fault) return items + point_at(*explanation.fault, explanation.message, terminal);
  return items + format("A sound message: {} in {}.\n", counted(explanation.items.size(), "item"),
                        counted(explanation.message.size(), "byte"));
}

}  // namespace ringfeed::tools

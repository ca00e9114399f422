// A saved message, item by item.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "item_reader.hpp"
#include "terminal.hpp"

namespace ringfeed::tools {

struct MessageFault {
  std::string text;
  std::size_t item = 0;
  std::string field;
  std::size_t offset = 0;
};

/// It points into `message`.
struct Explanation {
  Bytes message;
  std::vector<Item> items;  // Those before any bad header.
  std::optional<MessageFault> fault;
};

std::vector<std::byte> read_message_file(const std::string& path);
Explanation explain(Bytes message);

/// "tensor", "name", "structure", "end" or "abnormal".
const char* role_of(const Item& item);
inline bool holds_tensor(const Item& item) {
  return item.role == Role::tensor && !is_marker(item.kind);
}
inline bool holds_text(const Item& item) {
  return item.role == Role::name || item.kind == ItemKind::abnormal;
}

std::string text_view(const Explanation& explanation, const Terminal& terminal);
std::string json_view(const Explanation& explanation);

}  // namespace ringfeed::tools

#include "messages.hpp"

#include "fail.hpp"

namespace ringfeed::detail::acltdt {
namespace {

constexpr std::size_t alignment = 64;
constexpr std::size_t max_message = 1024 * gib;

void check_sendable(const acltdtDataItem& item, std::size_t index, std::size_t room) {
  if (item.kind < ACL_TENSOR_DATA_TENSOR || item.kind > ACL_TENSOR_DATA_ABNORMAL) {
    fail(Errc::invalid_argument, "item {} is of kind {}; send a tensor, an end or an abnormal end",
         index, static_cast<int>(item.kind));
  }
  if ((item.data == nullptr && item.bytes != 0) || item.bytes > room) {
    fail(Errc::invalid_argument, "item {} has {} bytes, but null data or a dataset over 1 TiB",
         index, item.bytes);
  }
}

// Any process may have written it, so it is checked as it is read.
void parse(const QueueFile& file, MutableBytes message, std::vector<acltdtDataItem>& items) {
  std::size_t offset = 0;
  const auto take = [&](std::size_t bytes) {
    if (offset > message.size() || bytes > message.size() - offset) file.fail_corrupt();
    return message.data() + std::exchange(offset, offset + bytes);
  };
  const auto word = [&] { return snapshot<std::uint64_t>(take(sizeof(std::uint64_t))); };

  items.clear();
  for (std::uint64_t count = word(); count != 0; --count) {
    acltdtDataItem& item = items.emplace_back();
    item.received = true;
    item.kind = static_cast<acltdtTensorType>(word());
    item.dtype = static_cast<aclDataType>(word());
    item.bytes = word();
    const std::uint64_t rank = word();
    if (rank > Shape::max_rank) file.fail_corrupt();
    std::generate_n(item.dims.resize(rank), rank, [&] { return static_cast<int64_t>(word()); });
  }
  for (acltdtDataItem& item : items) {
    if (item.bytes == 0) continue;
    offset = align_up(offset, alignment);
    item.data = take(item.bytes);
  }
}

}  // namespace

bool send_dataset(Queue& queue, const acltdtDataset& dataset, Timeout timeout) {
  std::vector<std::int64_t> words{static_cast<std::int64_t>(dataset.size())};
  std::vector<Bytes> parts(1);
  std::size_t payload_bytes = 0;
  for (std::size_t index = 0; index < dataset.size(); ++index) {
    const acltdtDataItem& item = *dataset.item(index);
    check_sendable(item, index, max_message - payload_bytes);
    payload_bytes += item.bytes;
    words.insert(words.end(), {item.kind, item.dtype, static_cast<std::int64_t>(item.bytes),
                               std::ssize(item.dims)});
    words.insert(words.end(), item.dims.begin(), item.dims.end());
    if (item.bytes != 0) parts.emplace_back(static_cast<const std::byte*>(item.data), item.bytes);
  }
  parts[0] = std::as_bytes(std::span(words));

  // Calls `visit(offset, part)` for each, and returns the size of them all.
  const auto lay_out = [&](const auto& visit) {
    std::size_t end = 0;
    for (const Bytes part : parts) {
      visit(align_up(end, alignment), part);
      end = align_up(end, alignment) + part.size();
    }
    return end;
  };
  const auto write = [&](std::size_t start) {
    lay_out([&](std::size_t offset, Bytes part) { queue.file().write(start + offset, part); });
  };
  return queue.send(lay_out([](std::size_t, Bytes) {}), write, timeout);
}

bool receive_dataset(Queue& queue, acltdtDataset& dataset, Timeout timeout) {
  acltdtDataset::Received& next = dataset.spare;
  const auto read = [&](std::size_t offset, std::size_t size) {
    if (size > next.room) {
      next.memory = allocate_heap(size_class(size), alignment);
      next.room = size_class(size);
    }
    const MutableBytes message(next.memory.get(), size);
    queue.file().read(offset, message);
    parse(queue.file(), message, next.items);
  };
  if (!queue.receive(read, timeout)) return false;
  std::swap(dataset.current, next);
  dataset.has_received = true;
  return true;
}

}  // namespace ringfeed::detail::acltdt

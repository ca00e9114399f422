#include "destination.hpp"

#include "lane_reader.hpp"

namespace ringfeed::detail {

const std::shared_ptr<Mapping>& mapping_of(const StorageRef& block) {
  return static_cast<const LentBlock*>(block.get())->mapping();
}

std::optional<HeldBytes> hold_block_of(Bytes bytes) { return Window::hold_behind(bytes); }

StorageRef HostDestination::place(const Item& item, const StorageRef& block, bool keepable) {
  const auto offset = static_cast<std::size_t>(item.payload.data() - block.bytes());
  if (keepable) return LentBlock::window(block, true, offset);
  StorageRef copy = allocate(item.tensor_bytes);
  write(copy, 0, item.payload, block);
  return copy;
}

void HostDestination::write(const StorageRef& to, std::size_t offset, Bytes bytes,
                            const StorageRef& /*block*/) {
  copy_bytes(to.bytes() + offset, bytes);
  count(copied_, bytes.size());
}

Packing HostDestination::pack(std::size_t size, std::size_t dataset_bytes) {
  pool_.expect(3 * dataset_bytes);  // Enough for this dataset and the one before it.
  return {size != 0 ? pool_.take(size) : StorageRef(), {}};
}

void HostDestination::add(const Item& item, StorageRef buffer, std::size_t offset) {
  const MutableBytes bytes(buffer.bytes() + offset, item.size_bytes());
  tensors().emplace_back(Checked{}, item.dtype, item.shape, bytes, std::move(buffer));
}

}  // namespace ringfeed::detail

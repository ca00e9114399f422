#include "drafts.hpp"

#include <algorithm>

namespace ringfeed::python {

nb::object Drafts::lend(detail::Draft draft, std::size_t size) {
  std::erase_if(lent_, [](const auto& memory) { return memory.expired(); });
  const auto memory = std::make_shared<LaneMemory>(LaneMemory{std::move(draft), size});
  lent_.push_back(memory);
  const auto length = static_cast<std::int64_t>(size);
  return numpy_view(DType::uint8, {&length, 1}, memory->draft.data(),
                    nb::cast(LaneMemoryOwner{memory}), true);
}

void Drafts::claim(Packer& packer) {
  for (const auto& lent : lent_) {
    const std::shared_ptr<LaneMemory> memory = lent.lock();
    if (!memory) continue;
    const auto start = reinterpret_cast<std::uintptr_t>(memory->draft.data());
    for (std::size_t index = 0; index < packer.tensors().size(); ++index) {
      const auto data = reinterpret_cast<std::uintptr_t>(packer.tensors()[index].bytes().data());
      if (data - start >= memory->size) continue;
      if (claimed_.empty() || claimed_.back() != memory) claimed_.push_back(memory);
      packer.disown(index);
    }
  }
}

std::span<const detail::Draft* const> Drafts::spent() {
  spent_.clear();
  for (const auto& memory : claimed_) {
    if ((memory->sealed || memory.use_count() == 1) && writer_.can_commit(memory->draft)) {
      spent_.push_back(&memory->draft);
    }
  }
  return spent_;
}

std::size_t Drafts::spent_bytes(const Packer& packer) const {
  std::size_t bytes = 0;
  for (const detail::Draft* draft : spent_) {
    const auto first =
        std::ranges::find(packer.tensors(), draft->data(),
                          [](const TensorView& tensor) { return tensor.bytes().data(); });
    if (first != packer.tensors().end()) bytes += first->bytes().size();
  }
  return bytes;
}

void Drafts::settle() noexcept {
  for (const auto& memory : claimed_) {
    writer_.forfeit(memory->draft);
    std::erase_if(lent_, [&](const auto& lent) { return lent.lock() == memory; });
  }
  spent_.clear();
  claimed_.clear();
}

}  // namespace ringfeed::python

#include "drafts.hpp"

#include "lane_writer.hpp"

namespace ringfeed::detail {

std::shared_ptr<Draft> Drafts::make(std::size_t size) {
  StorageRef window = lane_.draft(size);
  if (!window) return nullptr;
  std::erase_if(unclaimed_, [](const auto& draft) { return draft.expired(); });
  auto draft = std::make_shared<Draft>(Draft{std::move(window), size});
  unclaimed_.push_back(draft);
  return draft;
}

void Drafts::forfeit(const Draft& draft) noexcept { lane_.forfeit(draft.window); }

bool Drafts::claim(const TensorView& tensor) {
  const auto has_it = [&](const std::shared_ptr<Draft>& draft) {
    const std::byte* const data = tensor.bytes().data();
    return draft && !std::less()(data, draft->data()) &&
           std::less()(data, draft->data() + draft->size);
  };
  if (std::ranges::any_of(claims_, has_it, &Claim::draft)) return true;
  for (std::weak_ptr<Draft>& each : unclaimed_) {
    if (std::shared_ptr<Draft> draft = each.lock(); has_it(draft)) {
      claims_.push_back({std::move(draft), std::nullopt});
      each.reset();
      return true;
    }
  }
  return false;
}

std::size_t Drafts::spend(std::span<const TensorView> tensors) {
  std::size_t bytes = 0;
  for (auto& [draft, block] : claims_) {
    if (draft->sealed || draft.use_count() == 1) block = lane_.block_of_draft(draft->window);
    const auto start_of = [](const TensorView& tensor) { return tensor.bytes().data(); };
    const auto first = std::ranges::find(tensors, draft->data(), start_of);
    if (block && first != tensors.end()) bytes += first->bytes().size();
  }
  return bytes;
}

std::optional<std::uint32_t> Drafts::block_at(const std::byte* data) const noexcept {
  for (const Claim& claim : claims_) {
    if (claim.draft->data() == data) return claim.spent_block;
  }
  return std::nullopt;
}

void Drafts::settle() noexcept {
  for (const Claim& claim : claims_) forfeit(*claim.draft);
  claims_.clear();
}

}  // namespace ringfeed::detail

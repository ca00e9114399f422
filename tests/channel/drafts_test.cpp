#include <thread>

#include "channel/channels.hpp"
#include "dataset_writer.hpp"

namespace {

struct Drafting {
  static constexpr std::size_t size = 64 * kib;

  Status send(std::span<const TensorView> tensors, std::span<const detail::Draft* const> spent) {
    detail::Deadline deadline(patience);
    for (const detail::Draft* draft : spent) const_cast<detail::Draft*>(draft)->sealed = true;
    for (const TensorView& tensor : tensors) writer.drafts().claim(tensor);
    writer.drafts().spend(tensors);
    const Status status = writer.send(tensors, deadline);
    writer.drafts().settle();
    return status;
  }

  std::shared_ptr<detail::Draft> draft(std::uint64_t seed) {
    auto block = writer.drafts().make(size);
    if (block) fill({block->data(), size}, seed);
    return block;
  }

  Receiver receiver{"", {.senders = 1, .capacity = 2 * mib}};
  detail::DatasetWriter writer{receiver.handle(), {}};
};

}  // namespace

TEST_CASE_FIXTURE(Drafting, "a spent draft is sent as it is, once; any other is copied") {
  const auto spent = draft(1);
  const auto kept = draft(2);
  const TensorView first = bytes_view({spent->data(), size});
  REQUIRE(send(std::vector{first, bytes_view({kept->data(), size}), first},
               std::array<const detail::Draft*, 1>{&*spent}) == Status::ok);
  fill({kept->data(), size}, 3);

  const Dataset dataset = receive(receiver);
  CHECK(dataset[0].bytes().data() == spent->data());
  CHECK(dataset[2].bytes().data() != spent->data());
  CHECK(is_pattern(dataset[0].bytes(), size, 1));
  CHECK(is_pattern(dataset[1].bytes(), size, 2));
  CHECK(is_pattern(dataset[2].bytes(), size, 1));
}

TEST_CASE_FIXTURE(Drafting, "a dropped draft is used again, and a sent one not while it is lent") {
  const std::byte* const place = draft(1)->data();
  auto again = draft(2);
  CHECK(again->data() == place);
  REQUIRE(send(std::vector{bytes_view({place, size})},
               std::array<const detail::Draft*, 1>{&*again}) == Status::ok);
  again.reset();
  const Dataset dataset = receive(receiver);
  CHECK(draft(3)->data() != place);
  CHECK(is_pattern(dataset[0].bytes(), size, 2));
}

TEST_CASE_FIXTURE(Drafting, "drafts that are kept for ever run out, and stall no dataset") {
  std::vector<std::shared_ptr<detail::Draft>> kept;
  while (auto block = draft(kept.size())) kept.push_back(std::move(block));
  CHECK(kept.size() >= 4);
  CHECK(kept.size() * size <= mib / 2);

  const Buffer bytes = pattern(mib - 64 * kib, 99);  // It would fit whole, but for the drafts.
  const std::jthread sending([&] {
    for (int round = 0; round < 4; ++round) send(std::vector{bytes_view(bytes)}, {});
  });
  std::vector<Dataset> datasets(4);
  for (Dataset& dataset : datasets) dataset = receive(receiver);
  for (const Dataset& dataset : datasets) CHECK(same(dataset[0].bytes(), bytes));
  for (std::size_t nth = 0; nth < kept.size(); ++nth) {
    CHECK(is_pattern({kept[nth]->data(), size}, size, nth));
  }
}

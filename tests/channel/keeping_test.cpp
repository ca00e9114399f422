#include "channel/channels.hpp"

TEST_CASE("every batch can be kept, beyond the capacity and beyond the channel") {
  std::vector<Dataset> kept;
  {
    Receiver receiver("", {.senders = 1, .capacity = 4 * mib});
    Sender sender(receiver.handle());
    for (std::size_t index = 0; index < 30; ++index) {
      send_pattern(sender, 512 * kib, index);
      kept.push_back(receive(receiver));
    }
    CHECK(receiver.stats().copied_bytes == 26UL * 512 * kib);

    kept.erase(kept.begin());
    send_pattern(sender, 512 * kib, 30);
    kept.push_back(receive(receiver));
    CHECK(receiver.stats().copied_bytes == 26UL * 512 * kib);  // Lending goes on.
  }
  for (const Dataset& dataset : kept)
    CHECK(is_pattern(dataset[0].bytes(), 512 * kib, dataset.sequence()));
}

TEST_CASE("more batches can be kept than a lane has blocks") {
  Receiver receiver("", {.senders = 1, .capacity = 1024 * mib});
  Sender sender(receiver.handle());
  std::vector<Tensor> kept;
  for (std::size_t index = 0; index < 800; ++index) {
    send_pattern(sender, 32 * kib, index);
    kept.push_back(receive(receiver)[0]);
  }
  for (std::size_t index = 0; index < 800; ++index)
    REQUIRE(is_pattern(kept[index].bytes(), 32 * kib, index));
}

TEST_CASE("keeping every batch's labels holds no block") {
  Receiver receiver("", {.senders = 1, .capacity = 4 * mib});
  Sender sender(receiver.handle());
  const Buffer image(mib);
  std::vector<Tensor> labels;
  for (std::size_t index = 0; index < 100; ++index) {
    const Buffer label = pattern(512, index);
    sender.send({bytes_view(image), bytes_view(label)});
    labels.push_back(receive(receiver)[1]);
  }
  CHECK(receiver.stats().copied_bytes == 100 * 512);
  for (std::size_t index = 0; index < 100; ++index)
    CHECK(is_pattern(labels[index].bytes(), 512, index));
}

TEST_CASE("a batch is the receiver's to change") {
  Receiver receiver("");
  Sender sender(receiver.handle());
  for (const std::size_t size : {std::size_t{100}, mib}) {
    send_pattern(sender, size, 1);
    send_pattern(sender, size, 2);
    const Dataset changed = receive(receiver);
    fill(changed[0].bytes(), 3);
    CHECK(is_pattern(receive(receiver)[0].bytes(), size, 2));
    CHECK(is_pattern(changed[0].bytes(), size, 3));
  }
}

TEST_CASE("a dataset of exactly half the capacity passes while the other half is kept") {
  Receiver receiver("", {.senders = 1, .capacity = 6 * mib});
  Sender sender(receiver.handle());
  // These leave idle blocks that would fit the tensors below, but are too generous for all of them.
  send_pattern(sender, 3 * mib, 0);
  const Dataset kept = receive(receiver);
  send_pattern(sender, 2 * mib, 1);
  receive(receiver);
  const Buffer third = pattern(mib, 2);
  CHECK(sender.send({bytes_view(third), bytes_view(third), bytes_view(third)}, no_wait) ==
        Status::ok);
  CHECK(same(receive(receiver)[2].bytes(), third));
  CHECK(is_pattern(kept[0].bytes(), 3 * mib, 0));
}

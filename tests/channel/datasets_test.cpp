#include <array>
#include <numeric>

#include "channel/channels.hpp"

namespace {

struct Pair {
  Receiver receiver{"", {.senders = 1, .depth = 4}};
  Sender sender{receiver.handle()};
};

}  // namespace

TEST_CASE_FIXTURE(Pair, "a list of tensors arrives as it was sent") {
  std::vector<float> image(3UL * 224 * 224);
  std::iota(image.begin(), image.end(), 0.0F);
  const std::array<std::int64_t, 1> label{7};
  const Buffer paths = pack_strings(std::array<std::string_view, 2>{"a.jpg", "b.jpg"});
  const Shape tall(std::vector<std::int64_t>(128, 1));
  sender.send({TensorView(image, {3, 224, 224}), TensorView(label, {}),
               TensorView(DType::bfloat16, {0, 5}, {}), TensorView(DType::string, {2}, paths),
               TensorView(label, tall)});

  const Dataset dataset = receive(receiver);
  REQUIRE(dataset.size() == 5);
  CHECK(dataset[0].shape() == Shape{3, 224, 224});
  CHECK(same(dataset[0].bytes(), std::as_bytes(std::span(image))));
  CHECK(dataset[1].shape().empty());
  CHECK(dataset[1].as<std::int64_t>()[0] == 7);
  CHECK(dataset[2].dtype() == DType::bfloat16);
  CHECK(dataset[2].shape() == Shape{0, 5});
  CHECK(dataset[3].string(1) == "b.jpg");
  CHECK(dataset[4].shape() == tall);
  CHECK_FALSE(dataset.structure());
  CHECK_FAILS(invalid_argument, "no tensor 5", dataset[5]);
  CHECK_FAILS(invalid_argument, "plain list", dataset["image"]);

  CHECK(receiver.stats().datasets == 1);
  CHECK(receiver.stats().copied_bytes == 16 + paths.size());
  CHECK(receiver.stats().ring_bytes == 16 + paths.size() + image.size() * sizeof(float));
}

TEST_CASE_FIXTURE(Pair, "a dict, a name and a nested structure arrive too") {
  const Buffer image = pattern(mib, 1);
  const Buffer label = pattern(8, 2);
  sender.send({{"image", bytes_view(image)}, {"label", bytes_view(label)}});
  StructureBuilder structure;
  structure.dict(2).text("path").text("a.jpg").text("views").list(1).tensor(0);
  const std::vector tensors{bytes_view(label)};
  sender.send(DatasetView{.tensors = tensors, .name = "valid", .structure = structure.encoded()});
  sender.send(tensors);
  sender.send(DatasetView{});

  Dataset dataset = receive(receiver);
  CHECK(same(dataset["image"].bytes(), image));
  CHECK(same(dataset["label"].bytes(), label));
  REQUIRE(receiver.receive(dataset) == Status::ok);
  CHECK(dataset.name() == "valid");
  CHECK((*dataset.structure())["path"].text() == "a.jpg");
  CHECK(same(dataset[(*dataset.structure())["views"][0].tensor()].bytes(), label));
  REQUIRE(receiver.receive(dataset) == Status::ok);
  CHECK(dataset.name().empty());
  CHECK_FALSE(dataset.structure());
  CHECK(dataset.sequence() == 2);
  CHECK(receive(receiver).empty());
}

TEST_CASE_FIXTURE(Pair, "a tensor is filled and read in the very same memory") {
  Reservation batch =
      sender.reserve({{"image", {DType::float32, {64, 784}}}, {"label", {DType::int64, {64}}}});
  REQUIRE(batch.size() == 2);
  const std::byte* const place = batch["image"].bytes().data();
  fill(batch["image"].bytes(), 1);
  batch[1].as<std::int64_t>()[63] = 9;
  CHECK(status_of(receiver, no_wait) == Status::empty);
  CHECK_FAILS(invalid_argument, "a reservation is open", sender.finish());
  CHECK_FAILS(invalid_argument, "a reservation is open", send_number(sender, 1));
  batch.commit();
  CHECK_FAILS(invalid_argument, "reserve again", batch.commit());

  const Dataset dataset = receive(receiver);
  CHECK(dataset["image"].bytes().data() == place);
  CHECK(is_pattern(dataset["image"].bytes(), 64UL * 784 * 4, 1));
  CHECK(dataset["label"].as<std::int64_t>()[63] == 9);
}

TEST_CASE_FIXTURE(Pair, "a reservation that is not committed never shows") {
  for (int times = 0; times < 1000; ++times)
    fill(sender.reserve({bytes_spec(40 * kib)})[0].bytes(), 1);
  CHECK_FAILS(invalid_argument, "use send()", sender.reserve({{DType::string, {2}}}));
  send_number(sender, 5);
  const Dataset dataset = receive(receiver);
  CHECK(dataset.sequence() == 0);
  CHECK(dataset[0].as<std::int64_t>()[0] == 5);
}

TEST_CASE_FIXTURE(Pair, "full and empty are return values, and lose nothing") {
  CHECK(status_of(receiver, no_wait) == Status::empty);
  CHECK(status_of(receiver, 5ms) == Status::empty);
  for (int number = 0; number < 4; ++number) send_number(sender, number);
  const Buffer bytes(8);
  CHECK(sender.send({bytes_view(bytes)}, no_wait) == Status::full);
  CHECK(sender.send({bytes_view(bytes)}, 5ms) == Status::full);
  CHECK_FALSE(sender.reserve({bytes_spec(8)}, no_wait));
  CHECK(sender.finish(no_wait) == Status::ok);
  for (int number = 0; number < 4; ++number) {
    CHECK(receiver.size() == 4 - number);
    CHECK(sender.size() == 4 - number);
    CHECK(receive_number(receiver) == number);
  }
  CHECK(status_of(receiver) == Status::end);
}

TEST_CASE_FIXTURE(Pair, "a dataset may have thousands of tensors, small or large") {
  for (const auto& [count, size] : {std::pair{2000UL, 100UL}, std::pair{600UL, 40 * kib}}) {
    std::vector<Buffer> payloads;
    std::vector<TensorView> tensors;
    for (std::size_t index = 0; index < count; ++index) {
      tensors.push_back(bytes_view(payloads.emplace_back(pattern(size, index))));
    }
    REQUIRE(sender.send(tensors, no_wait) == Status::ok);
    const Dataset dataset = receive(receiver);
    REQUIRE(dataset.size() == count);
    for (std::size_t index = 0; index < count; ++index) {
      REQUIRE(same(dataset[index].bytes(), payloads[index]));
      REQUIRE(reinterpret_cast<std::uintptr_t>(dataset[index].bytes().data()) % 64 == 0);
    }
  }
}

TEST_CASE_FIXTURE(Pair, "clear drops datasets and makes room, but keeps endings") {
  send_pattern(sender, mib, 0);
  for (int number = 0; number < 3; ++number) send_number(sender, number);
  CHECK(receiver.clear() == 4);
  CHECK(receiver.size() == 0);
  CHECK(sender.size() == 0);
  send_number(sender, 3);
  sender.finish();
  send_number(sender, 4);
  CHECK(receiver.clear() == 1);
  CHECK(status_of(receiver) == Status::end);
  CHECK(receive(receiver).sequence() == 5);
  send_number(sender, 5);
  sender.abort("why");
  CHECK(receiver.clear() == 1);
  CHECK_FAILS(sender_aborted, "why", status_of(receiver));
}

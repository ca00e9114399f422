#include <ringfeed/launch_parameters.hpp>

#include "device/drains.hpp"
#include "device/fresh_driver.hpp"
#include "item_writer.hpp"
#include "lane_writer.hpp"

TEST_CASE("launch parameters are four views, and arrive as views") {
  const Buffer data = pattern(24, 1);
  const LaunchParameters sent(data, ~std::uint64_t{0}, 48, 2, 7);
  CHECK(sent.tensors()[0].bytes().data() == data.data());
  Receiver receiver("");
  Sender sender(receiver.handle());
  sent.send(sender);

  const Dataset dataset = receive(receiver);
  REQUIRE(LaunchParameters::named_by(dataset.name()));
  CHECK(dataset[0].shape() == Shape{24});
  CHECK(dataset[2].as<std::uint32_t>()[0] == 48);
  CHECK(dataset[3].shape().empty());
  const LaunchParameters launch(dataset);
  CHECK(launch.tiling_data().data() == dataset[0].bytes().data());
  CHECK(same(launch.tiling_data(), data));
  CHECK(launch.tiling_key() == ~std::uint64_t{0});
  CHECK(launch.block_dim() == 48);
  CHECK(launch.condition() == 2);
  CHECK(launch.stream_id() == 7);
}

TEST_CASE_FIXTURE(FreshDriver, "a drain leaves launch parameters of any size on the host") {
  Drain drain("", open_device("cuda"), {.capacity = mib});
  Sender sender(drain.handle());
  for (const std::size_t size : {0UL, 24UL, 100 * kib, 2 * mib}) {
    const DrainStats before = drain.stats();
    const Buffer data = pattern(size, 1);
    LaunchParameters(data, 1, 2, 3, 4).send(sender);
    const DeviceDataset dataset = receive(drain);
    CHECK(drain.stats().device_copies == before.device_copies);
    if (size == 100 * kib) CHECK(drain.stats().copied_bytes - before.copied_bytes == 16);
    CHECK_FALSE(dataset[0].on_device());
    CHECK(dataset[0].dlpack_device() == DLPackDevice{1, 0});
    const LaunchParameters launch(dataset);
    CHECK(launch.tiling_data().data() == dataset[0].data());
    CHECK(same(launch.tiling_data(), data));

    sender.send({bytes_view(data)});
    const DeviceDataset batch = receive(drain);
    CHECK(batch[0].on_device());
    CHECK(same(read_back(batch[0]), data));
    CHECK_FAILS(invalid_argument, "not launch parameters", LaunchParameters(batch));
  }
}

TEST_CASE_FIXTURE(FreshDriver, "launch parameters that are named last are not read on the device") {
  Drain drain("", open_device("cuda"));
  const LaunchParameters launch({}, 1, 2, 3, 4);
  const std::array tensors = launch.tensors();
  detail::OutgoingItems items;
  items.assign({.tensors = tensors, .name = "ringfeed.host.launch.4"});
  std::rotate(items.all().begin(), items.all().begin() + 1, items.all().end());

  detail::LaneWriter writer(drain.handle(), {});
  detail::Deadline deadline(patience);
  detail::Slicer slicer(items.all(), kib);
  for (auto part = detail::first_part; !slicer.done(); part = detail::middle_part) {
    const std::array piece{slicer.next()};
    std::byte* const record = writer.reserve(message_bytes(piece, Layout::aligned), {},
                                             slicer.done() ? detail::last_part : part, deadline);
    write_items(piece, Layout::aligned, record, detail::copy_payload);
    writer.commit();
  }
  const DeviceDataset dataset = receive(drain);
  CHECK_FAILS(malformed_message, "named only after", LaunchParameters(dataset));
}

TEST_CASE("launch parameters are checked when they are made, and when they are read") {
  CHECK_FAILS(invalid_argument, "condition is -1", LaunchParameters({}, 0, 0, -1, -1));
  CHECK_FAILS(invalid_argument, "stream id is missing", LaunchParameters({}, 0, 0, 0, -1));
  const std::span<const std::byte> null(static_cast<const std::byte*>(nullptr), 1);
  CHECK_FAILS(invalid_argument, "is null", LaunchParameters(null, 0, 0, 0, 0));

  const LaunchParameters good({}, 0, 0, 0, 0);
  std::array tensors = good.tensors();
  const auto read = [](std::span<const TensorView> parts, const std::string& name) {
    return LaunchParameters(DatasetView{parts, name});
  };
  CHECK(read(tensors, good.name()).tiling_data().empty());
  CHECK_FAILS(invalid_argument, "stream id is missing", read(tensors, good.name() + "x"));
  CHECK_FAILS(malformed_message, "not 3", read(std::span(tensors).first(3), good.name()));
  const std::array negative{-5};
  tensors[3] = TensorView(negative, {});
  CHECK_FAILS(invalid_argument, "condition is -5", read(tensors, good.name()));
  tensors[1] = tensors[3];
  CHECK_FAILS(malformed_message, "is int32 of rank 0, not uint64", read(tensors, good.name()));
}

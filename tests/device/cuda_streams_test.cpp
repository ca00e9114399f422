// The order between ringfeed's copies and the application's kernels, which the stand-in runs as
// late as it may.
#include "device/drains.hpp"
#include "device/fresh_driver.hpp"

namespace {

// What a kernel on `stream` reads of the first dataset, which is dropped before five more pass.
Buffer read_late(std::size_t size, std::uintptr_t stream, std::optional<std::uintptr_t> recorded) {
  Drain drain("", open_device("cuda"));
  Sender sender(drain.handle());
  Buffer seen(size);
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    send_pattern(sender, size, seed);
    const DeviceTensor tensor = receive(drain)[0];
    REQUIRE(is_pattern(read_back(tensor), size, seed));
    if (seed != 0) continue;
    if (recorded) tensor.record_stream(*recorded);
    fake_cuda::launch_read(stream, seen.data(), tensor.data(), size);
  }
  fake_cuda::synchronize(stream);
  return seen;
}

}  // namespace

TEST_CASE_FIXTURE(FreshDriver, "a buffer is not refilled under a kernel on a recorded stream") {
  const std::uintptr_t stream = fake_cuda::make_stream();
  for (const std::size_t size : {mib, std::size_t{100}}) {
    CHECK_FALSE(is_pattern(read_late(size, stream, std::nullopt), size, 0));
    CHECK(is_pattern(read_late(size, stream, stream), size, 0));
    for (const std::uintptr_t by_default : {0U, 1U, 2U}) {
      CHECK(is_pattern(read_late(size, 1, by_default), size, 0));
    }
  }
}

TEST_CASE_FIXTURE(FreshDriver, "a stream from DLPack may be destroyed before its kernel has run") {
  for (const bool drain_goes_first : {false, true}) {
    std::optional<Drain> drain(std::in_place, "", open_device("cuda"));
    Sender sender(drain->handle());
    send_pattern(sender, mib, 1);
    DeviceDataset kept = receive(*drain);
    const std::uintptr_t stream = fake_cuda::make_stream();
    detail::record_passing_stream(kept[0], stream);
    Buffer seen(mib);
    fake_cuda::launch_read(stream, seen.data(), kept[0].data(), mib);
    fake_cuda::destroy_stream(stream);
    if (drain_goes_first) drain.reset();
    kept.clear();
    if (drain) send_pattern(sender, mib, 2);
    if (drain) CHECK(got(*drain, mib, 2));
    CHECK(is_pattern(seen, mib, 1));
  }
}

TEST_CASE_FIXTURE(FreshDriver, "a buffer is not freed under kernels on several streams") {
  std::optional<Drain> drain(std::in_place, "", open_device("cuda"));
  Sender sender(drain->handle());
  send_pattern(sender, mib, 1);
  DeviceDataset kept = receive(*drain);
  drain.reset();
  std::vector seen(2, Buffer(mib));
  for (Buffer& each : seen) {
    const std::uintptr_t stream = fake_cuda::make_stream();
    kept[0].record_stream(stream);
    fake_cuda::launch_read(stream, each.data(), kept[0].data(), mib);
  }
  std::jthread([&] { kept.clear(); }).join();
  for (const Buffer& each : seen) CHECK(is_pattern(each, mib, 1));
  CHECK(fake_cuda::tally().allocated_bytes == 0);
}

TEST_CASE_FIXTURE(FreshDriver, "a buffer dropped during a capture is set aside until that ends") {
  const std::uintptr_t stream = fake_cuda::make_stream();
  Drain drain("", open_device("cuda"), {}, {.device_memory = 2 * mib});
  Sender sender(drain.handle());
  const auto pass = [&] {
    send_pattern(sender, mib, 1);
    return DeviceTensor(receive(drain)[0]);
  };
  std::optional tensor = pass();
  const void* const captured = tensor->data();
  tensor->record_stream(stream);
  fake_cuda::set_stream_capturing(stream, true);
  tensor.reset();
  tensor = pass();
  CHECK(tensor->data() != captured);
  fake_cuda::set_stream_capturing(stream, false);
  CHECK(pass().data() == captured);
}

TEST_CASE_FIXTURE(FreshDriver, "a tensor knows its device, even if empty and after the drain") {
  std::optional<Drain> drain(std::in_place, "", open_device("cuda:1"));
  Sender sender(drain->handle());
  sender.send({bytes_view({}), TensorView(DType::string, {}, std::as_bytes(std::span("a", 1)))});
  const DeviceDataset dataset = receive(*drain);
  drain.reset();
  CHECK(dataset[0].device()->name() == "cuda:1");
  CHECK(dataset[0].dlpack_device() == DLPackDevice{2, 1});
  CHECK(dataset[0].data() == nullptr);
  CHECK(dataset[1].device() == nullptr);
  CHECK_FALSE(dataset[1].dlpack_device());
  for (const DeviceTensor& tensor : dataset) CHECK_NOTHROW(tensor.record_stream(1));
}

TEST_CASE_FIXTURE(FreshDriver, "drains on two GPUs share the registration of a block") {
  std::optional<Drain> first(std::in_place, "", open_device("cuda:0"),
                             ReceiverOptions{.receivers = 2});
  Drain second(first->handle(), open_device("cuda:1"));
  Sender sender(second.handle());
  send_pattern(sender, mib, 1);
  CHECK(got(*first, mib, 1));
  CHECK(got(second, mib, 1));
  CHECK(fake_cuda::tally().registrations == 1);
  first.reset();
  send_pattern(sender, mib, 2);
  CHECK(got(second, mib, 2));
  CHECK(fake_cuda::tally().pageable_copies == 0);
}

TEST_CASE_FIXTURE(FreshDriver, "pages that the application has pinned itself are no error") {
  fake_cuda::inject("cuMemHostRegister_v2", 712);
  Drain drain("", open_device("cuda"));
  Sender sender(drain.handle());
  send_pattern(sender, mib, 1);
  CHECK(got(drain, mib, 1));
}

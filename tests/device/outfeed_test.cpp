#include <ringfeed/outfeed.hpp>

#include "device/drains.hpp"
#include "device/fresh_driver.hpp"

namespace {

// A stand-in GPU's buffer, that a kernel has yet to fill with a pattern.
struct Prediction {
  explicit Prediction(std::size_t size) : bytes(pattern(size, 1)), buffer(device->allocate(size)) {
    fake_cuda::launch_write(stream, buffer, bytes.data(), size);
  }
  Prediction(const Prediction&) = delete;
  Prediction& operator=(const Prediction&) = delete;
  ~Prediction() {
    fake_cuda::synchronize(stream);
    device->free(buffer);
  }

  DeviceView view(std::size_t size) const {
    return {DType::uint8, {static_cast<std::int64_t>(size)}, buffer};
  }

  std::shared_ptr<Device> device = open_device("cuda");
  std::uintptr_t stream = fake_cuda::make_stream();
  Buffer bytes;
  void* buffer;
};

}  // namespace

TEST_CASE_FIXTURE(FreshDriver, "an outfeed waits for kernels, and reads by DMA into its blocks") {
  const Prediction prediction(mib);
  Receiver receiver("");
  Outfeed outfeed(receiver.handle(), prediction.device);
  outfeed.await_stream(prediction.stream);
  for (int step = 0; step < 10; ++step) {
    outfeed.send({prediction.view(mib)});
    CHECK(same(receive(receiver)[0].bytes(), prediction.bytes));
  }
  CHECK(fake_cuda::tally().pinned_bytes_read == 10 * mib);
  CHECK(fake_cuda::tally().registrations == 1);
  CHECK(receiver.stats().copied_bytes == 0);
  CHECK(fake_cuda::thread_is_untouched());
}

TEST_CASE_FIXTURE(FreshDriver, "an outfeed unpins the blocks that its lane has freed") {
  const std::string name = unique_name();
  Child writer([&] {
    Receiver receiver(name, {.senders = 1, .capacity = 4 * mib});
    while (status_of(receiver) == Status::ok) {
    }
  });
  const Prediction prediction(2 * mib);
  Outfeed outfeed(name, prediction.device);
  for (std::size_t size = 40 * kib; size < 2 * mib; size += size / 8) {
    outfeed.send({prediction.view(size)});
    REQUIRE(fake_cuda::tally().registered_bytes <= 4 * mib);
  }
  outfeed.finish();
  CHECK(writer.join() == 0);
}

TEST_CASE_FIXTURE(FreshDriver, "a driver fault among an outfeed's slices reaches the receiver") {
  const Prediction prediction(4 * mib);
  Receiver receiver("", {.senders = 1, .capacity = mib});
  Outfeed outfeed(receiver.handle(), prediction.device);
  fake_cuda::inject("cuMemcpyDtoHAsync_v2", 700, 2);
  CHECK_FAILS(device_failed, "(700)", outfeed.send({prediction.view(4 * mib)}));
  CHECK_FAILS(sender_aborted, "cuda:0 cannot read a tensor", status_of(receiver));
}

TEST_CASE_FIXTURE(FreshDriver, "what an outfeed cannot send is refused, and it goes on") {
  const Prediction prediction(8);
  Receiver receiver("", {.senders = 1, .depth = 1});
  CHECK_FAILS(invalid_argument, "needs a device", Outfeed(receiver.handle(), nullptr));
  CHECK_FAILS(invalid_argument, "no strings", DeviceView(DType::string, {}, prediction.buffer));
  CHECK_FAILS(invalid_argument, "not a dtype", DeviceView(DType{5}, {}, prediction.buffer));
  CHECK_FAILS(invalid_argument, "null buffer", DeviceView(DType::int8, {}, nullptr));

  Outfeed outfeed(receiver.handle(), prediction.device);
  Drain elsewhere("", open_device("cuda:1"));
  Sender sender(elsewhere.handle());
  send_number(sender, 1);
  CHECK_FAILS(invalid_argument, "is on cuda:1", outfeed.send({receive(elsewhere)[0]}));
  fake_cuda::set_stream_capturing(prediction.stream, true);
  CHECK_FAILS(invalid_argument, "capturing", outfeed.await_stream(prediction.stream));

  CHECK(outfeed.send({prediction.view(8)}, no_wait) == Status::ok);
  CHECK(outfeed.send({prediction.view(8)}, no_wait) == Status::full);
  CHECK(receive(receiver).sequence() == 0);
}

// Real kernels on what the drain delivers.
#include <numeric>

#include <ringfeed/outfeed.hpp>

#include "device/opencl_kernel.hpp"

namespace {

constexpr const char* scale_source = R"(
  kernel void scale(global const int* from, global const char* small, ulong offset, global int* to) {
    to[get_global_id(0)] = from[get_global_id(0)] * *(global const int*)(small + offset);
  })";

constexpr std::size_t elements = 64 * kib;

std::vector<std::int32_t> counting(std::int32_t step) {
  std::vector<std::int32_t> values(elements);
  std::generate(values.begin(), values.end(), [step, next = 0]() mutable { return next += step; });
  return values;
}

void on_signal(int /*signal*/) {}

}  // namespace

// First, as OpenCL starts only once.
TEST_CASE("starting OpenCL leaves the application's signal handlers alone") {
  std::signal(SIGINT, on_signal);
  opencl_or_skip();
  CHECK((std::signal(SIGINT, SIG_DFL) == &on_signal));
  CHECK((std::signal(SIGTERM, SIG_DFL) == SIG_DFL));
}

TEST_CASE("an OpenCL device that is a CPU comes after the host") {
  const auto device = opencl_or_skip();
  CHECK(device->context() == open_device("opencl:0")->context());
  CHECK(device->dlpack_device() == DLPackDevice{4, 0});
  cl_device_id id = nullptr;
  clGetContextInfo(static_cast<cl_context>(device->context()), CL_CONTEXT_DEVICES, sizeof(void*),
                   &id, nullptr);
  cl_device_type type = 0;
  REQUIRE(clGetDeviceInfo(id, CL_DEVICE_TYPE, sizeof type, &type, nullptr) == CL_SUCCESS);
  const std::vector<std::string> names = list_devices();
  CHECK((std::ranges::find(names, "host") < std::ranges::find(names, "opencl:0")) ==
        ((type & CL_DEVICE_TYPE_CPU) != 0));
  CHECK(open_device("auto")->name() == names.front());
}

TEST_CASE("a kernel that runs late still reads its batch, and an outfeed carries its result") {
  const auto device = opencl_or_skip();
  Kernels kernels(*device, scale_source);
  Drain drain("", device);
  Sender sender(drain.handle());
  const auto send = [&](std::int32_t step) {
    const std::vector<std::int32_t> values = counting(step);
    const std::array factor{3};
    sender.send({TensorView(values), TensorView(factor), TensorView(factor)});
  };
  void* const result = device->allocate(elements * sizeof(std::int32_t));

  kernels.hold();
  send(1);
  DeviceDataset batch = receive(drain);
  for (const DeviceTensor& tensor : batch) tensor.record_stream(kernels.stream());
  kernels.launch("scale", elements / 64, 64, batch[0].buffer(), batch[2].buffer(),
                 batch[2].offset(), result);
  batch.clear();
  send(2);
  CHECK(status_of(drain, 100ms) == Status::empty);  // It needs those buffers.
  kernels.release();

  Receiver receiver("");
  Outfeed outfeed(receiver.handle(), device);
  outfeed.await_stream(kernels.stream());
  outfeed.send({DeviceView(DType::int32, {elements}, result)});
  CHECK(std::ranges::equal(receive(receiver)[0].as<std::int32_t>(), counting(3)));
  CHECK(receive(drain)[0].to_vector<std::int32_t>() == counting(2));
  device->free(result);
}

TEST_CASE("a queue from DLPack is kept for as long as its tensor") {
  const auto device = opencl_or_skip();
  Kernels kernels(*device, scale_source);
  const auto references = [queue = std::bit_cast<cl_command_queue>(kernels.stream())] {
    cl_uint count = 0;
    clGetCommandQueueInfo(queue, CL_QUEUE_REFERENCE_COUNT, sizeof count, &count, nullptr);
    return count;
  };
  const cl_uint before = references();
  {
    Drain drain("", device);
    Sender sender(drain.handle());
    send_pattern(sender, mib, 1);
    const DeviceDataset batch = receive(drain);
    for (int times = 0; times < 2; ++times)
      detail::record_passing_stream(batch[0], kernels.stream());
    CHECK(references() == before + 1);
  }
  // The marker has a reference too, until the driver has finished with it.
  for (int tries = 0; tries < 5000 && references() != before; ++tries)
    std::this_thread::sleep_for(1ms);
  CHECK(references() == before);
}

TEST_CASE("a buffer that OpenCL cannot give is no failure of the device") {
  const auto device = opencl_or_skip();
  CHECK_FAILS(out_of_device_memory, "opencl:0 has no memory", device->allocate(mib * mib * kib));
  device->free(device->allocate(mib));
}

TEST_CASE("a forked child leaves OpenCL alone") {
  Drain drain("", opencl_or_skip());
  Sender sender(drain.handle());
  send_pattern(sender, mib, 1);
  DeviceDataset kept = receive(drain);
  usleep(20'000);  // A sanitizer's allocator must not be in use at the fork.
  CHECK(Child([&] {
          expect(fails(Errc::invalid_argument, "fork", [&] { return read_back(kept[0]); }), "read");
          expect(fails(Errc::no_device, "forked", [] { return open_device("opencl"); }), "open");
          kept.clear();
        }).join() == 0);
  CHECK(is_pattern(read_back(kept[0]), mib, 1));
}

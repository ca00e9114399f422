#include <ringfeed/launch_parameters.hpp>

#include "device/opencl_kernel.hpp"

TEST_CASE("launch parameters from another process size and steer an OpenCL launch") {
  struct Tiling {
    std::int32_t tile;  // Elements for each work group.
    std::int32_t operand;
  };
  const std::string name = unique_name();
  Child tiler([&] {
    Sender sender(name);
    const std::vector<std::int32_t> sevens(16 * kib, 7);
    const auto send = [&](Tiling tiling, std::uint32_t groups, std::int32_t condition) {
      LaunchParameters(std::as_bytes(std::span(&tiling, 1)), 0, groups, condition, 0).send(sender);
      sender.send({TensorView(sevens)});
    };
    send({.tile = 100, .operand = 1}, 3, 0);
    send({.tile = 1000, .operand = 2}, 5, 1);
    sender.finish();
  });

  const auto device = opencl_or_skip();
  Kernels kernels(*device, R"(
    #define TILE(i) for (int i = get_group_id(0) * tile; i < (get_group_id(0) + 1) * tile; ++i)
    kernel void add(global int* values, int tile, int operand) { TILE(i) values[i] += operand; }
    kernel void times(global int* values, int tile, int operand) { TILE(i) values[i] *= operand; })");
  Drain drain(name, device, {.senders = 1});
  for (const auto& expected : {std::pair{300, 8}, std::pair{5000, 14}}) {
    const DeviceDataset parameters = receive(drain);
    const LaunchParameters launch(parameters);
    Tiling tiling{};
    std::memcpy(&tiling, launch.tiling_data().data(), sizeof tiling);
    const DeviceDataset batch = receive(drain);
    kernels.launch(launch.condition() == 0 ? "add" : "times", launch.block_dim(), 1,
                   batch[0].buffer(), tiling.tile, tiling.operand);
    REQUIRE(clFinish(std::bit_cast<cl_command_queue>(kernels.stream())) == CL_SUCCESS);

    std::vector<std::int32_t> values(16 * kib, 7);
    std::fill_n(values.begin(), expected.first, expected.second);
    CHECK(batch[0].to_vector<std::int32_t>() == values);
  }
  CHECK(drain.stats().device_copies == 2);
  CHECK(tiler.join() == 0);
}

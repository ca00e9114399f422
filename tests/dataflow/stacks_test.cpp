#include <ringfeed/stacks.hpp>

#include "device/drains.hpp"

TEST_CASE("a stack gives back host and device tensors, newest first, in their own memory") {
  Receiver receiver("", {.receivers = 2});
  Drain drain(receiver.handle(), open_device("host"));
  Sender sender(receiver.handle());
  const std::vector<float> values(6, 0.5F);
  sender.send({TensorView(values, {2, 3})});

  Stacks stacks;
  stacks.declare(7);
  const void* const on_host = std::get<Tensor>(stacks.push(7, receive(receiver)[0])).bytes().data();
  const void* const on_device = std::get<DeviceTensor>(stacks.push(7, receive(drain)[0])).data();
  send_pattern(sender, 24, 1);  // It would take their memory, if that were free.
  receive(receiver);
  receive(drain);

  const auto newest = std::get<DeviceTensor>(stacks.pop(7));
  CHECK(newest.data() == on_device);
  CHECK(newest.to_vector<float>() == values);
  const auto oldest = std::get<Tensor>(stacks.pop(7));
  CHECK(oldest.bytes().data() == on_host);
  CHECK(oldest.shape() == Shape{2, 3});
  CHECK(std::ranges::equal(oldest.as<float>(), values));
  CHECK_FAILS(invalid_argument, "stack 7 is empty", stacks.pop(7));
}

TEST_CASE("a stack's limit is fixed when it is declared, or given when it is opened") {
  Stacks<int> stacks;
  stacks.declare(1, 1);
  stacks.push(1, 10);
  CHECK_FAILS(too_large, "limit of 1", stacks.push(1, 11));
  CHECK_FAILS(invalid_argument, "declared with a limit of 1", stacks.open(1, 2));

  stacks.declare(2);
  for (const int value : {1, 2, 3}) stacks.push(2, value);
  CHECK(stacks.open(2, 2) == 2);
  CHECK_FAILS(too_large, "limit of 2", stacks.push(2, 4));
  stacks.open(2, -1);
  stacks.push(2, 4);
  stacks.declare(2);
  CHECK(stacks.size(2) == 4);
}

TEST_CASE("closing and clearing let go of the tensors, and only closing refuses more") {
  Stacks<std::shared_ptr<int>> stacks;
  const auto tensor = std::make_shared<int>();
  for (const std::int64_t handle : {1, 2}) {
    stacks.declare(handle, 1);
    stacks.push(handle, tensor);
  }
  stacks.close(1);
  stacks.close(1);
  CHECK(tensor.use_count() == 2);
  stacks.clear();
  CHECK(tensor.use_count() == 1);
  CHECK_FAILS(invalid_argument, "stack 1 is closed", stacks.push(1, tensor));
  CHECK_FAILS(invalid_argument, "stack 1 is closed", stacks.pop(1));
  stacks.push(stacks.open(1), tensor);
  stacks.push(2, tensor);
  CHECK_FAILS(too_large, "limit of 1", stacks.push(2, tensor));

  CHECK_FAILS(invalid_argument, "no stack 3", stacks.open(3));
  CHECK_FAILS(invalid_argument, "no stack 3", stacks.push(3, tensor));
  CHECK_FAILS(invalid_argument, "no stack 3", stacks.pop(3));
  CHECK_FAILS(invalid_argument, "no stack 3", stacks.close(3));
}

TEST_CASE("threads can share a stack") {
  Stacks<int> stacks;
  stacks.declare(0);
  std::atomic<int> sum = 0;
  const auto work = [&] {
    for (int value = 1; value <= 10'000; ++value) {
      stacks.push(0, value);
      sum += stacks.pop(0);
    }
  };
  std::array{std::jthread(work), std::jthread(work)}[0].join();
  CHECK(sum == 10'000 * 10'001);
}

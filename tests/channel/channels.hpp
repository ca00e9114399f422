#pragma once

#include <ringfeed/receiver.hpp>
#include <ringfeed/sender.hpp>

#include "support/testing.hpp"

namespace test {

inline TensorView bytes_view(std::span<const std::byte> bytes) {
  return {DType::uint8, {static_cast<std::int64_t>(bytes.size())}, bytes};
}

inline TensorSpec bytes_spec(std::size_t size) {
  return {DType::uint8, {static_cast<std::int64_t>(size)}};
}

/// Sends a dataset of one tensor that is pattern(size, seed).
inline void send_pattern(Sender& sender, std::size_t size, std::uint64_t seed) {
  const Buffer bytes = pattern(size, seed);
  expect(sender.send({bytes_view(bytes)}, patience) == Status::ok, "the lane has room");
}

inline void send_number(Sender& sender, std::int64_t number) {
  expect(sender.send({TensorView(std::span(&number, 1))}, patience) == Status::ok, "it has room");
}

inline Dataset receive(Receiver& receiver) {
  Dataset dataset;
  expect(receiver.receive(dataset, patience) == Status::ok, "a dataset arrives");
  return dataset;
}

inline std::int64_t receive_number(Receiver& receiver) {
  return receive(receiver)[0].as<std::int64_t>()[0];
}

inline Status status_of(Receiver& receiver, Timeout timeout = patience) {
  Dataset dataset;
  return receiver.receive(dataset, timeout);
}

/// Sends these numbers in a process that is then killed.
inline void send_and_die(const std::string& handle, std::uint32_t lane,
                         const std::vector<std::int64_t>& numbers) {
  const int status = Child([&] {
                       Sender sender(handle, {.lane = lane});
                       for (const std::int64_t number : numbers) send_number(sender, number);
                       raise(SIGKILL);
                     }).join();
  expect(status == -SIGKILL, "the sender was killed");
}

inline void send_and_finish(const std::string& handle, const SenderOptions& options,
                            const std::vector<std::int64_t>& numbers) {
  Sender sender(handle, options);
  for (const std::int64_t number : numbers) send_number(sender, number);
  sender.finish();
}

}  // namespace test

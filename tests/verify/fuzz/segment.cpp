// The input is a script for a sender that sends, and changes any part of its segment. A change may
// be made between the receiver's calls, or inside one, at any of the receiver's loads.
#include <fuzzer/FuzzedDataProvider.h>

#include <array>
#include <cstring>

#include <ringfeed/receiver.hpp>
#include <ringfeed/sender.hpp>

#include "address.hpp"
#include "loads.hpp"
#include "reading.hpp"

namespace {

using namespace fuzz;
using namespace std::chrono_literals;
using detail::kib;

struct Change {
  std::byte* place = nullptr;
  std::uint64_t value = 0;
  std::size_t size = 0;

  void make() const { std::memcpy(place, &value, size); }
};

Change pending;

class Script {
 public:
  Script(const std::uint8_t* data, std::size_t size) : input_(data, size) {}

  void run() {
    for (int step = 0; step < 64 && input_.remaining_bytes() != 0; ++step) {
      switch (input_.ConsumeIntegralInRange(0, 6)) {
        case 0:
        case 1: as_sender([&] { send(); }); break;
        case 2: as_sender([&] { end_or_join(); }); break;
        case 3: choose_change().make(); break;
        case 4:
          pending = choose_change();
          receive(input_.ConsumeIntegralInRange(1U, 1500U));
          break;
        default: receive(0);
      }
    }
    for (int count = 0; count < 4; ++count) receive(0);
    for (const Dataset& dataset : kept_) read_all(dataset);
  }

 private:
  // A sender may fail in a segment that it has damaged, but it too must stay in bounds.
  template <class Action>
  static void as_sender(Action action) {
    try {
      action();
    } catch (const Error&) {
    }
  }

  void send() {
    static const std::vector<std::uint8_t> bytes(80 * kib);
    static const auto strings = pack_strings(std::array<std::string_view, 2>{"a", "bc"});
    const std::size_t size = input_.PickValueInArray({0UL, 100UL, 20 * kib, 32 * kib, 40 * kib});
    const TensorView first(std::span(bytes.data(), size));
    const TensorView second(std::span(bytes.data(), input_.ConsumeBool() ? 14 * kib : 8));
    const TensorView text(DType::string, {2}, strings);
    // Shapes that repeat, with no text, take the short cuts.
    const int repeats = input_.PickValueInArray({1, 1, 4});
    for (int count = 0; sender_ && count < repeats; ++count) {
      static_cast<void>(sender_->send(
          {{"a", first}, {"b", second}, {"c", second}, {"key", repeats == 1 ? text : second}},
          1ns));
    }
  }

  void end_or_join() {
    if (!sender_) {
      sender_.emplace(receiver_.handle(), SenderOptions{.timeout = no_wait});
    } else if (input_.ConsumeBool()) {
      static_cast<void>(sender_->finish(no_wait));
    } else {
      sender_.reset();
    }
  }

  Change choose_change() {
    const auto region = [](auto* first, std::size_t count) {
      return std::as_writable_bytes(std::span(first, count));
    };
    detail::Header& header = segment_->header();
    const std::span<std::byte> target = input_.PickValueInArray(
        {region(lane_.slots, 16), region(lane_.blocks, 4), region(lane_.ring, 2 * kib),
         region(lane_.ring, lane_.ring_mask + 1), region(lane_.control, 1).first(192),
         region(&header, 1).first(640), region(lane_.sender_bell, 1).first(16)});
    const std::size_t size = input_.PickValueInArray({1UL, 2UL, 4UL, 8UL});
    const std::size_t index = input_.ConsumeIntegralInRange(0UL, target.size() / size - 1);
    const std::uint64_t value = input_.ConsumeBool() ? input_.ConsumeIntegral<std::uint8_t>()
                                                     : input_.ConsumeIntegral<std::uint64_t>();
    return {&target[index * size], value, size};
  }

  void receive(unsigned change_after_loads) {
    const int call = input_.ConsumeIntegralInRange(0, 15);
    before_load(change_after_loads, [] { pending.make(); });
    try {
      if (call == 15) receiver_.clear();
      if (call == 14) receiver_.size();
      static_cast<void>(receiver_.receive(dataset_, no_wait));
    } catch (const Error&) {
    }
    before_load(0, nullptr);
    read_all(dataset_);
    if (call % 2 != 0) kept_.push_back(dataset_);
  }

  static void read_all(const Dataset& dataset) {
    for (const Tensor& tensor : dataset) read(tensor);
    if (dataset.structure()) read(*dataset.structure(), dataset.size());
  }

  FuzzedDataProvider input_;
  Receiver receiver_{"", {.senders = 1, .capacity = 128 * kib, .max_dataset = 1024 * kib}};
  std::optional<Sender> sender_{receiver_.handle()};
  detail::Address address_{receiver_.handle()};
  std::shared_ptr<detail::Segment> segment_ = address_.open(address_.find());
  detail::Lane lane_ = segment_->map_lane(0, detail::Pages::expect);
  Dataset dataset_;
  std::vector<Dataset> kept_;
};

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  Script(data, size).run();
  return 0;
}

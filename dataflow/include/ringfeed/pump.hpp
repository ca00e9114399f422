// Feeds the elements of a source to the channels of several devices.
//
//     std::vector<std::vector<float>> elements(100, std::vector<float>(8));
//     Pump("train", {0, 1}).run(elements);
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <vector>

#include <ringfeed/dataset.hpp>
#include <ringfeed/sender.hpp>

namespace ringfeed {

/// The channel that a pump for `name` feeds on one device, like "train.0". Its receiver creates it.
std::string device_channel(std::string_view name, std::uint32_t device);

/// Opens `name` on every one of `devices`, or throws. This process's pumps for that name then
/// borrow those channels, which outlast them. Thread-safe.
void register_channel(std::string_view name, const std::vector<std::uint32_t>& devices = {},
                      const SenderOptions& options = {});
/// Closes them, and makes a run that is using them throw Stopped. False if there were none.
bool unregister_channel(std::string_view name);

/// The elements that a pump reads, and how far it has read.
class PumpSource {
 public:
  using Send = std::function<void(const detail::ViewContents&)>;

  /// `next` calls its argument with one element and returns true, or returns false at the end.
  explicit PumpSource(std::function<bool(const Send&)> next) : next_(std::move(next)) {}

  /// An lvalue is borrowed. Each element is what Sender::send() takes, a received Dataset, one
  /// tensor (a TensorView, or a vector of numbers), or a range of such tensors.
  template <std::ranges::input_range Range>
  PumpSource(Range&& range)  // NOLINT(bugprone-forwarding-reference-overload)
      : next_([cursor = std::make_shared<Cursor<Range>>(std::forward<Range>(range))](
                  const Send& send) { return cursor->next(send); }) {}

 private:
  friend class Pump;

  template <class Range>
  struct Cursor {
    explicit Cursor(Range&& elements) : range(std::forward<Range>(elements)) {}

    // Stepping may read, so it waits until the next element is wanted.
    bool next(const Send& send) {
      if (!position) {
        position.emplace(std::ranges::begin(range));
      } else if (*position != std::ranges::end(range)) {
        ++*position;
      }
      if (*position == std::ranges::end(range)) return false;
      send_element(**position, send);
      return true;
    }

    Range range;
    std::optional<std::ranges::iterator_t<Range>> position;
  };

  template <class Value>
  static void send_element(const Value& element, const Send& send) {
    if constexpr (std::convertible_to<const Value&, detail::ViewContents>) {
      send(element);
    } else if constexpr (std::constructible_from<TensorView, const Value&>) {
      send({TensorView(element)});
    } else {
      std::vector<TensorView> tensors;
      tensors.reserve(std::size(element));
      for (const auto& tensor : element) tensors.emplace_back(tensor);
      DatasetView dataset{tensors};
      if constexpr (std::same_as<Value, Dataset>) {
        dataset.name = element.name();
        if (element.structure()) dataset.structure = element.structure()->encoded();
      }
      send(dataset);
    }
  }

  std::function<bool(const Send&)> next_;
};

/// Sends each element of a source, as one dataset, to a channel on each of several devices.
class Pump {
 public:
  /// It feeds device_channel(name, id) for each id or, with no devices, the channel `name` itself.
  /// The first run borrows what is registered under that name, or else opens its own.
  explicit Pump(std::string_view name, const std::vector<std::uint32_t>& devices = {},
                const SenderOptions& options = {});
  Pump(Pump&& other) noexcept;
  Pump& operator=(Pump&& other) noexcept;
  ~Pump();

  /// Sends `count` elements and returns `ok`, having read no further. If the source runs out first,
  /// as it does with a count of 0, it ends every device's epoch and returns `end`.
  ///
  /// An error of the source or of a send aborts every device with its message, and is thrown on.
  Status run(PumpSource& source, std::int64_t count = 0);
  Status run(PumpSource&& source) { return run(source); }

  /// Makes the run, waiting or later, throw Stopped, and closes the channels unless they are
  /// borrowed. It may be called from any thread.
  void cancel() noexcept;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ringfeed

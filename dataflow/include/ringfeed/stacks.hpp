// Stacks that keep tensors between the steps of a graph, as for a loop's backward pass.
//
//     Stacks<Tensor> stacks;
//     stacks.declare(7);
//     stacks.push(7, batch[0]);
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include <ringfeed/dataset.hpp>
#include <ringfeed/device_tensor.hpp>

namespace ringfeed {

namespace detail {
enum class StackFault { unknown, closed, empty, full, fixed_limit };
[[noreturn]] void refuse_stack(StackFault fault, std::int64_t handle, std::int64_t limit = 0);
}  // namespace detail

/// Last-in first-out stacks of tensors, each known by a handle. Thread-safe, and no call waits.
///
/// A T shares its memory with its copies, so no bytes move. A limit of zero or less means none.
/// A full stack throws Errc::too_large, and any other misuse Errc::invalid_argument.
template <class T = std::variant<Tensor, DeviceTensor>>
class Stacks {
 public:
  /// Makes an open stack, unless there is one. A limit that is given here is fixed.
  void declare(std::int64_t handle, std::optional<std::int64_t> limit = std::nullopt) {
    const std::lock_guard lock(mutex_);
    Stack& stack = stacks_[handle];
    if (!limit) return;
    set_limit(stack, handle, *limit);
    stack.fixed = true;
  }

  /// Opens it again, without emptying it, and returns the handle. With no limit it keeps its own.
  std::int64_t open(std::int64_t handle, std::optional<std::int64_t> limit = std::nullopt) {
    const std::lock_guard lock(mutex_);
    Stack& stack = find(*this, handle);
    if (limit) set_limit(stack, handle, *limit);
    stack.open = true;
    return handle;
  }

  /// Keeps `tensor`, and returns a copy.
  T push(std::int64_t handle, T tensor) {
    const std::lock_guard lock(mutex_);
    Stack& stack = find_open(handle);
    if (stack.limit > 0 && std::ssize(stack.tensors) >= stack.limit) {
      detail::refuse_stack(Fault::full, handle, stack.limit);
    }
    stack.tensors.push_back(tensor);
    return tensor;
  }

  /// Removes the newest, and returns it.
  T pop(std::int64_t handle) {
    const std::lock_guard lock(mutex_);
    std::vector<T>& tensors = find_open(handle).tensors;
    if (tensors.empty()) detail::refuse_stack(Fault::empty, handle);
    T newest = std::move(tensors.back());
    tensors.pop_back();
    return newest;
  }

  /// Empties and closes it. Doing so again is no error.
  void close(std::int64_t handle) {
    std::vector<T> dropped;  // After the lock, as freeing device memory may wait.
    const std::lock_guard lock(mutex_);
    Stack& stack = find(*this, handle);
    stack.open = false;
    dropped.swap(stack.tensors);
  }

  /// Empties every stack. Each keeps its limit, and stays open or closed.
  void clear() {
    std::vector<std::vector<T>> dropped;
    const std::lock_guard lock(mutex_);
    for (auto& each : stacks_) dropped.emplace_back().swap(each.second.tensors);
  }

  std::size_t size(std::int64_t handle) const {
    const std::lock_guard lock(mutex_);
    return find(*this, handle).tensors.size();
  }

 private:
  using Fault = detail::StackFault;

  struct Stack {
    std::vector<T> tensors;
    std::int64_t limit = 0;
    bool fixed = false;
    bool open = true;
  };

  template <class Self>
  static auto& find(Self& self, std::int64_t handle) {
    const auto found = self.stacks_.find(handle);
    if (found == self.stacks_.end()) detail::refuse_stack(Fault::unknown, handle);
    return found->second;
  }

  Stack& find_open(std::int64_t handle) {
    Stack& stack = find(*this, handle);
    if (!stack.open) detail::refuse_stack(Fault::closed, handle);
    return stack;
  }

  static void set_limit(Stack& stack, std::int64_t handle, std::int64_t limit) {
    if (limit < 0) limit = 0;
    if (stack.fixed && limit != stack.limit) {
      detail::refuse_stack(Fault::fixed_limit, handle, stack.limit);
    }
    stack.limit = limit;
  }

  mutable std::mutex mutex_;
  std::map<std::int64_t, Stack> stacks_;
};

}  // namespace ringfeed

// The functions on channels.
#include <bit>
#include <map>
#include <memory>

#include "boundary.hpp"
#include "fork.hpp"
#include "messages.hpp"

namespace ringfeed::detail::acltdt {
namespace {

constexpr std::string_view receive_prefix = "TF_RECEIVE_";
constexpr std::size_t longest_name = 127;

enum class Mode { with_capacity, plain_sending, plain_receiving };

struct Channel {
  Channel(Mode how, std::uint32_t device, std::string_view name, std::uint32_t capacity)
      : mode(how), queue(device, name, capacity) {}

  Mode mode;
  Queue queue;
};

/// A handle is a number that is never used again, and a call keeps its channel alive. So one
/// thread may destroy a handle while another is in a call on it, or is about to make one.
class Handles {
 public:
  // Never destroyed, as a thread may be in a call while the process exits.
  static Handles& all() {
    static Handles& only = *new Handles;
    return only;
  }

  acltdtChannelHandle* add(const std::shared_ptr<Channel>& channel) {
    const auto lock = lock_process_tables();
    auto* const handle = std::bit_cast<acltdtChannelHandle*>(++last_number_);
    channels_[handle] = channel;
    return handle;
  }

  std::shared_ptr<Channel> find(const acltdtChannelHandle* handle) {
    const auto lock = lock_process_tables();
    return live(handle)->second;
  }

  std::shared_ptr<Channel> remove(const acltdtChannelHandle* handle) {
    const auto lock = lock_process_tables();
    return std::move(channels_.extract(live(handle)).mapped());
  }

  /// A process that exits with handles open leaves no file behind.
  void leave_all() noexcept {
    auto lock = lock_process_tables();
    const Map channels = std::exchange(channels_, {});
    lock.unlock();
    for (const auto& each : channels) each.second->queue.leave();
  }

 private:
  using Map = std::map<const acltdtChannelHandle*, std::shared_ptr<Channel>>;

  Map::iterator live(const acltdtChannelHandle* handle) {
    const auto found = channels_.find(handle);
    if (found == channels_.end()) fail(Errc::invalid_argument, "the handle is null or destroyed");
    return found;
  }

  Map channels_;
  std::uintptr_t last_number_ = 0;
};

// After the application's own destructors and atexit functions, which may still use a handle.
[[gnu::destructor]] void leave_at_exit() { Handles::all().leave_all(); }

Timeout timeout_for(const Channel& channel, std::int32_t milliseconds) {
  if (milliseconds == -1) return forever;
  if (channel.mode != Mode::with_capacity) {
    fail(Errc::invalid_argument, "a plain handle's timeout must be -1; open one with a capacity");
  }
  if (milliseconds < 0) {
    fail(Errc::invalid_argument, "the timeout is {}; give milliseconds, or -1", milliseconds);
  }
  return std::chrono::milliseconds(milliseconds);
}

aclError refuse_plain() {
  return refuse(ACL_ERROR_FEATURE_UNSUPPORTED, "the handle is plain; open one with a capacity");
}

}  // namespace
}  // namespace ringfeed::detail::acltdt

using ringfeed::Errc;
using ringfeed::detail::fail;
using namespace ringfeed::detail::acltdt;

acltdtChannelHandle* acltdtCreateChannel(uint32_t device, const char* name) {
  return guarded([&] {
    std::string_view channel = &not_null(name, "name");
    const bool receives = channel.starts_with(receive_prefix);
    if (receives) channel.remove_prefix(receive_prefix.size());
    return Handles::all().add(std::make_shared<Channel>(
        receives ? Mode::plain_receiving : Mode::plain_sending, device, channel, 0U));
  });
}

acltdtChannelHandle* acltdtCreateChannelWithCapacity(uint32_t device, const char* name,
                                                     size_t capacity) {
  return guarded([&] {
    const std::string_view channel = &not_null(name, "name");
    if (capacity < 2 || capacity > max_capacity) {
      fail(Errc::invalid_argument, "the capacity is {}; make it 2 to {}", capacity, max_capacity);
    }
    if (channel.size() > longest_name) {
      fail(Errc::invalid_argument, "the name has {} bytes; give it {} at most", channel.size(),
           longest_name);
    }
    return Handles::all().add(std::make_shared<Channel>(Mode::with_capacity, device, channel,
                                                        static_cast<std::uint32_t>(capacity)));
  });
}

aclError acltdtSendTensor(const acltdtChannelHandle* handle, const acltdtDataset* dataset,
                          int32_t timeout) {
  return guarded([&]() -> aclError {
    const auto channel = Handles::all().find(handle);
    if (send_dataset(channel->queue, not_null(dataset, "dataset"),
                     timeout_for(*channel, timeout))) {
      return ACL_SUCCESS;
    }
    return refuse(ACL_ERROR_RT_QUEUE_FULL, "the channel stayed full; send again");
  });
}

aclError acltdtReceiveTensor(const acltdtChannelHandle* handle, acltdtDataset* dataset,
                             int32_t timeout) {
  return guarded([&]() -> aclError {
    const auto channel = Handles::all().find(handle);
    if (!not_null(dataset, "dataset").added.empty()) {
      fail(Errc::invalid_argument, "the dataset holds added items; receive into another");
    }
    if (channel->mode == Mode::plain_sending) {
      fail(Errc::invalid_argument, "a plain handle receives only if its name starts with {}",
           receive_prefix);
    }
    if (channel->mode == Mode::plain_receiving && dataset->size() != 0) {
      fail(Errc::invalid_argument, "a plain handle receives only into an empty dataset");
    }
    if (receive_dataset(channel->queue, *dataset, timeout_for(*channel, timeout))) {
      return ACL_SUCCESS;
    }
    return refuse(ACL_ERROR_RT_QUEUE_EMPTY, "the channel stayed empty; receive again");
  });
}

aclError acltdtQueryChannelSize(const acltdtChannelHandle* handle, size_t* size) {
  return guarded([&]() -> aclError {
    const auto channel = Handles::all().find(handle);
    not_null(size, "size");
    if (channel->mode != Mode::with_capacity) return refuse_plain();
    *size = channel->queue.size();
    return ACL_SUCCESS;
  });
}

aclError acltdtCleanChannel(acltdtChannelHandle* handle) {
  return guarded([&]() -> aclError {
    const auto channel = Handles::all().find(handle);
    if (channel->mode != Mode::with_capacity) return refuse_plain();
    channel->queue.clear();
    return ACL_SUCCESS;
  });
}

aclError acltdtStopChannel(acltdtChannelHandle* handle) {
  return guarded([&]() -> aclError {
    Handles::all().find(handle)->queue.stop();
    return ACL_SUCCESS;
  });
}

aclError acltdtDestroyChannel(acltdtChannelHandle* handle) {
  return guarded([&]() -> aclError {
    const auto channel = Handles::all().remove(handle);
    channel->queue.stop();
    channel->queue.leave();
    return ACL_SUCCESS;
  });
}

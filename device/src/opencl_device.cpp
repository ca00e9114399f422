#include <array>
#include <bit>
#include <map>
#include <mutex>

#include <boost/circular_buffer.hpp>

#include "back_ends.hpp"
#include "bytes.hpp"
#include "fail.hpp"
#include "opencl_runtime.hpp"
#include "text.hpp"

namespace ringfeed::detail {
namespace opencl {
namespace {

struct Release {
  const Runtime* runtime = nullptr;

  void operator()(Context context) const { release(runtime->api.context_release, context); }
  void operator()(Queue queue) const { release(runtime->api.queue_release, queue); }
  void operator()(Memory buffer) const { release(runtime->api.buffer_release, buffer); }
  void operator()(Event event) const { release(runtime->api.event_release, event); }

  template <class Handle>
  void release(Int (*function)(Handle), Handle handle) const {
    if (!runtime->origin.inherited()) function(handle);
  }
};

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Release>;

/// One device in a context of its own.
class Session {
 public:
  Session(const Runtime& runtime, int ordinal)
      : runtime_(runtime),
        found_(runtime.devices[static_cast<std::size_t>(ordinal)]),
        name_(format("opencl:{}", ordinal)) {
    const std::array<std::intptr_t, 3> properties{context_platform,
                                                  std::bit_cast<std::intptr_t>(found_.platform), 0};
    Int result = success;
    context_ = own(api().context_create(properties.data(), 1, &id(), nullptr, nullptr, &result));
    check(result, "make a context");
  }

  const Api& api() const {
    runtime_.origin.require("OpenCL device");
    return runtime_.api;
  }
  const DeviceId& id() const { return found_.id; }
  Context context() const { return context_.get(); }
  const std::string& name() const { return name_; }

  template <class Handle>
  Owned<Handle> own(Handle handle) const {
    return {handle, Release{&runtime_}};
  }

  Owned<Queue> make_queue() const {
    Int result = success;
    Owned<Queue> queue = own(api().queue_create(context(), id(), 0, &result));
    check(result, "make a queue");
    return queue;
  }

  /// Throws Errc::device_failed unless `result` is success. `action` is like "start a copy".
  void check(Int result, const char* action) const {
    if (result == success) return;
    fail(Errc::device_failed,
         "{} cannot {}: OpenCL error {}. Any kernel in this context may be the cause; check the "
         "driver with clinfo and restart the process",
         name_, action, result);
  }

 private:
  const Runtime& runtime_;
  Runtime::Found found_;
  std::string name_;
  Owned<Context> context_;
};

class Marker final : public Fence {
 public:
  explicit Marker(const Session& session) : session_(session) {}

  Event event() const { return event_.get(); }

  void outlast(std::uintptr_t stream) override {
    auto* const queue = std::bit_cast<Queue>(stream);
    session_.check(session_.api().queue_retain(queue), "keep the application's queue");
    kept_ = session_.own(queue);
  }

  bool place(std::uintptr_t stream) override {
    auto* const queue = std::bit_cast<Queue>(stream);
    Event marker = nullptr;
    session_.check(session_.api().marker(queue, 0, nullptr, &marker),
                   "mark the application's queue");
    event_ = session_.own(marker);
    // Another queue may wait for an event only once that has been flushed.
    session_.check(session_.api().flush(queue), "flush the application's queue");
    kept_.reset();
    return true;
  }

  void wait() override {
    Event marker = event();
    session_.check(session_.api().event_wait(1, &marker), "wait for the application's queue");
  }

 private:
  const Session& session_;
  Owned<Event> event_;
  Owned<Queue> kept_;
};

class WriteQueue final : public CopyQueue, boost::noncopyable {
 public:
  WriteQueue(const Session& session, std::size_t depth)
      : session_(session), api_(session.api()), queue_(session.make_queue()), events_(depth) {}
  ~WriteQueue() override { api_.finish(queue_.get()); }

  void start(void* buffer, std::size_t offset, Bytes source) override {
    Event event = nullptr;
    session_.check(api_.write(queue_.get(), static_cast<Memory>(buffer), /*blocking=*/0, offset,
                              source.size(), source.data(), 0, nullptr, &event),
                   "start a copy");
    events_.push_back(session_.own(event));
    session_.check(api_.flush(queue_.get()), "start a copy");
  }

  bool finish_oldest(bool wait) override {
    Event event = events_.front().get();
    if (!wait) {
      Int status = complete;
      session_.check(api_.event_info(event, event_status, sizeof status, &status, nullptr),
                     "examine a copy");
      if (status > complete) return false;
    }
    // Only a wait makes the bytes visible to other queues. It also reports a copy that failed.
    session_.check(api_.event_wait(1, &event), "finish a copy");
    events_.pop_front();
    return true;
  }

  void await(Fence& fence) override {
    Event marker = static_cast<Marker&>(fence).event();
    session_.check(api_.barrier(queue_.get(), 1, &marker, nullptr),
                   "wait for the application's queue");
  }

 private:
  const Session& session_;
  const Api& api_;
  Owned<Queue> queue_;
  boost::circular_buffer<Owned<Event>> events_;
};

class OpenClDevice final : public Device {
 public:
  OpenClDevice(const Runtime& runtime, int ordinal)
      : ordinal_(ordinal), session_(runtime, ordinal), queue_(session_.make_queue()) {
    std::array<char, 1024> text{};
    session_.check(
        runtime.api.device_info(session_.id(), device_name, text.size() - 1, text.data(), nullptr),
        "describe itself");
    description_ = text.data();
  }

  std::string name() const override { return session_.name(); }
  std::string description() const override { return description_; }
  std::optional<DLPackDevice> dlpack_device() const override { return {{dlpack_opencl, ordinal_}}; }
  void* context() const override { return session_.context(); }

  void* allocate(std::size_t size) override {
    const Api& api = session_.api();
    Int result = success;
    Memory buffer = api.buffer_create(session_.context(), read_write, size, nullptr, &result);
    Owned<Memory> owned = session_.own(buffer);
    // Drivers take the memory at first use. Running out then would fail the drain for good.
    if (result == success) {
      result = api.migrate(queue_.get(), 1, &buffer, content_undefined, 0, nullptr, nullptr);
    }
    if (result == success) result = api.finish(queue_.get());
    if (result == allocation_failure || result == out_of_resources ||
        result == out_of_host_memory || result == invalid_buffer_size) {
      fail(Errc::out_of_device_memory,
           "{} has no memory for a buffer of {}; drop some tensors, lower the drain's prefetch or "
           "send smaller tensors",
           name(), format_size(size));
    }
    session_.check(result, "allocate memory");
    return owned.release();
  }

  void free(void* buffer) noexcept override { session_.own(static_cast<Memory>(buffer)).reset(); }

  std::unique_ptr<CopyQueue> make_queue(std::size_t depth) override {
    return std::make_unique<WriteQueue>(session_, depth);
  }
  std::unique_ptr<Fence> make_fence() override { return std::make_unique<Marker>(session_); }

  void read(const void* buffer, std::size_t offset, MutableBytes destination) override {
    session_.check(session_.api().read(queue_.get(), static_cast<Memory>(const_cast<void*>(buffer)),
                                       /*blocking=*/1, offset, destination.size(),
                                       destination.data(), 0, nullptr, nullptr),
                   "read a tensor");
  }

 private:
  int ordinal_;
  Session session_;
  Owned<Queue> queue_;
  std::string description_;
};

}  // namespace
}  // namespace opencl

OpenClCount count_opencl_devices() {
  OpenClCount count;
  for (const auto& device : opencl::runtime().devices)
    ++(device.is_cpu ? count.cpus : count.others);
  return count;
}

std::shared_ptr<Device> open_opencl_device(int ordinal) {
  const opencl::Runtime& runtime = opencl::runtime();
  if (ordinal >= std::ssize(runtime.devices)) {
    fail(Errc::no_device,
         "there is no opencl:{}, as OpenCL sees {} devices; check with clinfo that a driver for it "
         "is installed",
         ordinal, runtime.devices.size());
  }
  // Those who open one device get one context, or their buffers could not meet in a kernel.
  static std::mutex mutex;
  static auto& opened = *new std::map<int, std::weak_ptr<Device>>;
  const std::lock_guard lock(mutex);
  std::shared_ptr<Device> device = opened[ordinal].lock();
  if (!device) opened[ordinal] = device = std::make_shared<opencl::OpenClDevice>(runtime, ordinal);
  return device;
}

}  // namespace ringfeed::detail

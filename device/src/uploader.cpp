#include "uploader.hpp"

#include "copier.hpp"
#include "cpu_pin.hpp"
#include "dataset_writer.hpp"
#include "device_pool.hpp"

namespace ringfeed::detail {
namespace {

constexpr std::size_t staging_bytes = mib;
// Each small tensor is a copy of its own, and the thread should not have to sleep for each.
constexpr DrainOptions copy_options{.in_flight = 32};

/// Device memory that someone else keeps alive.
class Borrowed final : public Storage {
 public:
  explicit Borrowed(void* address) : Storage(address) {}

 private:
  void recycle() noexcept override { delete this; }
};

}  // namespace

struct Uploader::State {
  explicit State(std::shared_ptr<Device> target)
      : device(std::move(target)),
        pin(std::nullopt, device->nearby_cpus()),
        copier(*device, copy_options),
        pool(device, ~std::size_t{0}) {}

  void start(const StorageRef& to, Bytes from) {
    if (const std::optional<HeldBytes> held = hold_block_of(from)) {
      return copier.copy_block(to, 0, held->bytes, held->lease, held->mapping);
    }
    for (std::size_t done = 0; done < from.size();) {
      if (!staging || staged == staging_bytes) {
        staging = copier.staging().take(staging_bytes);
        staged = 0;
      }
      const Bytes piece = from.subspan(done, std::min(from.size() - done, staging_bytes - staged));
      copy_bytes(staging.bytes() + staged, piece);
      copier.copy(to, done, {staging.bytes() + staged, piece.size()}, staging);
      copier.poll();
      done += piece.size();
      staged = align_up(staged + piece.size(), device_alignment);
    }
  }

  std::shared_ptr<Device> device;
  CpuPin pin;
  Copier copier;
  DevicePool pool;
  StorageRef staging;  // Its first `staged` bytes may be on their way.
  std::size_t staged = 0;
  std::vector<std::byte> packed;
};

Uploader::Uploader(const std::shared_ptr<Device>& device) {
  enter_own_thread("ringfeed-drain");
  state_ = std::make_unique<State>(device);
}

Uploader::~Uploader() = default;

void Uploader::fill(std::span<const Copy> copies, Fence* after) {
  if (after != nullptr) state_->copier.queue().await(*after);
  for (const Copy& copy : copies) {
    if (!copy.from.empty()) state_->start(StorageRef(*new Borrowed(copy.to)), copy.from);
  }
  state_->copier.wait_for_all();
}

std::vector<DeviceTensor> Uploader::upload(std::span<const TensorView> tensors,
                                           std::size_t datasets_held) {
  const auto is_small = [](const TensorView& each) { return each.bytes().size() < large_tensor; };
  std::vector<std::byte>& packed = state_->packed;
  packed.clear();
  std::size_t large_bytes = 0;
  for (const TensorView& each : tensors) {
    const Bytes bytes = each.bytes();
    large_bytes += is_small(each) ? 0 : bytes.size();
    if (is_small(each)) packed.insert(packed.end(), bytes.begin(), bytes.end());
    packed.resize(align_up(packed.size(), device_alignment));
  }

  DevicePool& pool = state_->pool;
  pool.expect(datasets_held * size_class(large_bytes + packed.size() + 1));
  const auto buffer_for = [&](Bytes bytes) {
    StorageRef buffer = pool.take(bytes.size(), state_->copier.queue());
    state_->start(buffer, bytes);
    return buffer;
  };
  const StorageRef shared = packed.empty() ? pool.nothing() : buffer_for(packed);
  std::vector<DeviceTensor> result;
  std::size_t offset = 0;
  for (const TensorView& each : tensors) {
    const std::size_t size = each.bytes().size();
    const bool is_packed = is_small(each) && size != 0;
    StorageRef buffer = is_packed ? shared : size != 0 ? buffer_for(each.bytes()) : pool.nothing();
    result.emplace_back(Checked{}, each.dtype(), each.shape(), size, true, std::move(buffer),
                        is_packed ? offset : 0);
    if (is_packed) offset += align_up(size, device_alignment);
  }
  state_->copier.wait_for_all();
  return result;
}

DeviceTotals Uploader::totals() const { return state_->copier.totals(); }

void Uploader::show_on(DatasetReader& reader) const {
  reader.describe_drain(state_->device->name(), state_->pin.cpu());
  reader.set_device_totals(totals());
}

}  // namespace ringfeed::detail

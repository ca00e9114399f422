#pragma once

#include <ringfeed/dataset.hpp>

#include "bell.hpp"
#include "buffer_pool.hpp"
#include "item_reader.hpp"
#include "mapping.hpp"

namespace ringfeed::detail {

/// The memory of a block that a Destination was given.
const std::shared_ptr<Mapping>& mapping_of(const StorageRef& block);

/// The block behind the bytes of a tensor that was received on the host, if it still lies in one.
std::optional<HeldBytes> hold_block_of(Bytes bytes);

/// One buffer for all the small tensors of a dataset, and the host memory to write them in.
struct Packing {
  StorageRef buffer;
  StorageRef staging;  // Empty if `buffer` is on the host.

  std::byte* bytes() const { return staging ? staging.bytes() : buffer.bytes(); }
};

/// Where a DatasetReader puts a dataset's tensors. A `block` stays as it is while it is held.
class Destination {
 public:
  /// The buffer for a large tensor that came whole. Unless `keepable`, its block must go back soon.
  virtual StorageRef place(const Item& item, const StorageRef& block, bool keepable) = 0;

  /// For one that comes in slices.
  virtual StorageRef allocate(std::size_t size) = 0;
  virtual void write(const StorageRef& to, std::size_t offset, Bytes bytes,
                     const StorageRef& block) = 0;

  /// For the small ones, of which there may be none. The whole dataset has `dataset_bytes`.
  virtual Packing pack(std::size_t size, std::size_t dataset_bytes) = 0;
  virtual void deliver_staged(const Packing& /*packing*/, std::size_t /*size*/) {}

  /// Adds a tensor to the dataset. Strings are on the host, and an empty tensor has no buffer.
  virtual void add(const Item& item, StorageRef buffer, std::size_t offset) = 0;
  virtual void clear() noexcept = 0;

 protected:
  explicit Destination(std::size_t packing_alignment) : alignment_(packing_alignment) {}
  ~Destination() = default;

  DatasetBase* dataset_ = nullptr;
  std::string_view name_;  // Of the dataset that the calls are for, even while it is incomplete.

 private:
  friend class Unpacker;
  std::size_t alignment_;
};

template <class T>
class DestinationOf : public Destination {
 public:
  /// `dataset` is empty.
  Destination& into(BasicDataset<T>& dataset) {
    dataset_ = &dataset;
    return *this;
  }
  void clear() noexcept final { static_cast<BasicDataset<T>*>(dataset_)->clear(); }

 protected:
  using Destination::Destination;
  ~DestinationOf() = default;
  std::vector<T>& tensors() { return static_cast<BasicDataset<T>*>(dataset_)->tensors_; }
};

/// Leaves large tensors in their blocks, and puts the rest on the heap.
class HostDestination final : public DestinationOf<Tensor> {
 public:
  /// It adds the bytes of large tensors that it copies to `copied`.
  explicit HostDestination(Atomic64& copied) : DestinationOf(payload_alignment), copied_(copied) {}

  StorageRef place(const Item& item, const StorageRef& block, bool keepable) override;
  StorageRef allocate(std::size_t size) override { return pool_.take(size); }
  void write(const StorageRef& to, std::size_t offset, Bytes bytes,
             const StorageRef& block) override;
  Packing pack(std::size_t size, std::size_t dataset_bytes) override;
  void add(const Item& item, StorageRef buffer, std::size_t offset) override;

 private:
  Atomic64& copied_;
  BufferPool pool_{heap_allocator(), BufferPool::Idle::freed};
};

}  // namespace ringfeed::detail

// Each part alone, on one thread where it has no other, so that a change in its cost shows clearly.
#include <benchmark/benchmark.h>

#include <ringfeed/drain.hpp>
#include <ringfeed/ring.hpp>
#include <ringfeed/sender.hpp>
#include <ringfeed/table.hpp>

namespace bench {
namespace {

using benchmark::DoNotOptimize;
using benchmark::State;
using ringfeed::DType;
using ringfeed::Status;
using ringfeed::TensorView;

std::size_t argument_of(const State& state) { return static_cast<std::size_t>(state.range(0)); }

/// So many tensors of 64 bytes.
struct SmallTensors {
  explicit SmallTensors(std::size_t count) : views(count, TensorView(numbers, {4, 4})) {}

  std::vector<float> numbers = std::vector<float>(16);
  std::vector<TensorView> views;
};

void codec_encode(State& state) {
  const SmallTensors tensors(argument_of(state));
  while (state.KeepRunning()) DoNotOptimize(ringfeed::encode({.tensors = tensors.views}));
  state.SetItemsProcessed(state.iterations() * state.range(0));
}
BENCHMARK(codec_encode)->Name("micro/codec/encode")->ArgName("tensors")->Arg(1)->Arg(100);

void codec_decode(State& state) {
  const auto message = ringfeed::encode({.tensors = SmallTensors(argument_of(state)).views});
  while (state.KeepRunning()) DoNotOptimize(ringfeed::decode(message));
  state.SetItemsProcessed(state.iterations() * state.range(0));
}
BENCHMARK(codec_decode)->Name("micro/codec/decode")->ArgName("tensors")->Arg(1)->Arg(100);

void lane_record(State& state) {
  ringfeed::ring::Reader reader("", {.senders = 1});
  ringfeed::ring::Writer writer(reader.handle());
  reader.peek();  // The writer's joining.
  reader.pop();
  const std::vector<std::byte> record(argument_of(state));
  while (state.KeepRunning()) {
    DoNotOptimize(writer.write(record));
    DoNotOptimize(reader.peek()->bytes.back());
    reader.pop();
  }
  state.SetBytesProcessed(state.iterations() * state.range(0));
}
BENCHMARK(lane_record)->Name("micro/lane/write and pop")->ArgName("bytes")->Arg(64)->Arg(4096);

// As a batch of padded text has, with another length each time or with the same.
void lane_dataset(State& state) {
  ringfeed::Receiver receiver("");
  ringfeed::Sender sender(receiver.handle());
  const std::vector<std::int32_t> tokens(8 + argument_of(state));
  ringfeed::Dataset dataset;
  for (std::size_t nth = 0; state.KeepRunning();
       nth = nth + 1 == argument_of(state) ? 0 : nth + 1) {
    const std::span some = std::span(tokens).first(8 + nth);
    const TensorView ids(some);
    sender.send({ids, ids});
    if (receiver.receive(dataset) != Status::ok) state.SkipWithError("nothing arrived");
  }
}
BENCHMARK(lane_dataset)->Name("micro/lane/send and receive")->ArgName("shapes")->Arg(1)->Arg(50);

// Nothing is written to the blocks. The receiver keeps so many, which the pool must pass over.
void pool_block(State& state) {
  ringfeed::Receiver receiver("");
  ringfeed::Sender sender(receiver.handle());
  std::vector<ringfeed::Dataset> kept(argument_of(state));
  for (std::size_t nth = 0; state.KeepRunning(); nth = (nth + 1) % kept.size()) {
    sender.reserve({{DType::uint8, {64 << 10}}}).commit();
    if (receiver.receive(kept[nth]) != Status::ok) state.SkipWithError("nothing arrived");
  }
}
BENCHMARK(pool_block)->Name("micro/block pool/lend")->ArgName("kept")->Arg(1)->Arg(100);

void table_put(State& state) {
  ringfeed::Table table;
  const SmallTensors value(1);
  for (std::size_t key = 0; state.KeepRunning(); ++key) {
    if (table.put(key, {.tensors = value.views}) != ringfeed::Table::Put::stored)
      state.SkipWithError("the table is full; lower --benchmark_min_time");
  }
}
BENCHMARK(table_put)->Name("micro/table/put");

void table_find(State& state) {
  const std::size_t entries = argument_of(state);
  ringfeed::Table table("", {.entries = entries});
  const SmallTensors value(1);
  for (std::size_t key = 0; key < entries; ++key) table.put(key, {.tensors = value.views});
  for (std::size_t key = 0; state.KeepRunning(); key = (key + 7919) % entries) {
    if (!table.find(key)) state.SkipWithError("a key was not found");
  }
}
BENCHMARK(table_find)->Name("micro/table/find")->ArgName("entries")->Arg(1000)->Arg(100'000);

// One dataset at a time, so it is the trip through the drain's thread that counts.
void drain_dataset(State& state) {
  ringfeed::Drain drain("", ringfeed::open_device("host"));
  ringfeed::Sender sender(drain.handle());
  ringfeed::DeviceDataset dataset;
  while (state.KeepRunning()) {
    sender.reserve({{DType::uint8, {state.range(0)}}}).commit();
    if (drain.receive(dataset) != Status::ok) state.SkipWithError("nothing arrived");
  }
  state.SetBytesProcessed(state.iterations() * state.range(0));
}
BENCHMARK(drain_dataset)
    ->Name("micro/drain/host")
    ->ArgName("bytes")
    ->Arg(64)
    ->Arg(1 << 20)
    ->UseRealTime();

}  // namespace
}  // namespace bench

"""`device=` in both loaders, on a simulated GPU."""

import collections
import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import sysconfig
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import BUILD, FORK, eventually
from simulated_gpu import Driver, Gpu, OutOfMemoryError, in_its_own_process
from torch.nn.utils.rnn import pack_sequence
from torch_helpers import Samples, assert_same

import ringfeed
from ringfeed.torch import DataLoader, _devices
from ringfeed.torch._devices import TorchRoute

SIZE = 1 << 16
BYTES = 4 * SIZE
KINDS = ["cuda", "old cuda", "rocm", "xpu", "npu"]
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def filled(index):
    return torch.full((SIZE,), float(index))


def numbered(count, kind=DataLoader, make=filled, **options):
    return kind(Samples(count, make), 1, **{"num_workers": 2, "device": "cuda"} | options)


def number_in(batch):
    assert batch.min() == batch.max()
    return int(batch.min())


def slowly(batches):
    """So that the workers are always ahead."""
    for batch in batches:
        time.sleep(0.01)
        yield batch


def has_drain(name="ringfeed-drain"):
    names = [each.name for each in threading.enumerate()]
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            names.append((thread / "comm").read_text().strip())
    return name in names


@in_its_own_process
def test_torchs_memory_is_filled_by_dma_from_the_workers_pages():
    gpu = Gpu()
    loader = numbered(280, num_workers=8)
    for number, batch in enumerate(loader):
        assert gpu.holds(batch) and number_in(batch) == number
    tally, stats = gpu.driver.tally, loader.stats()
    assert (tally("allocations"), tally("frees"), tally("pageable_copies")) == (0, 0, 0)
    assert tally("pinned_copies") == 280 and tally("registrations") < 60
    loader.close()
    assert tally("private_registrations") == tally("registered_bytes") == 0
    assert stats["copied_bytes"] == stats["worker_copied_bytes"] == stats["refused_pins"] == 0
    assert stats["device_bytes"] == 280 * BYTES


@in_its_own_process
def test_jobs_that_share_each_copy_to_their_device(tmp_path):
    os.environ["RINGFEED_DIR"] = str(tmp_path)
    gpu = Gpu()
    loaders = [
        numbered(100, num_workers="auto", shared=True, generator=torch.Generator().manual_seed(0))
        for _ in range(2)
    ]
    for number, batches in enumerate(zip(*loaders, strict=True)):
        assert all(gpu.holds(each) and number_in(each) == number for each in batches)
    assert sum(each.stats()["shared_batches"] for each in loaders) > 50
    assert gpu.driver.tally("private_registrations") == 0


frees_at_once = pytest.mark.xfail(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
    reason="free-threaded Python may put off freeing what another thread let go of",
)


@frees_at_once
@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize("ahead", [0, 2, 5])
@in_its_own_process
def test_the_device_holds_so_many_ahead_whatever_the_workers(ahead, in_order):
    gpu = Gpu()
    loader = numbered(40, num_workers=8, device_prefetch=ahead, in_order=in_order)
    assert sorted(map(number_in, slowly(loader))) == list(range(40))
    assert gpu.peak == (ahead + 2) * BYTES  # With the one being taken, and the one before it.


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
@in_its_own_process
def test_no_copy_overtakes_a_kernel_on_the_current_stream(kind, workers):
    gpu = Gpu(kind)
    seen = list(
        map(gpu.default_stream.read_later, numbered(30, num_workers=workers, device="auto"))
    )
    gpu.default_stream.synchronize()
    assert list(map(number_in, seen)) == list(range(30))
    by_torch = "cuda" not in kind
    assert gpu.threads_on_side_streams == ({"ringfeed-drain"} if by_torch else set())
    assert (gpu.driver.tally("pinned_copies") == 0) == by_torch


@pytest.mark.parametrize("records", [True, False])
@in_its_own_process
def test_record_stream_keeps_a_batch_for_another_stream(records):
    gpu = Gpu()
    side, seen = gpu.new_stream(), []
    for batch in numbered(30):
        seen.append(side.read_later(batch))
        if records:
            batch.record_stream(side)
    side.synchronize()
    assert (list(map(number_in, seen)) == list(range(30))) == records


@pytest.mark.parametrize("kind", ["cuda", "old cuda", "xpu"])
@in_its_own_process
def test_a_batch_belongs_to_the_stream_that_is_current_when_it_is_taken(kind):
    gpu = Gpu(kind)
    streams, seen = [gpu.new_stream() for _ in range(3)], []
    batches = iter(numbered(40, device=gpu.name))
    for number in slowly(range(40)):
        with gpu.stream(streams[number % 3]):
            seen.append(gpu.current_stream().read_later(next(batches)))
    for stream in streams:
        stream.synchronize()
    assert list(map(number_in, seen)) == list(range(40))


@frees_at_once
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["cuda", "npu"])
@in_its_own_process
def test_running_out_of_memory_is_torchs_error_and_loses_no_batch(kind, workers):
    gpu = Gpu(kind)
    gpu.limit = 3 * BYTES
    loader = numbered(12, num_workers=workers, device=kind)
    batches, numbers = iter(loader), []
    for _ in range(3):
        kept = [next(batches) for _ in range(3)]
        for _ in range(2):
            with pytest.raises(OutOfMemoryError):
                next(batches)
        numbers += map(number_in, kept)
        kept.clear()
    resumed = numbered(12, num_workers=workers, device=kind)
    resumed.load_state_dict(loader.state_dict())
    assert numbers + list(map(number_in, batches)) == list(range(12))
    assert list(map(number_in, resumed)) == [9, 10, 11]


@pytest.mark.unsanitized
@in_its_own_process
def test_a_fork_in_mid_copy_spoils_no_batch():
    gpu = Gpu()
    batches, numbers = iter(numbered(60, num_workers=1, prefetch_factor=4)), []
    side = _devices._side_stream(torch.device("cuda:0"))
    for _ in slowly(range(60)):
        gpu.driver.launch_pause(side.cuda_stream, 20)  # The copies ahead wait behind this.
        numbers.append(number_in(next(batches)))
        time.sleep(0.002)
        (child := FORK.Process()).start()
        child.join()
    assert numbers == list(range(60))
    assert gpu.driver.tally("private_registrations") == 0


@in_its_own_process
def test_refused_pinning_is_counted_and_shown():
    gpu = Gpu()
    gpu.driver.inject("cuMemHostRegister_v2", 801)
    loader = numbered(9, persistent_workers=True)
    assert list(map(number_in, loader)) == list(range(9))
    refused = loader.stats()["refused_pins"]
    assert refused >= 2
    command = [BUILD / "tools/inspect-ring", loader._iterator._engine.crew.workers.receiver.handle]
    drain = json.loads(subprocess.check_output([*command, "--json"]))["channels"][0]["receivers"][
        0
    ]["drain"]
    assert (drain["device"], drain["refused_pins"]) == ("cuda:0", refused)
    assert f"{refused} pins refused" in subprocess.check_output(
        command, text=True, env={"COLUMNS": "300"}
    )
    loader.close()


@in_its_own_process
def test_a_failed_device_is_an_error_each_time():
    gpu = Gpu()
    batches = iter(numbered(20, device_prefetch=0))
    assert number_in(next(batches)) == 0
    gpu.driver.inject("cuMemcpyHtoDAsync_v2", 700)
    for _ in range(3):
        with pytest.raises(ringfeed.Error, match="ILLEGAL_ADDRESS"):
            next(batches)


Pair = collections.namedtuple("Pair", "ids lengths")


@dataclasses.dataclass(slots=True, frozen=True)
class Frozen:
    ids: torch.Tensor
    lengths: torch.Tensor


class Marked(torch.Tensor):
    pass


class Holder:
    def __init__(self, **parts):
        vars(self).update(parts)


def mixed(_):
    def new():
        return torch.arange(6)

    packed = pack_sequence([torch.ones(2), torch.ones(3)], enforce_sorted=False)
    return [
        {"ids": new(), "lengths": [new(), new().as_subclass(Marked)], "array": np.arange(SIZE)},
        Pair(new(), new()),
        Frozen(new(), new()),
        Holder(ids=new().as_subclass(Marked), lengths=new()[1:]),
        collections.UserDict(ids=new().view(2, 3).T, lengths=new().view(2, 3)[:, 1]),
        packed,
        new(),
    ]


@pytest.mark.parametrize("workers", [0, 1])
@in_its_own_process
def test_what_must_stay_on_the_cpu_does(workers):
    gpu = Gpu()
    options = {"num_workers": workers, "device": "cuda", "collate_fn": mixed}
    (got,) = DataLoader([0], keep_on_cpu=["lengths", -1], **options)
    plain, pair, frozen, holder, mapping, packed, last = got
    going = [plain["ids"], pair.ids, frozen.ids, holder.ids, mapping["ids"], packed.data]
    staying = [*plain["lengths"], pair.lengths, frozen.lengths, holder.lengths, mapping["lengths"]]
    assert all(map(gpu.holds, [*going, packed.sorted_indices]))
    assert not any(map(gpu.holds, [*staying, packed.batch_sizes, last]))
    assert not gpu.holds(torch.from_numpy(plain["array"]))
    expected = mixed(0)
    assert_same([plain, pair, mapping, packed], [expected[nth] for nth in (0, 1, 4, 5)])
    assert_same(vars(holder), vars(expected[3]))

    loader = DataLoader([0], **options)
    (got,) = loader
    assert gpu.holds(got[0]["lengths"][0]) and not gpu.holds(got[5].batch_sizes)
    assert loader.stats()["device_bytes"] < SIZE


@in_its_own_process
def test_names_apply_to_what_default_collate_makes():
    gpu = Gpu()
    samples = [({"image": torch.ones(3), "length": 5}, 1)] * 4
    for names, expected in (("length", [True, False, True]), ([1], [True, True, False])):
        ((parts, labels),) = DataLoader(samples, 4, num_workers=1, device="cuda", keep_on_cpu=names)
        assert list(map(gpu.holds, (*parts.values(), labels))) == expected


def views(_):
    text, complex_numbers = torch.arange(4 * 1025).view(4, 1025), torch.tensor([1 + 2j, 3j])
    return [
        *(text, text, text[:, :-1], text[:, 1:], text.T, text[1], text[:, 7], text[:0], text[0, 0]),
        text[0].expand(3, 1025),
        text[0].unfold(0, 500, 100),
        torch.arange(96.0).view(2, 3, 4, 4).to(memory_format=torch.channels_last)[1:],
        # torch calls each of these contiguous, whatever the strides of its short axes.
        torch.arange(32.0).view(2, 1, 4, 4).to(memory_format=torch.channels_last),
        torch.arange(6.0).view(2, 3, 1, 1).to(memory_format=torch.channels_last),
        *(text[:1, :5], text[:1].T, text[:1, 7], text[:0].T, text[:, :0]),
        torch.ones(3, requires_grad=True),
        complex_numbers.conj(),
        complex_numbers.conj().imag,
    ]


@pytest.mark.parametrize("workers", [0, 1])
def test_tensors_arrive_as_to_would_make_each(workers):
    (got,) = DataLoader([0], num_workers=workers, device="host", collate_fn=views)
    expected = [each.to("cpu", copy=True) for each in views(0)]
    assert_same(got, expected)
    assert [each.stride() for each in got] == [each.stride() for each in expected]
    assert len({each.untyped_storage()._cdata for each in got}) == len(got)
    assert not any(each.storage_offset() for each in got)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("device", [None, "host"])
def test_a_sparse_batch_is_freed_when_it_is_dropped(device):
    eye = torch.eye(4)
    sent = [eye.to_sparse(), eye.to_sparse_csr(), eye.to_sparse_csc(), eye.to_sparse_bsr((2, 2))]
    (got,) = DataLoader([sent], None, num_workers=1, device=device)
    assert_same(got, sent)
    references = list(map(weakref.ref, got))
    got.clear()
    assert not any(each() is not None for each in references)


def test_with_no_workers_a_tensor_that_is_on_a_device_is_not_carried():
    resident = torch.empty(1 << 40, device="meta")[:4]
    assert next(iter(DataLoader([resident], None, device="meta"))) is resident


def test_with_no_workers_a_tensor_stays_in_its_graph():
    weight = torch.ones(3, requires_grad=True)
    (got,) = DataLoader([2], device="host", collate_fn=lambda samples: weight * samples[0])
    got.sum().backward()
    assert weight.grad.tolist() == [2, 2, 2]


def test_a_name_that_keeps_nothing_is_warned_of():
    batch = collections.UserDict(data=torch.ones(1), label=torch.ones(2))
    loader = DataLoader([batch], None, device="host", keep_on_cpu=["data", "lable"])
    with pytest.warns(RuntimeWarning, match="keep_on_cpu has {'lable'}"):
        assert_same(list(loader), [batch])
    assert loader.stats()["device_bytes"] == 8


def test_ctrl_c_as_the_drain_starts_leaves_none_behind(monkeypatch):
    def interrupted(thread):
        monkeypatch.undo()
        thread.start()
        raise KeyboardInterrupt

    batches = iter(numbered(3, num_workers=0, device="meta"))
    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert [each.device.type for each in batches] == ["meta"] * 3
    eventually(lambda: not has_drain())


def test_closing_in_the_middle_of_next_leaves_no_drain(monkeypatch):
    eventually(lambda: not has_drain())
    loader = numbered(9, device="host")
    batches, start = iter(loader), TorchRoute.start
    monkeypatch.setattr(TorchRoute, "start", lambda *given: loader.close() or start(*given))
    with pytest.raises(RuntimeError, match="was closed"):
        next(batches)
    assert not has_drain()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_device_with_no_streams_and_no_back_end():
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    loader = DataLoader([(torch.ones(2, 3), 7)], None, num_workers=1, device="meta")
    assert [(tensor.device.type, tensor.shape, n) for tensor, n in loader] == [("meta", (2, 3), 7)]
    loader = DataLoader([nested], None, num_workers=1, device="host")
    assert_same(list(loader), [nested])
    assert loader.stats()["device_bytes"] == 5 * 4  # Its sizes must be on the CPU.


def test_a_batch_is_no_inference_tensor_for_having_been_fetched_ahead_in_that_mode():
    batches = iter(numbered(4, device="host"))
    with torch.inference_mode():
        time.sleep(0.2)
        next(batches)
    assert not any(batch.is_inference() for batch in batches)


@in_its_own_process
def test_auto_never_raises():
    gpu = Gpu()
    gpu.driver.inject("cuInit", 100)
    with pytest.warns(RuntimeWarning, match="stay on the CPU"):
        assert not any(map(gpu.holds, numbered(3, device="auto")))
    with pytest.raises(ringfeed.Error) as caught:
        iter(numbered(3))
    assert caught.value.code == "no_device"


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"device": "npu:0"}, "import the extension"),
        ({"device": "opencl:0"}, "a device of torch's"),
        ({"device_prefetch": -1}, "0 to 1,023"),
        ({"device_prefetch": None}, "0 to 1,023"),
        ({"keep_on_cpu": [1.5]}, "keys or places"),
    ],
)
def test_bad_options_are_refused(options, remedy):
    with pytest.raises(ringfeed.Error, match=remedy):
        DataLoader([0], **options)


@pytest.mark.parametrize("kind", [DataLoader, ringfeed.Loader])
@pytest.mark.parametrize("workers", [0, 2])
def test_closing_ends_the_drain(kind, workers):
    eventually(lambda: not has_drain())
    loader = numbered(9, kind, num_workers=workers, device="host")
    batches = iter(loader)
    next(batches)
    assert has_drain()
    loader.close()
    assert not has_drain()


@in_its_own_process
def test_the_numpy_loader_frees_nothing_and_holds_few():
    driver = Driver()
    large = 24 << 20  # A few of these are more than any pool keeps unasked.
    loader = numbered(60, ringfeed.Loader, lambda index: (np.full(large, index, np.uint8), index))
    for number, (_, label) in enumerate(loader):
        assert label.device == "cuda:0" and label.numpy().tolist() == [number]
        assert driver.tally("frees") == 0
        assert driver.tally("allocated_bytes") < 5 * large
    assert driver.tally("pageable_copies") == driver.tally("private_registrations") == 0


@pytest.mark.parametrize("workers", [0, 2])
@in_its_own_process
def test_the_numpy_loader_loses_no_batch_to_a_full_device(workers):
    Driver().set_memory_limit(3 * BYTES)
    batches = iter(numbered(9, ringfeed.Loader, lambda n: filled(n).numpy(), num_workers=workers))
    numbers = []
    for _ in range(2):
        kept = [next(batches) for _ in range(3)]
        with pytest.raises(ringfeed.Error, match="no memory"):
            next(batches)
        numbers += [number_in(each.numpy()) for each in kept]
        kept.clear()
    assert numbers + [number_in(each.numpy()) for each in batches] == list(range(9))


@in_its_own_process
def test_the_pin_thread_takes_a_batch_that_is_waiting_without_the_gil():
    sys.setswitchinterval(1000)  # So another thread runs only if this one lets go of it.
    turns = []

    def take_turns():
        while True:
            time.sleep(0.0005)
            turns.append(None)

    def another_thread_ran():
        tx.send([np.zeros(30_000, np.uint8)] * 400)  # Small tensors are copied out.
        before = len(turns)
        rx._receive_into([], None, None)
        return len(turns) > before

    threading.Thread(target=take_turns, daemon=True).start()
    with ringfeed.Receiver() as rx, ringfeed.Sender(rx.handle) as tx:
        assert any(another_thread_ran() for _ in range(200))

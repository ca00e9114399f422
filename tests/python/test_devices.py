"""Drains, DLPack, broadcast and outfeed."""

import contextlib
import ctypes
import gc
import os
import signal
import threading

import numpy as np
import pytest
import torch
from helpers import BUILD, FORK, PATIENCE, eventually, round_trip, run_python
from simulated_gpu import Driver, in_its_own_process
from torch_helpers import assert_same

import ringfeed

STAND_IN = {"LD_LIBRARY_PATH": str(BUILD / "tests/device/fake_cuda")}


def test_tensors_pass_through_a_drain_in_their_structure():
    sent = {"image": np.arange(30_000.0).reshape(3, -1), "half": torch.ones(3).bfloat16(), "id": 7}
    got = round_trip(sent | {"empty": np.ones((0, 2)), "names": np.array(["a"])}, device="host")
    image = got["image"]
    assert (image.shape, image.dtype, image.device, got["id"]) == (
        (3, 10_000),
        "float64",
        "host",
        7,
    )
    assert_same(image.numpy(), sent["image"])
    assert_same(torch.from_dlpack(got["half"]), sent["half"])
    assert np.from_dlpack(got["empty"]).shape == (0, 2)
    assert got["names"].tolist() == ["a"]

    view = np.from_dlpack(image)
    assert np.shares_memory(view, np.from_dlpack(image))
    del got, image
    gc.collect()
    assert_same(view, sent["image"])


def test_running_out_of_device_memory_loses_nothing():
    with (
        ringfeed.Receiver(device="host", device_memory="1MiB") as rx,
        ringfeed.Sender(rx.handle) as tx,
    ):
        for number in (1, 2):
            tx.send(np.full(700_000, number, np.uint8))
        kept = rx.receive(PATIENCE)
        with pytest.raises(ringfeed.Error, match="memory") as caught:
            rx.receive(PATIENCE)
        assert caught.value.code == "out_of_device_memory"
        del kept
        assert rx.receive(PATIENCE).numpy().min() == 2
        with pytest.raises(ValueError, match="device=None"):
            rx.receive_many(2)


# OpenCL and CUDA do not survive a fork, so they stay out of this process.
THERE_AND_BACK = """
    import sys, numpy as np, ringfeed
    from helpers import OnlyDlpack
    device = "{}"
    if device not in ringfeed.list_devices():
        print("absent")
        sys.exit()

    sent = [np.arange(100_000), np.arange(3.0), np.arange(5, dtype=np.int8)]
    with ringfeed.Receiver(device=device) as rx, ringfeed.Sender(rx.handle) as tx:
        tx.send(sent)
        there = rx.receive(60)
    assert all(np.array_equal(a.numpy(), b) for a, b in zip(there, sent))
    capsule = there[2].__dlpack__(max_version=(1, 0))
    print(there[2].__dlpack_device__(), "dltensor_versioned" in repr(capsule))

    if device.startswith("cuda"):
        there[1] = OnlyDlpack(there[1])
    with ringfeed.Receiver(senders=1) as rx:
        with ringfeed.Outfeed(rx.handle, device) as out:
            out.send({{"there": there, "host": np.ones(2), "step": 3}})
        (back,) = rx
    assert all(np.array_equal(a, b) for a, b in zip(back["there"], sent))
    assert back["host"].tolist() == [1, 1] and back["step"] == 3
"""


@pytest.mark.parametrize(
    ("device", "extra", "dlpack"),
    [("host", {}, (1, 0)), ("opencl:0", {}, (4, 0)), ("cuda:1", STAND_IN, (2, 1))],
)
def test_to_a_device_and_back_by_outfeed(device, extra, dlpack):
    printed = run_python(THERE_AND_BACK.format(device), **extra)
    if printed == "absent\n" and device == "opencl:0":
        pytest.skip("there is no OpenCL device; install pocl-opencl-icd")
    assert printed == f"{dlpack} True\n"


def flags_of(capsule):
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    return ctypes.c_uint64.from_address(address + 24).value


@in_its_own_process
def test_an_exported_copy_says_that_it_is_one():
    Driver()
    sent, is_copied = torch.arange(6).bfloat16(), 2
    for device, asking in (("host", {"copy": True}), ("cuda", {"dl_device": (1, 0)})):
        tensor = round_trip(sent, device=device)
        assert flags_of(tensor.__dlpack__(max_version=(1, 0))) == 0
        assert flags_of(tensor.__dlpack__(max_version=(1, 0), **asking)) == is_copied
        torch.from_dlpack(tensor.__dlpack__(**asking)).zero_()
        assert_same(torch.from_dlpack(tensor.__dlpack__(**asking)), sent)


@in_its_own_process
def test_a_stream_given_to_dlpack_may_be_destroyed_first():
    driver = Driver()
    stream = driver.make_stream()
    with ringfeed.Receiver(device="cuda") as rx, ringfeed.Sender(rx.handle) as tx:
        tx.send(np.zeros(100_000))
        capsule = rx.receive(PATIENCE).__dlpack__(stream=stream)
        driver.destroy_stream(stream)  # The stand-in aborts if it is named after this.
        del capsule
        tx.send(np.ones(100_000))
        assert rx.receive(PATIENCE).numpy().min() == 1


@in_its_own_process
def test_an_outfeed_reads_a_gpu_that_is_not_the_current_one():
    Driver()
    there, current = round_trip(np.arange(9), device="cuda:1"), [0]

    @contextlib.contextmanager
    def make_current(ordinal):
        current.append(ordinal)
        yield
        current.pop()

    class OnSecondGpu(torch.Tensor):
        is_cuda = True

        def __dlpack_device__(self):
            return there.__dlpack_device__()

        def __dlpack__(self, **options):
            if current[-1] != 1:  # As torch does.
                raise BufferError("Can't export tensors on a different CUDA device index")
            return there.__dlpack__(**options)

    torch.cuda.device = make_current
    with ringfeed.Receiver() as rx, ringfeed.Outfeed(rx.handle, "cuda:1") as out:
        out.send(torch.zeros(9).as_subclass(OnSecondGpu))
        assert (rx.receive(PATIENCE).tolist(), current) == (list(range(9)), [0])


def test_an_outfeed_slices_and_aborts():
    tensor = round_trip(np.arange(500_000), device="host")
    with ringfeed.Receiver(senders=1, capacity="256KiB") as rx:

        def feed():
            with pytest.raises(OSError), ringfeed.Outfeed(rx.handle, "host") as out:
                out.send([tensor])
                raise OSError("disk full")

        thread = threading.Thread(target=feed)
        thread.start()
        assert_same(rx.receive(PATIENCE), [np.arange(500_000)])
        with pytest.raises(ringfeed.SenderAborted, match="disk full"):
            rx.receive(PATIENCE)
        thread.join()


def test_a_broadcast_gives_each_the_one_copy_read_only():
    first, second, on_device = ringfeed.broadcast(None, [None, None, "host"], senders=1)
    with first, second, on_device:
        with ringfeed.Sender(first.handle) as tx:
            tx.send(np.arange(100_000))
        (a,), (b,), (c,) = first, second, on_device
        assert_same(a, b)
        assert_same(c.numpy(), np.arange(100_000))
        assert first.stats()["copied_bytes"] == 0
        with pytest.raises(ValueError, match="read-only"):
            a[0] = 1


def test_a_receiver_that_dies_is_dropped_and_reported():
    def take_one_and_die():
        other = ringfeed.Receiver(rx.handle, receivers=2)
        other.receive()
        os.kill(os.getpid(), signal.SIGKILL)

    with ringfeed.Receiver(senders=1, depth=1, receivers=2) as rx, ringfeed.Sender(rx.handle) as tx:
        child = FORK.Process(target=take_one_and_die)
        child.start()
        for number in range(5):
            tx.send(number, PATIENCE)
            assert rx.receive(PATIENCE) == number
        child.join()
        eventually(lambda: tx.receivers() == [("reading", os.getpid()), ("died", child.pid)])

import itertools
import os
import threading

import numpy as np
import pytest
from helpers import PATIENCE, round_trip

import ringfeed
from ringfeed.dataflow import LaunchParameters, Pump, Stacks, register_channel, unregister_channel

NAME = f"test-pump-{os.getpid()}"


@pytest.fixture
def receivers():
    with (
        ringfeed.Receiver(f"{NAME}.0", 1, 8) as first,
        ringfeed.Receiver(f"{NAME}.1", 1, 8) as second,
    ):
        yield first, second


def test_a_counted_run_reads_no_further_and_the_next_goes_on(receivers):
    read = []
    source = (read.append(n) or {"n": np.array(n)} for n in range(5))
    with Pump(NAME, [0, 1]) as pump:
        assert (pump.run(source, 2), read) == (False, [0, 1])
        assert pump.run(source)
        assert not pump.run(epoch := [7, 8], 1)
        assert pump.run(epoch)
    for rx in receivers:
        assert [int(each["n"]) for each in rx] == [0, 1, 2, 3, 4]
        assert list(rx) == [7, 8]


def test_an_error_reaches_the_caller_and_every_device(receivers):
    with pytest.raises(ZeroDivisionError):
        Pump(NAME, [0, 1]).run(1 / n for n in (1, 0))
    for rx in receivers:
        assert rx.receive() == 1
        with pytest.raises(ringfeed.SenderAborted) as caught:
            rx.receive()
        assert caught.value.reason == "ZeroDivisionError: division by zero"


def test_cancelling_ends_a_run_that_waits(receivers):
    pump = Pump(NAME, [0, 1])
    threading.Timer(0.1, pump.cancel).start()
    with pytest.raises(ringfeed.Stopped):
        pump.run(itertools.count())
    with pytest.raises(ringfeed.SenderAborted, match="cancelled"):
        list(receivers[1])


def test_registered_channels_outlast_their_pumps(receivers):
    register_channel(NAME, [0, 1])
    for source, count in (([1, 9], 1), ([2], 0)):
        with Pump(NAME, [0, 1]) as pump:
            pump.run(source, count)
    assert [list(rx) for rx in receivers] == [[1, 2], [1, 2]]
    assert (unregister_channel(NAME), unregister_channel(NAME)) == (True, False)


def test_stacks():
    stacks, on_host, on_device = Stacks(), np.ones(2), round_trip(np.ones(2), device="host")
    stacks.declare(7, limit=2)
    assert stacks.push(7, on_host) is on_host
    stacks.push(7, on_device)
    with pytest.raises(ringfeed.Error, match="2"):
        stacks.push(7, on_host)
    assert stacks.pop(7) is on_device
    stacks.close(7)
    for handle, words in ((7, "closed"), (8, "8")):
        with pytest.raises(ringfeed.Error, match=words):
            stacks.pop(handle)
    assert stacks.size(stacks.open(7)) == 0


def test_launch_parameters_stay_on_the_host_among_device_datasets():
    with ringfeed.Receiver(device="host") as rx, ringfeed.Sender(rx.handle) as tx:
        LaunchParameters(np.arange(5, dtype=np.uint8), 2**63, 8, 1, stream_id=3).send(tx)
        tx.send([np.ones(2)])
        tensors = rx.receive(PATIENCE)
        launch = LaunchParameters.from_dataset(tensors, rx.last_name)
        assert launch.tiling_data is tensors[0]
        assert list(vars(launch).values())[1:] == [2**63, 8, 1, 3]
        with pytest.raises(ringfeed.FormatError, match="4 tensors"):
            LaunchParameters.from_dataset(tensors[:3], rx.last_name)
        assert type(rx.receive(PATIENCE)[0]) is ringfeed.DeviceTensor
        assert not LaunchParameters.named_by(rx.last_name)
    with pytest.raises(ValueError, match="condition"):
        LaunchParameters(launch.tiling_data, 0, 0, -1, 0)

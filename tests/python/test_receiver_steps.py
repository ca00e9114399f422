"""What a receiver has taken reaches its caller, its next call or its successor."""

import contextlib
import fractions
import os
import select
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from helpers import FORK, PATIENCE, environment, eventually, python_command
from torch_helpers import assert_same

import ringfeed


@pytest.fixture
def name():
    return f"steps-{os.getpid()}"


@pytest.fixture
def ends():
    with ringfeed.Receiver(allow_pickle=True) as rx, ringfeed.Sender(rx.handle) as tx:
        yield rx, tx


class Raising:
    """Unpickling it raises, as long as `errors` has any."""

    errors = []

    def __reduce__(self):
        return Raising.load, ()

    @staticmethod
    def load():
        if Raising.errors:
            raise Raising.errors.pop()
        return "loaded"


class TestReceiveMany:
    @pytest.mark.parametrize(("count", "size"), [(5, 1), (5, 50_000), (300, 4000), (40, 400_000)])
    def test_a_successor_gets_or_is_told_of_all_that_was_gathered(self, name, count, size):
        def gather():
            rx = ringfeed.Receiver(name, senders=2, capacity="4MiB", take_over=True)
            rx.receive_many(2, at_least=2)
            rx.receive_many(count, at_least=count)
            time.sleep(600)

        child = FORK.Process(target=gather)
        child.start()
        senders = [ringfeed.Sender(name, lane, await_restart=PATIENCE) for lane in (0, 1)]
        for nth in range(count + 2):
            senders[nth % 2].send(np.full(size, nth // 2, np.uint8))
            eventually(lambda: nth > 1 or not any(tx.size() for tx in senders))  # noqa: B023
        eventually(lambda: not any(tx.size() for tx in senders))
        child.kill()
        child.join()

        got, lost = [], []
        with ringfeed.Receiver(name, senders=2, take_over=True) as rx:
            for tx in senders:
                tx.finish()
            with contextlib.suppress(ringfeed.EndOfSequence):
                while True:
                    try:
                        assert set(rx.receive(PATIENCE)) == {rx.last_sequence}
                        got.append(2 * rx.last_sequence + rx.last_lane)
                    except ringfeed.DatasetLost as error:
                        lost.append(2 * error.sequence + error.lane)
        assert sorted(got + lost) == list(range(2, count + 2))
        assert bool(lost) == (count > 5)

    def test_a_bad_dataset_costs_only_itself(self):
        with ringfeed.Receiver() as rx, ringfeed.Sender(rx.handle) as tx:
            for step in range(6):
                tx.send({"step": step, "note": fractions.Fraction(1, 7) if step in (0, 3) else ""})
            results = []
            for _ in range(4):
                try:
                    results.append(rx.receive_many(9, 0)[0]["step"].tolist())
                except ringfeed.Error as error:
                    results.append("allow_pickle" in str(error))
            assert results == [True, [1, 2], True, [4, 5]]

    def test_ctrl_c_is_raised_and_loses_nothing(self, ends):
        rx, tx = ends
        for step in range(3):
            tx.send(step)
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            rx.receive_many(5, at_least=5)
        tx.send(3)
        assert select.select([rx], [], [], 0)[0]
        assert (rx.size(), rx.receive(), rx.receive_many(5)[0].tolist()) == (4, 0, [1, 2, 3])

    def test_dicts_match_by_key(self, ends):
        rx, tx = ends
        tx.send({"a": 0, "b": {"x": np.zeros(1), np.int64(1): 0.5}})
        tx.send({"b": {np.int64(1): 1.5, "x": np.ones(1)}, "a": 1})
        tx.send({"a": 2, "b": {"x": np.zeros(1), np.int64(2): 0.5}})
        inner = {"x": np.array([[0.0], [1.0]]), np.int64(1): np.array([0.5, 1.5])}
        assert_same(rx.receive_many(9)[0], {"a": np.array([0, 1]), "b": inner})
        assert list(rx.receive_many(9)[0]["b"]) == ["x", 2]

    @pytest.mark.parametrize(
        "values",
        [
            [2**53 + 1, 0.5],
            [np.int64(2**60 + 1), np.float32(1)],
            [np.uint64(2**63 + 1), np.int64(-1)],
            [np.uint64(2**63 + 1), 1],
            [2**70 + 1, np.float64(1)],
            [np.int64(1), "text"],
        ],
        ids=repr,
    )
    def test_no_integer_is_rounded(self, ends, values):
        rx, tx = ends
        for value in values:
            tx.send(value)
        got = rx.receive_many(2)[0]
        assert int(got[0]) == int(values[0]) and not isinstance(got[0], str)


@pytest.mark.parametrize(
    "receive", [ringfeed.Receiver.receive, lambda rx: rx.receive_many(1)[0][0]]
)
def test_ctrl_c_during_unpickling_leaves_the_dataset_and_an_error_drops_it(ends, receive):
    rx, tx = ends
    Raising.errors[:] = [KeyboardInterrupt(), ZeroDivisionError()]
    tx.send(Raising())
    tx.send(Raising())
    for kind in (ZeroDivisionError, KeyboardInterrupt):
        with pytest.raises(kind):
            receive(rx)
    assert (receive(rx), rx.size()) == ("loaded", 0)


def test_an_iterator_goes_on_after_a_lane_fails():
    with ringfeed.Receiver(senders=1) as rx:
        ringfeed.Sender(rx.handle).abort()
        datasets = iter(rx)
        for _ in range(2):  # It never turns into a clean end.
            with pytest.raises(ringfeed.SenderAborted):
                next(datasets)


ENDINGS = {
    "with": "with receiver() as rx: work(rx)",
    "global": "rx = receiver(); work(rx)",
    "no take_over": "rx = ringfeed.Receiver(NAME); work(rx)",
    "child": "p = multiprocessing.Process(target=lambda: work(receiver())); p.start(); p.join()",
}


def start_receiver(name, how, last_line):
    code = f"""
        import multiprocessing, sys, ringfeed
        NAME = {name!r}
        receiver = lambda: ringfeed.Receiver(NAME, take_over=True)
        def work(rx):
            rx.receive(), rx.receive()
            {last_line}
        {ENDINGS[how]}
    """
    return subprocess.Popen(python_command(code), env=environment(), stderr=subprocess.DEVNULL)


@pytest.mark.parametrize("how", ENDINGS)
def test_a_receiver_that_dies_of_an_exception_has_a_successor(name, how):
    first = start_receiver(name, how, "raise RuntimeError('a bug')")
    with ringfeed.Sender(name, await_restart=PATIENCE) as tx:
        for step in range(3):
            tx.send(np.full(10_000, step))
        first.wait()
        with ringfeed.Receiver(name, take_over=True) as rx:
            assert [set(rx.receive(PATIENCE)) for _ in range(2)] == [{1}, {2}]
            tx.finish()


@pytest.mark.parametrize(("how", "last_line"), [("with", "sys.exit(0)"), ("global", "pass")])
def test_one_that_ends_well_has_none(name, how, last_line):
    first = start_receiver(name, how, last_line)
    with contextlib.closing(ringfeed.Sender(name, await_restart=None)) as tx:
        tx.send(0)
        tx.send(1)
        first.wait()
        with pytest.raises(ringfeed.ReceiverGone, match="has closed"):
            tx.send(2)


def discard_a_reservation(tx):
    with contextlib.suppress(KeyError), tx.reserve({"x": (1 << 20, "uint8")}):
        raise KeyError


def time_out(tx):
    with pytest.raises(TimeoutError):
        tx.send(np.zeros(1 << 24), timeout=0.01)


@pytest.mark.parametrize("then", [discard_a_reservation, time_out, lambda _: sys.exit(0)])
def test_a_clean_finish_is_never_an_abort_nor_two_ends(then):
    with ringfeed.Receiver(senders=1, capacity="8MiB") as rx:
        with contextlib.suppress(SystemExit), ringfeed.Sender(rx.handle) as tx:
            tx.finish()
            then(tx)
        assert list(rx) == []
        for _ in range(2):
            with pytest.raises(TimeoutError):
                rx.receive(0.05)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("size", [10, 1 << 20])
def test_no_write_to_a_broadcast_crashes_or_reaches_another(size):
    with (
        ringfeed.Receiver(receivers=2) as first,
        ringfeed.Receiver(first.handle) as second,
        ringfeed.Sender(first.handle) as tx,
    ):
        for step in range(6):
            tx.send([torch.full((size,), step), np.full(size, step)])
            for rx in (first, second):
                tensor, array = rx.receive()
                assert tensor.max() == array.max() == step and not array.flags.writeable
                tensor.add_(100)
                torch.from_numpy(array).add_(100)


class HoldsDescriptor:
    def __reduce__(self):
        return print, (FORK.reducer.DupFd(0),)


@pytest.mark.parametrize("make", [lambda: FORK.Pipe()[0], HoldsDescriptor])
def test_an_object_that_holds_a_descriptor_is_refused(ends, make):
    for send in (ends[1].send, ringfeed.encode):
        with pytest.raises(TypeError, match="file descriptor"):
            send({"pipe": make()})

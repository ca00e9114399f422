"""A random program against a model of the channel API. It keeps views, forks, raises and restarts.

Every array that the program holds has bytes that it must show, whatever else happens.
"""

import collections
import contextlib
import os
import random

import numpy as np
import pytest
import torch
from helpers import FORK, PATIENCE

import ringfeed

SEEDS = 1000 if "RINGFEED_TEST_FULL" in os.environ else 12
STEPS = 150
SIZES = [100, 40_000, 40_000, 100_000, 300_000]
VIEWS = [
    lambda array: array,
    lambda array: array[1:],
    lambda array: np.asarray(memoryview(array)),
    lambda array: torch.from_numpy(array).numpy(),
]


class Held:
    def __init__(self, array, value):
        self.array, self.value = array, value

    def is_right(self):
        return bool((self.array == self.value).all())

    def scribble(self, value):
        if self.array.flags.writeable:
            self.array[...] = self.value = value


class Child:
    """A forked process that looks at all that it inherited, and writes over it, when told to."""

    def __init__(self, held):
        self._pipe, theirs = FORK.Pipe()
        self._process = FORK.Process(target=self._look, args=(held, theirs))
        self._process.start()
        theirs.close()

    @staticmethod
    def _look(held, pipe):
        pipe.recv()
        is_right = all(each.is_right() for each in held)
        for each in held:
            each.scribble(255)
        pipe.send(is_right)

    def end(self):
        self._pipe.send(None)
        is_right = self._pipe.recv()
        self._process.join()
        assert is_right


class Program:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.name = f"model-{os.getpid()}"
        self.capacity = self.chance.choice(["1MiB", "4MiB", "64MiB"])
        self.rx = self.open_receiver()
        self.tx = self.open_sender()
        self.waiting = (
            collections.deque()
        )  # What the receiver is to get: (value, size) or a reason.
        self.unsettled = []  # What a successor would get again, or be told is lost.
        self.held, self.children = [], []
        self.count = 0

    def open_receiver(self):
        return ringfeed.Receiver(self.name, max_senders=1, capacity=self.capacity, take_over=True)

    def open_sender(self):
        return ringfeed.Sender(self.name, await_restart=PATIENCE)

    def next_value(self):
        self.count += 1
        return self.count % 250

    def has_room(self, size):
        """Whether a send must not wait, whatever is kept. Blocks can be twice what is asked."""
        datasets = [each[1] for each in self.waiting if isinstance(each, tuple)]
        return len(datasets) < 2 and (not datasets or 2 * (sum(datasets) + size) < 500_000)

    def send(self):
        value, size = self.next_value(), self.chance.choice(SIZES)
        if self.has_room(size):
            self.tx.send({"x": np.full(size, value, np.uint8)}, timeout=0)
            self.waiting.append((value, size))

    def reserve(self):
        value, size = self.next_value(), self.chance.choice(SIZES)
        if not self.has_room(size):
            return
        ending = self.chance.choice(["commit", "commit", "commit", "raise", "abort", "fork"])
        with (
            contextlib.suppress(KeyError),
            self.tx.reserve({"x": (size, "uint8")}, timeout=0) as batch,
        ):
            batch["x"][...] = value
            if self.chance.random() < 0.6:
                self.held.append(Held(self.chance.choice(VIEWS)(batch["x"]), value))
                batch = None
            if ending == "fork":
                self.fork()
            if ending == "abort":
                self.replace_sender()
            if ending in ("raise", "abort"):
                raise KeyError
            self.waiting.append((value, size))
        # A sealed array is the batch itself, so the receiver must not write to that one.
        if batch is not None and self.chance.random() < 0.5:
            self.held.append(Held(batch["x"], value))
            if ending in ("commit", "fork"):
                self.waiting[-1] += ("sealed",)

    def replace_sender(self):
        if sum(isinstance(each, str) for each in self.waiting) < 2:
            self.waiting.append(reason := f"reason {self.count}")
            self.tx.abort(reason)
            self.tx = self.open_sender()

    def receive(self):
        self.unsettled = []
        if not self.waiting:
            with pytest.raises(TimeoutError):
                self.rx.receive(0)
        elif isinstance(self.waiting[0], str):
            with pytest.raises(ringfeed.SenderAborted, match=self.waiting.popleft()):
                self.rx.receive(0)
            self.unsettled = None
        elif self.chance.random() < 0.3:
            rows = self.rx.receive_many(3, 0)[0]["x"]
            self.unsettled = [self.waiting.popleft() for _ in rows]
            assert [(*set(row), len(row)) for row in rows] == [each[:2] for each in self.unsettled]
            if self.waiting and isinstance(self.waiting[0], str):
                self.unsettled = None
        else:
            self.unsettled = [self.waiting.popleft()]
            value, size, *sealed = self.unsettled[0]
            held = Held(self.rx.receive(0)["x"], value)
            assert held.is_right() and len(held.array) == size
            held.array = self.chance.choice(VIEWS)(held.array)
            if sealed:
                held.scribble = lambda _: None
            if self.chance.random() < 0.6:
                self.held.append(held)

    def replace_receiver(self):
        if self.unsettled is None:
            return
        with contextlib.suppress(KeyError), self.rx:
            raise KeyError
        self.rx = self.open_receiver()
        for value, size, *_ in self.unsettled:
            with contextlib.suppress(ringfeed.DatasetLost):
                array = self.rx.receive(0)["x"]
                assert (*set(array), len(array)) == (value, size)
        del self.unsettled[:-1]

    def scribble(self):
        if self.held:
            self.receive()  # A successor would see a write to the last dataset.
            self.chance.choice(self.held[:-1] or [Held(np.zeros(1), 0)]).scribble(251)

    def drop(self):
        self.held = self.chance.sample(self.held, len(self.held) // 2)

    def fork(self):
        if len(self.children) < 3:
            self.children.append(Child(self.held))
        else:
            self.children.pop(0).end()

    def run(self):
        steps = [self.send] * 3 + [self.reserve] * 5 + [self.receive] * 8
        steps += [self.scribble] * 2 + [self.drop, self.fork]
        steps += [self.replace_sender, self.replace_receiver]
        try:
            for _ in range(STEPS):
                self.chance.choice(steps)()
                assert all(each.is_right() for each in self.held)
        finally:
            self.rx.close()
            self.tx.close()
            for child in self.children:
                child.end()
        assert all(each.is_right() for each in self.held)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_program_sees_what_the_model_says(seed):
    Program(seed).run()

"""The accounts: a Ledger for each set of workers, and Books that gather one loader's ledgers."""

import collections
import dataclasses
import os
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._native import Meter
from . import stages
from .readings import NOTHING, Account, Reading, Setting
from .report import Bulletin, Report
from .stages import BETWEEN, DEVICE, MODEL, SAMPLER, WAITING, WALL, Slowest

_MOST_SLOWEST = 5
_MOST_EPOCHS = 1000
_POSTING_SECONDS = 1.0
_STATS = (
    "ring_bytes",
    "copied_bytes",
    "pickled_bytes",
    "device_bytes",
    "refused_pins",
    "batches",
    "worker_copied_bytes",
    "restarts",
    "shared_batches",
    "trainer_wait_seconds",
    "worker_wait_seconds",
)


class Ledger:
    """The trainer counts on `meter`, and each worker in its own row of `rows`."""

    def __init__(
        self, books: "Books", setting: Setting, at_end: Callable[[], None] = lambda: None
    ) -> None:
        """`at_end` is called as each epoch ends, or is left."""
        self._times = stages.no_times()
        self.meter = Meter(self._times, WAITING)
        self.overlapped = stages.no_counts()
        self.rows: NDArray[np.void] = np.zeros(0, stages.ROW)
        self.numbers: list[int] = []
        """Of the workers that are at work."""
        self.counters: list[Callable[[], Mapping[str, float]]] = []
        """Further totals, from the channel and the device."""
        self.taken = self.starts = self.restarts = self.worker_copied_bytes = 0
        self.shared_batches = 0
        self.account = Account(setting)
        self.books = books
        self._at_end = at_end
        self._owner = os.getpid()
        self._is_in_epoch = False
        self._epoch_start = NOTHING
        for each in filter(None, (books, books.parent)):
            each.open_ledgers.add(self)

    def open_epoch(self) -> None:
        self.close_epoch()
        self.meter.lap(BETWEEN)
        self.meter.forget_slowest()
        self.account = dataclasses.replace(self.account, reading=NOTHING, slowest=[], first_wait=0)
        self._is_in_epoch = True
        self.books.add_epoch(self)

    def close_epoch(self) -> None:
        """What the workers do from here on counts for the next epoch."""
        if self._is_in_epoch:
            self._epoch_start = self.update()
            self._is_in_epoch = False
            self._at_end()

    def leave_epoch(self) -> None:
        """The trainer has stopped in the middle. With no workers, it may yet go on."""
        self._at_end()
        self.update()

    def close(self) -> None:
        self.rows = self.rows.copy()  # The mapping holds a descriptor.
        for each in filter(None, (self.books, self.books.parent)):
            if self in each.open_ledgers:
                each.open_ledgers.discard(self)
                each.closed_totals.update(self.totals())

    def update(self) -> Reading:
        reading = self.read()
        if self._is_in_epoch and os.getpid() == self._owner:
            self.account.reading = reading.since(self._epoch_start)
            self.account.private_bytes = self.rows["private_bytes"][self.numbers].tolist()
        return reading

    def read(self) -> Reading:
        workers, made = self.rows["times"].sum(0), int(self.rows["batches"].sum())
        overlapped = self.overlapped + self.rows["overlapped"].sum(0)
        fused = int(self.rows["fused"].sum())
        times = self._times.copy()
        return Reading(times, workers, self.taken, made, fused, overlapped, self.shared_batches)

    def note_start(self, pickled_bytes: int) -> None:
        self.starts += 1
        self.account.pickled_bytes = pickled_bytes
        self.meter.lap(stages.START)

    def note_first_wait(self) -> None:
        if self._epoch_start is not NOTHING:  # New workers have no earlier epoch to work ahead in.
            self.meter.lap(WAITING)
            self.account.first_wait = self.read().since(self._epoch_start).trainer[WAITING, WALL]

    def note_slowest(self, samples: Slowest) -> None:
        both = sorted(self.account.slowest + samples, key=lambda each: -each[0])
        self.account.slowest = both[:_MOST_SLOWEST]

    def totals(self) -> dict[str, float]:
        reading = self.read()
        trainer, workers = reading.trainer[:, WALL].tolist(), len(self.numbers)
        idle = float(reading.workers[WAITING, WALL]) / workers if workers else trainer[MODEL]
        return {key: count for each in self.counters for key, count in each().items()} | {
            "batches": self.taken,
            "restarts": self.restarts,
            "shared_batches": self.shared_batches,
            "worker_copied_bytes": self.worker_copied_bytes,
            "trainer_wait_seconds": sum(trainer[SAMPLER : DEVICE + 1]) + trainer[WAITING],
            "worker_wait_seconds": idle,
            "model_seconds": trainer[MODEL],
        }


class Books:
    """Gives `stats()` from every ledger that there has been, and `report()` from their epochs."""

    def __init__(self, parent: "Books | None" = None) -> None:
        self.parent = parent
        self.open_ledgers: weakref.WeakSet[Ledger] = weakref.WeakSet()
        self.closed_totals: collections.Counter[str] = collections.Counter()
        self.epochs: collections.deque[tuple[int, Account]] = collections.deque(maxlen=_MOST_EPOCHS)
        self.posting_due = 0.0
        self._latest: weakref.ref[Ledger] | None = None
        self._bulletin = Bulletin()

    def add_epoch(self, ledger: Ledger) -> None:
        self.epochs.append((self.epochs[-1][0] + 1 if self.epochs else 0, ledger.account))
        self._latest = weakref.ref(ledger)
        self.posting_due = self.posting_due or time.monotonic() + _POSTING_SECONDS

    def stats(self) -> dict[str, Any]:
        totals = self.closed_totals.copy()
        for ledger in list(self.open_ledgers):
            totals.update(ledger.totals())
        # Workers that idle while the trainer is in the loader wait for the sampler, not the model.
        totals["worker_wait_seconds"] = min(totals["worker_wait_seconds"], totals["model_seconds"])
        workers_are_slow = totals["trainer_wait_seconds"] > totals["worker_wait_seconds"]
        bottleneck = ("workers" if workers_are_slow else "trainer") if totals["batches"] else None
        return {**{key: totals[key] for key in _STATS}, "bottleneck": bottleneck}

    def report(self) -> Report:
        self._update()
        return Report.of([each for each in self.epochs if each[1].reading.taken])

    def post(self) -> None:
        self.posting_due = time.monotonic() + _POSTING_SECONDS
        self._update()
        if latest := next((each for _, each in reversed(self.epochs) if each.reading.taken), None):
            self._bulletin.post(latest)

    def _update(self) -> None:
        if ledger := self._latest and self._latest():
            ledger.update()


PROCESS = Books()
"""The totals of all the loaders in this process."""
os.register_at_fork(after_in_child=PROCESS.open_ledgers.clear)
os.register_at_fork(after_in_child=PROCESS.closed_totals.clear)
_of_loaders: dict[int, Books] = {}


def books_of(loader: object) -> Books:
    """Kept outside the loader, which may be another library's, unhashable, copied or pickled."""
    if id(loader) not in _of_loaders:
        weakref.finalize(loader, _of_loaders.pop, id(loader), None).atexit = False
        _of_loaders[id(loader)] = Books(PROCESS)
    return _of_loaders[id(loader)]

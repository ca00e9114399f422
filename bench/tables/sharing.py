"""A million Python records: what eight workers add to the memory, and the time to read one."""

import pickle
import random
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import ringfeed.torch
from bench.cases import Case, Plan, Reading, TrialError
from bench.isolation import isolated
from bench.loaders.memory import Gauge

PACKAGES = ("torch", "numpy")
RECORDS = 1_200_000
EPOCHS = 3
WORKERS = 8
BATCH = 256


def make_records(count: int) -> list[dict[str, Any]]:
    return [
        {
            "file": f"train/{n % 1000:04}/{n:08}.jpg",
            "label": n % 1000,
            "box": [n / 7, 2.0, n / 3, 4.0],
        }
        for n in range(count)
    ]


class FlatBuffer:
    """What people write by hand: all the pickles in one array, and their ends in another."""

    def __init__(self, records: list[Any]) -> None:
        pickles = [pickle.dumps(each, -1) for each in records]
        self._ends = np.cumsum([0, *map(len, pickles)])
        self._bytes = memoryview(b"".join(pickles))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Any:
        return pickle.loads(self._bytes[self._ends[index] : self._ends[index + 1]])


class Labels:
    def __init__(self, records: Any) -> None:
        self.records = records

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Any:
        record = self.records[index]
        return record["label"], len(record["file"]) + sum(record["box"])


def _job(is_shared: bool, kind: Any) -> Reading:
    """What is added to a process that has its records, at the end of each epoch."""
    dataset = Labels(make_records(RECORDS))
    gauge = Gauge()
    if is_shared:
        ringfeed.share(dataset, quiet=True)
    before_workers = gauge.added_mib()
    loader = kind(dataset, BATCH, shuffle=True, num_workers=WORKERS, persistent_workers=True)
    added = []
    for _ in range(EPOCHS):
        if sum(int(labels.sum()) for labels, _ in loader) != RECORDS * 999 // 2:
            raise TrialError("an epoch did not have each record once")
        added.append(gauge.added_mib())
    return {"first_mib": added[0], "last_mib": added[-1], "workers_mib": added[-1] - before_workers}


def _read(rows: Any) -> Reading:
    indices = random.sample(range(RECORDS), 200_000)
    start = time.perf_counter()
    for index in indices:
        rows[index]
    return {"read_us": (time.perf_counter() - start) / len(indices) * 1e6}


def cases(plan: Plan) -> Iterator[Case]:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    ours, stock = ringfeed.torch.DataLoader, torch.utils.data.DataLoader
    jobs = {"share": (True, ours), "share, stock loader": (True, stock), "stock": (False, stock)}
    trials: dict[str, Callable[[], Reading]] = {
        name: partial(isolated, _job, *job, time_limit=240) for name, job in jobs.items()
    }
    yield Case("share", "memory", trials, most_rounds=3)
    records = make_records(RECORDS)
    readers = {"share": ringfeed.share(records), "flat buffer": FlatBuffer(records)}
    yield Case("share", "reading", {name: partial(_read, rows) for name, rows in readers.items()})

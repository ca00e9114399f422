"""The wait for each epoch's first batch, when four workers are spawned with 300,000 records."""

import json
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from bench.cases import Case, Plan, Reading, TrialError

PACKAGES = ("torch",)
RECORDS = 300_000
WORKERS = 4


class Records:
    def __init__(self) -> None:
        self.records = [
            {"file": f"train/{n % 1000:04}/{n:08}.jpg", "label": n % 1000, "box": [n / 7, 2.0]}
            for n in range(RECORDS)
        ]

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Any:
        return torch.tensor(self.records[index]["box"]), self.records[index]["label"]


def _train(contender: str, method: str) -> Reading:
    """The first wait begins as the loader is made."""
    warnings.filterwarnings("ignore", "This DataLoader will create")
    kind = torch.utils.data.DataLoader
    if contender == "ringfeed":
        from ringfeed.torch import DataLoader as kind
    dataset, waits = Records(), []
    start = time.perf_counter()
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=64 * 20)
    loader = kind(dataset, 64, sampler=sampler, num_workers=WORKERS, multiprocessing_context=method)
    for _ in range(2):
        arrivals = [time.perf_counter() for _ in loader]
        waits.append(arrivals[0] - start)
        start = time.perf_counter()
    return {"first_seconds": waits[0], "later_seconds": waits[1]}


def _trial(contender: str, method: str) -> Reading:
    command = [sys.executable, "-m", __name__, contender, method]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    if done.returncode != 0:
        raise TrialError(done.stderr)
    return json.loads(done.stdout)


def cases(plan: Plan) -> Iterator[Case]:
    for method in ("spawn", "forkserver"):
        trials = {name: partial(_trial, name, method) for name in ("ringfeed", "stock")}
        yield Case("start", method, trials, most_rounds=3)


if __name__ == "__main__":
    print(json.dumps(_train(*sys.argv[1:])))

"""Small arrays in a file, with a sleep before each read that stands for a remote store."""

import random
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.jobs.job import Job

SAMPLES = 4096
SHAPE = 3, 32, 32
MEDIAN_WAIT = 0.01


class Remote:
    def __init__(self, path: Path) -> None:
        self.path = path
        chance = random.Random(0)
        self.waits = [MEDIAN_WAIT * chance.lognormvariate(0, 0.5) for _ in range(SAMPLES)]

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> Any:
        time.sleep(self.waits[index])
        size = SHAPE[0] * SHAPE[1] * SHAPE[2]
        with self.path.open("rb") as file:
            file.seek(index * size)
            pixels = np.frombuffer(file.read(size), np.uint8)
        return pixels.reshape(SHAPE) / np.float32(255), index


def job(path: Path) -> Job:
    np.random.default_rng(0).integers(0, 256, (SAMPLES, *SHAPE), np.uint8).tofile(path)
    return Job(
        dataset=partial(Remote, path),
        dataset_with_options=partial(Remote, path),
        samples=SAMPLES,
        batch_size=16,
        epochs=5,
        width=64,
        has_slow_samples=True,
        waits=True,
    )

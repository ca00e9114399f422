"""Times a whole run of one job, in a process of its own."""

import dataclasses
import gc
import itertools
import sys
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from bench.cases import Reading, TrialError
from bench.isolation import isolated
from bench.jobs import tasks
from bench.jobs.contenders import Loader
from bench.jobs.job import Job
from bench.loaders.memory import Peak

TIME_LIMIT = 180
PAGE = 4096


def time_job(loader: Loader, job: Job) -> Reading:
    """Rates are in samples a second."""
    peak = Peak()
    ends = isolated(_run, loader, job, watch=peak.sample, time_limit=TIME_LIMIT)
    return {
        "rate": job.epochs * job.samples / ends[-1],
        "later_rate": (job.epochs - 1) * job.samples / (ends[-1] - ends[0]),
        "whole_mib": peak.added_mib,
    }


def estimate_seconds(loader: Loader, job: Job) -> float:
    """Of the whole run, from its first few epochs."""
    brief = dataclasses.replace(job, epochs=max(job.epochs // 3, 2))
    ends = isolated(_run, loader, brief, time_limit=TIME_LIMIT)
    return ends[0] + (ends[-1] - ends[0]) * (job.epochs - 1) / (brief.epochs - 1)


def _run(loader: Loader, job: Job) -> list[float]:
    """When each epoch ended, counted from before the dataset was made."""
    sys.modules["__main__"] = tasks  # A spawned worker imports that, and ours has every suite.
    gc.freeze()  # Or a collection would walk, and so copy, all that the suite has imported.
    torch.set_num_threads(1)
    start, ends, seen = time.perf_counter(), [], []
    epochs = loader(job)
    for batches in itertools.islice(epochs, job.epochs):
        seen.append(_train(batches))
        ends.append(time.perf_counter() - start)
    for numbers in seen:
        if not np.array_equal(np.sort(np.concatenate(numbers)), np.arange(job.samples)):
            raise TrialError("an epoch did not have each sample once")
    return ends


def _train(batches: Iterable[Any]) -> list[np.ndarray]:
    """Touches each page, so that no loader leaves its page faults uncounted."""
    seen = []
    for batch in batches:
        *inputs, numbers = map(np.asarray, batch)
        for array in inputs:
            array.reshape(-1)[:: PAGE // array.itemsize].sum()
        seen.append(numbers.copy())
    return seen

"""Times a whole run of one job, in a process of its own."""

import gc
import itertools
import sys
import time
from typing import Any

import numpy as np
import torch

from bench.cases import Reading, TrialError
from bench.isolation import isolated
from bench.jobs import tasks
from bench.jobs.contenders import Epochs, Loader
from bench.jobs.job import PAGE, Job
from bench.loaders.memory import Peak

TIME_LIMIT = 180
PILOT_SECONDS = 2

_running: list[Epochs] = []  # Kept until the trial is ended, as some loaders take seconds to stop.


def time_job(loader: Loader, job: Job) -> Reading:
    """Rates are in samples a second."""
    peak = Peak()
    ends = isolated(_run, loader, job, watch=peak.sample, time_limit=TIME_LIMIT)
    return {
        "rate": job.epochs * job.samples / ends[-1],
        "first_rate": job.samples / ends[0],
        "later_rate": (job.epochs - 1) * job.samples / (ends[-1] - ends[0]),
        "whole_mib": peak.added_mib,
    }


def estimate_seconds(loader: Loader, job: Job) -> float:
    """Of a whole run, from its start-up and its pace just after."""
    return isolated(_estimate, loader, job, time_limit=TIME_LIMIT)


def _begin(loader: Loader, job: Job) -> tuple[float, Epochs]:
    """The clock starts before the dataset is made."""
    sys.modules["__main__"] = tasks  # A spawned worker imports that, and ours has every suite.
    gc.freeze()  # Or a collection would walk, and so copy, all that the suite has imported.
    torch.set_num_threads(1)
    start = time.perf_counter()
    _running.append(loader(job))
    return start, itertools.islice(_running[-1], job.epochs)


def _run(loader: Loader, job: Job) -> list[float]:
    """When each epoch ended."""
    start, epochs = _begin(loader, job)
    ends, seen = [], []
    for batches in epochs:
        seen.append(list(map(_train, batches)))
        ends.append(time.perf_counter() - start)
    for numbers in seen:
        if not np.array_equal(np.sort(np.concatenate(numbers)), np.arange(job.samples)):
            raise TrialError("an epoch did not have each sample once")
    return ends


def _estimate(loader: Loader, job: Job) -> float:
    start, epochs = _begin(loader, job)
    arrivals = []
    for batch in itertools.chain.from_iterable(epochs):
        _train(batch)
        arrivals.append(time.perf_counter() - start)
        if arrivals[-1] > arrivals[0] + PILOT_SECONDS:
            break
    pace = (arrivals[-1] - arrivals[0]) / (len(arrivals) - 1)
    return arrivals[0] + pace * (job.epochs * job.samples / job.batch_size - 1)


def _train(batch: Any) -> np.ndarray:
    """Touches each page, so that no loader leaves its page faults uncounted."""
    *inputs, numbers = map(np.asarray, batch)
    for array in inputs:
        array.reshape(-1)[:: PAGE // array.itemsize].sum()
    return numbers.copy()

"""One loader on one workload, in a process of its own."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
import torch
from contenders import Contender
from workloads import Workload

WARM_UP = 8
LEAST_SECONDS = 0.7


@dataclass
class Timing:
    batches_per_second: float
    trainer_cpu_ms: float
    """For each batch: all of the trainer's threads, less its reading of the batch."""
    first_batch_ms: float


def read(batch: Any) -> None:
    """Touches every byte, as a training step would."""
    for array in batch.values() if isinstance(batch, dict) else batch:
        if isinstance(array, torch.Tensor) and array.is_cuda:
            array.max()
        else:
            np.bitwise_or.reduce(np.asarray(array).reshape(-1).view(np.uint64))


def time_loader(contender: Contender, work: Workload, workers: int) -> Timing:
    start = time.perf_counter()
    batches = contender(work, workers)
    read(next(batches))
    first = time.perf_counter() - start
    for batch in itertools.islice(batches, WARM_UP):
        read(batch)

    count, reading = 0, 0.0
    start, cpu_start = time.perf_counter(), time.process_time()
    for batch in batches:
        before = time.thread_time()
        read(batch)
        reading += time.thread_time() - before
        count += 1
        if count >= work.batches and time.perf_counter() - start >= LEAST_SECONDS:
            break
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu_start
    return Timing(count / seconds, 1e3 * (cpu - reading) / count, 1e3 * first)


def load_some(contender: Contender, work: Workload, workers: int, count: int) -> None:
    for batch in itertools.islice(contender(work, workers), count):
        read(batch)


def isolated(function: Callable[..., Any], *arguments: Any, watch_memory: bool = False) -> Any:
    """The result of the call, or with `watch_memory` the peak PSS of all its processes, in MiB."""
    context = multiprocessing.get_context("fork")
    results, outlet = context.Pipe(duplex=False)

    def run() -> None:
        os.setpgid(0, 0)
        result = function(*arguments)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Some peers complain as they are ended.
        outlet.send(result)

    child = context.Process(target=run)
    child.start()
    outlet.close()
    peak = 0
    try:
        while not results.poll(0.01 if watch_memory else None):
            peak = max(peak, _pss_of_family(child.pid))
        result = results.recv()
    finally:
        child.join(3)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # Some peers never end their workers.
        child.join()
    return peak / 2**20 if watch_memory else result


def _pss_of_family(pid: int) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        trainer = psutil.Process(pid)
        for each in (trainer, *trainer.children(recursive=True)):
            total += each.memory_full_info().pss
    return total

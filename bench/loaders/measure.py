"""One loader on one workload, in a process of its own."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import re
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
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


@dataclass
class Memory:
    pss: float
    """In MiB. It misses shared memory that is on its way, and so mapped by no process."""
    whole: float
    """The same, with all the shared memory that the machine has gained."""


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


def load_some(contender: Contender, work: Workload, workers: int, count: int, step: float) -> None:
    for batch in itertools.islice(contender(work, workers), count):
        read(batch)
        time.sleep(step)


def isolated(function: Callable[..., Any], *arguments: Any, watch_memory: bool = False) -> Any:
    """The result of the call, or with `watch_memory` the peak Memory of all its processes."""
    context = multiprocessing.get_context("fork")
    results, outlet = context.Pipe(duplex=False)

    def run() -> None:
        os.setpgid(0, 0)
        signal.alarm(600)  # So that a peer that hangs ends the run.
        result = function(*arguments)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Some peers complain as they are ended.
        outlet.send(result)
        gc.collect()  # Lets them remove their shared memory.

    child = context.Process(target=run)
    child.start()
    outlet.close()
    shared_before = psutil.virtual_memory().shared
    peak = Memory(0, 0)
    try:
        while not results.poll(0.01 if watch_memory else None):
            now = _memory_of_family(child.pid, shared_before)
            peak = Memory(max(peak.pss, now.pss), max(peak.whole, now.whole))
        result = results.recv()
    finally:
        child.join(3)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # Some peers never end their workers.
        child.join()
    return peak if watch_memory else result


def _memory_of_family(pid: int, shared_before: int) -> Memory:
    shared = (psutil.virtual_memory().shared - shared_before) / 1024
    pss = mapped = 0
    with contextlib.suppress(psutil.Error, OSError):
        trainer = psutil.Process(pid)
        for each in (trainer, *trainer.children(recursive=True)):
            text = Path(f"/proc/{each.pid}/smaps_rollup").read_text()
            fields = dict(re.findall(r"(\w+): +(\d+)", text))
            pss += int(fields.get("Pss", 0))
            mapped += int(fields.get("Pss_Shmem", 0))
    return Memory(pss / 1024, (pss - mapped + shared) / 1024)

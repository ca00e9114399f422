"""Times jobs that start together, each in a process of its own."""

import contextlib
import gc
import itertools
import signal
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import numpy as np
import psutil
import torch

from bench.cases import Reading, TrialError
from bench.isolation import FORK, isolated
from bench.jobs.job import PAGE, Job
from bench.loaders.memory import Peak

TIME_LIMIT = 90

Batch = Sequence[torch.Tensor]
Loader = Iterable[Batch]


@dataclass(frozen=True)
class Sweep:
    loader: Callable[[Job], Loader]
    """Each job calls this for itself."""
    jobs: int
    has_slow_job: bool = False
    """One job more, which takes a batch for every two of the first job's, and is not timed."""
    server: Callable[[Job, int], None] | None = None
    """Runs in a further process, and is told how many jobs there are."""
    prepare: Callable[[], None] = lambda: None
    """Runs before the processes are forked, and is not timed."""


@dataclass(frozen=True)
class Run:
    reading: Reading
    digests: list[int]
    """Of the batches, which were the same in every job."""


def time_sweep(sweep: Sweep, job: Job) -> Run:
    """Rates are in samples a second for each job, until the last job has ended."""
    peak = Peak()
    run = isolated(lambda: _Trial(sweep, job).run(), watch=peak.sample, time_limit=TIME_LIMIT)
    return Run(run.reading | {"whole_mib": peak.added_mib}, run.digests)


class _Trial:
    """No process ends until the trial is ended, so that the CPU of each can be read."""

    def __init__(self, sweep: Sweep, job: Job) -> None:
        self._sweep, self._job = sweep, job
        everyone, batches = sweep.jobs + sweep.has_slow_job, job.samples // job.batch_size
        self._digests = [FORK.RawArray("I", job.epochs * batches) for _ in range(everyone)]
        self._taken = FORK.RawArray("I", everyone)
        self._slow_steps = FORK.Semaphore(0)
        self._start = FORK.RawValue("d")
        self._all_forked = FORK.Barrier(everyone + bool(sweep.server), action=self._start_clock)
        self._processes: list[BaseProcess] = []

    def run(self) -> Run:
        sweep, job = self._sweep, self._job
        sweep.prepare()
        gc.freeze()  # Or a collection would walk, and so copy, all that the suite has imported.
        reports = [self._fork(self._train, number) for number in range(len(self._digests))]
        if sweep.server:
            self._fork(sweep.server, job, sweep.jobs)
        ends = np.max([self._await(each) for each in reports[: sweep.jobs]], axis=0).tolist()
        cpu, taken = _cpu_of_descendants(), list(self._taken)

        digests = list(self._digests[0])
        if any(own[:n] != digests[:n] for own, n in zip(self._digests, taken, strict=True)):
            raise TrialError("the jobs did not get the same batches")
        reading = {
            "rate": job.epochs * job.samples / ends[-1],
            "later_rate": (job.epochs - 1) * job.samples / (ends[-1] - ends[0]),
            "cpu_seconds": cpu,
        }
        if sweep.has_slow_job:
            reading["slow_pace"] = taken[-1] / taken[0]
        return Run(reading, digests)

    def _start_clock(self) -> None:
        self._start.value = time.monotonic()

    def _fork(self, work: Callable[..., object], *arguments: object) -> Connection:
        report, outlet = FORK.Pipe(duplex=False)

        def main() -> None:
            signal.alarm(2 * TIME_LIMIT)  # In case the suite is killed.
            torch.set_num_threads(1)
            self._all_forked.wait()
            try:
                outlet.send(work(*arguments))
            except TrialError as error:
                outlet.send(error)
            while True:
                signal.pause()

        self._processes.append(FORK.Process(target=main))
        self._processes[-1].start()
        return report

    def _await(self, report: Connection) -> list[float]:
        result = None
        while result is None:
            if not all(each.is_alive() for each in self._processes):
                raise TrialError("a job or its server crashed")
            with contextlib.suppress(EOFError):
                result = report.recv() if report.poll(0.25) else None
        if isinstance(result, TrialError):
            raise result
        return result

    def _train(self, number: int) -> list[float]:
        """When each epoch ended."""
        job, steps = self._job, itertools.count(1)
        self._loader = self._sweep.loader(job)  # Kept, and its workers with it.
        ends, seen = [], []
        for _ in range(job.epochs):
            seen.append([])
            for batch, step in zip(self._loader, steps, strict=False):
                seen[-1] += batch[-1].tolist()
                self._digests[number][step - 1] = _digest(batch)
                self._taken[number] = step
                if number == self._sweep.jobs:
                    self._slow_steps.acquire()
                elif number == 0 and step % 2 == 0:
                    self._slow_steps.release()
            ends.append(time.monotonic() - self._start.value)
        if any(sorted(numbers) != list(range(job.samples)) for numbers in seen):
            raise TrialError("an epoch did not have each sample once")
        return ends


def _digest(batch: Batch) -> int:
    """Of the samples' numbers and a word of each page, which the other suites' trainers read."""
    *inputs, numbers = map(np.asarray, batch)
    words = (array.reshape(-1)[:: PAGE // array.itemsize] for array in inputs)
    return zlib.crc32(b"".join(each.tobytes() for each in (numbers, *words)))


def _cpu_of_descendants() -> float:
    """In seconds, with that of the children which they have already reaped."""
    seconds = 0.0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds

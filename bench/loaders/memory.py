"""The peak memory of all of a loader's processes."""

import contextlib
import itertools
import math
import os
import re
import time
from pathlib import Path

import psutil

from bench.cases import Reading
from bench.isolation import isolated
from bench.loaders.contenders import Contender
from bench.loaders.measure import read
from bench.loaders.workloads import Workload


def peak_memory(
    contender: Contender, work: Workload, workers: int, count: int, step: float
) -> Reading:
    """PSS misses shared memory that is on its way, and so mapped by no process.

    The whole is the same with all the shared memory that the machine has gained.
    """
    peak = {"pss_mib": 0.0, "whole_mib": 0.0}
    shared_before = psutil.virtual_memory().shared

    def train() -> None:
        for batch in itertools.islice(contender(work, workers), count):
            read(batch)
            time.sleep(step)

    def sample(pid: int) -> None:
        gained = (psutil.virtual_memory().shared - shared_before) / 2**20
        pss, mapped = _pss_of_family(pid)
        peak["pss_mib"] = max(peak["pss_mib"], pss)
        peak["whole_mib"] = max(peak["whole_mib"], pss - mapped + gained)

    isolated(train, watch=sample)
    return peak


class Gauge:
    """How much this process and its descendants have grown, with all the shared memory that the
    machine has gained."""

    def __init__(self) -> None:
        self._before = self._read()

    def added_mib(self) -> float:
        return self._read() - self._before

    @staticmethod
    def _read() -> float:
        pss, mapped = _pss_of_family(os.getpid())
        return pss - mapped + psutil.virtual_memory().shared / 2**20


class Peak:
    """The most that the machine's processes have added, in private and shared pages and in page
    tables. It is for timed runs: reading a process's PSS takes milliseconds, and stalls it."""

    def __init__(self) -> None:
        earlier, self._before = math.inf, self._read()
        while self._before < earlier - 1:  # The kernel is still freeing the last trial's.
            time.sleep(0.2)
            earlier, self._before = self._before, self._read()
        self.added_mib = 0.0

    def sample(self, _: int) -> None:
        self.added_mib = max(self.added_mib, self._read() - self._before)

    @staticmethod
    def _read() -> float:
        text = Path("/proc/meminfo").read_text()
        sizes = re.findall(r"^(?:AnonPages|Shmem|PageTables): +(\d+)", text, re.MULTILINE)
        return sum(map(int, sizes)) / 1024


def _pss_of_family(pid: int) -> tuple[float, float]:
    """In MiB: all of it, and the part that is shared memory."""
    pss = mapped = 0
    with contextlib.suppress(psutil.Error, OSError):
        trainer = psutil.Process(pid)
        for each in (trainer, *trainer.children(recursive=True)):
            text = Path(f"/proc/{each.pid}/smaps_rollup").read_text()
            fields = dict(re.findall(r"(\w+): +(\d+)", text))
            pss += int(fields.get("Pss", 0))
            mapped += int(fields.get("Pss_Shmem", 0))
    return pss / 1024, mapped / 1024

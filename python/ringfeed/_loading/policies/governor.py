"""How many workers an "auto" loader has, and how many batches ahead it asks for."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..._processes.machine import Memory
from ..accounts import stages
from ..accounts.readings import NOTHING, Reading
from ..accounts.stages import COLLATE, CPU, SAMPLES, WAITED, WAITED_WITH_ROOM, WAITING, WALL, WORK
from ..accounts.verdict import FORK_SECONDS, MOST_WORKERS

MOST_AHEAD = 256
_MOST_AT_FIRST = 4  # Until it is known how much memory each takes.
_MOST_GROWTH = 8
_HEADROOM = 1.3  # Batches vary.
_STARVED = 0.02  # Of the trainer's time, spent waiting.
_IDLE = 0.1  # Of the workers' time.
_CALM_SECONDS = 3.0
_FIRST_PAUSE_SECONDS = 2.0
_RESERVE = 0.1  # Of the memory, which is left free.
_LEAST_WORKER_BYTES = 32 << 20
_MOST_BYTES_AHEAD = 2 << 30
_LEAST_WORK_SECONDS = 10.0
_ENOUGH_BATCHES = 24  # To say how long a batch takes, even if a few are slow.


def usual_number(cpus: float) -> int:
    """The number of workers to have where nothing has been measured."""
    return max(min(int(cpus) - 1, 8), min(int(cpus), 2), 1)


class Costs(NamedTuple):
    worker_bytes: float
    batch_bytes: float
    start_seconds: float = 0
    """Of CPU, for one worker."""


class _BeforeGrowth(NamedTuple):
    """The pool as it was before it last grew."""

    workers: int
    batch_seconds: float


class Governor:
    """The governor outlives its workers, so that each epoch starts where the last one ended."""

    def __init__(self, cpus: float, prefetch: int) -> None:
        self.workers = min(usual_number(cpus), _MOST_AT_FIRST)
        self.batches_foreseen = 0
        """How many the pool is expected to make, if that is known."""
        self._cpus = cpus
        self._helpers = self._shared_bytes = 0
        self._prefetch = prefetch
        self._deepened = 0
        self._worker_bytes: float = _LEAST_WORKER_BYTES
        self._most_ahead = 4 * self.workers
        self._recent = NOTHING
        self._work = self._last_pools_work = self._start_seconds = 0.0
        self._before_growth: _BeforeGrowth | None = None
        self._ceiling, self._ceiling_until, self._pause = MOST_WORKERS, 0.0, _FIRST_PAUSE_SECONDS
        self._calm_since, self._most_wanted = 0.0, 0
        self._memory, self._memory_read_at = Memory(0, 0), -math.inf

    @property
    def ahead(self) -> int:
        workers = self.workers + self._helpers
        usual = max(self._prefetch * workers, self._deepened)
        return max(min(usual, self._most_ahead, MOST_AHEAD), workers + 1)

    def sizes(self) -> tuple[int, int]:
        """How many batches each worker may have ahead, and how many workers there are."""
        return self.ahead // (self.workers + self._helpers), self.workers

    def share_machine(self, cpus: float, helpers: int, batch_bytes: int) -> None:
        """`helpers` are other jobs' workers, which make this job's batches too."""
        self._cpus, self._shared_bytes = cpus, batch_bytes
        self._helpers = min(helpers, MOST_AHEAD - MOST_WORKERS)
        if self._recent is NOTHING:
            self.workers = min(self.workers, usual_number(cpus))

    def begin_pool(self) -> None:
        self._work, self._last_pools_work, self._before_growth = 0.0, self._work, None
        self.workers = min(self.workers, self._worth_starting())

    def deepen(self, by: int) -> None:
        self._deepened = self.ahead + by

    def hold_at(self, workers: int, now: float) -> None:
        """Caps the pool for a while, which doubles each time."""
        self.workers = self._ceiling = max(workers, 1)
        self._ceiling_until = now + self._pause
        self._pause *= 2
        self._before_growth = None

    def has_seen_enough(self, period: Reading) -> bool:
        enough = max(self.workers, _ENOUGH_BATCHES if self._before_growth else 0)
        return period.taken > 0 and (period.made >= enough or period.shared >= 2 * self.ahead)

    def review(self, period: Reading, now: float, costs: Costs, read: Callable[[], Memory]) -> None:
        """`period` is the time since the last review."""
        # The mean is over the last few dozen batches, however long ago those were made.
        weight = 2 * _ENOUGH_BATCHES / (2 * _ENOUGH_BATCHES + period.made + period.shared)
        self._recent = period.plus(self._recent, weight)
        waited = stages.blocked(period.trainer[WAITING])
        is_starved = waited > _STARVED * (waited + period.trainers_own()[WALL])
        idle = period.workers[WAITING, WALL]
        too_long = _IDLE * period.workers[:, WALL].sum()
        if is_starved and period.overlapped[WAITED_WITH_ROOM] > too_long:
            self.deepen(self.ahead)
        elif is_starved and idle > too_long:
            self.deepen(self.ahead // 2)

        self._judge_growth(period, now)
        needed, affordable = self._demand()
        wanted = min(needed, affordable, self._ceiling if now < self._ceiling_until else math.inf)
        self._start_seconds = costs.start_seconds
        self._work += period.workers[WORK, WALL].sum()
        most = max(self._worth_starting(), self.workers)
        wanted = max(math.ceil(min(wanted, most) - 0.25), 1)
        is_growing = is_starved and wanted > self.workers
        if is_growing or now - self._memory_read_at >= 1:
            self._memory, self._memory_read_at = read(), now
            self._fit_memory(costs, wanted if is_growing else self.workers)

        self._most_wanted = max(self._most_wanted, wanted)
        if now - self._calm_since >= _CALM_SECONDS:
            if self._calm_since:
                self.workers = min(self.workers, self._most_wanted)
            self._calm_since, self._most_wanted = now, wanted

    def _worth_starting(self) -> int:
        """workers = sqrt(work / cost) minimises work / workers + cost * workers: the time of the
        epoch, with starting and ending. `work` is the most that has been done or is foreseen."""
        foreseen = self.batches_foreseen * _batch_seconds(self._recent) if self._recent.made else 0
        work = max(self._work, self._last_pools_work, foreseen, _LEAST_WORK_SECONDS)
        cost = FORK_SECONDS + 2 * self._start_seconds / self._cpus
        workers = min(int(math.sqrt(work / cost)), MOST_WORKERS)
        return max(workers, usual_number(self._cpus))

    def _demand(self) -> tuple[float, float]:
        """The workers that would keep up with the trainer, and those that the CPUs can carry."""
        workers, taken, made = self._recent.workers, self._recent.taken, self._recent.made
        if not made:
            return 0, 0
        cpu = workers[WORK, CPU].sum() / made
        # A wait for marked calls needs more of those at once, and no further process.
        blocked = (
            stages.blocked(workers)[[SAMPLES, COLLATE]].sum() - self._recent.overlapped[WAITED]
        )
        batch = cpu + max(blocked, 0) / made
        step, step_cpu = self._recent.trainers_own()[[WALL, CPU]] / taken + 1e-9
        # A batch takes cpu + step_cpu on the two sides, so the CPUs can make cpus / that a second.
        own_part = made / (made + self._recent.shared)
        return _HEADROOM * own_part * batch / step, self._cpus * batch / (cpu + step_cpu)

    def _fit_memory(self, costs: Costs, wanted: int) -> None:
        spare = self._memory.available - _RESERVE * self._memory.limit
        self._worker_bytes = max(self._worker_bytes, costs.worker_bytes)
        each = self._worker_bytes + 2 * self._prefetch * costs.batch_bytes
        # Workers go on growing after they start, so only half of what is spare is taken at a time.
        most = self.workers + math.floor(min(spare / 2 / each, MOST_WORKERS)) if spare > 0 else 0
        workers = max(min(wanted, most, _MOST_GROWTH * self.workers), self.workers - 1, 1)
        if workers >= 1.5 * self.workers and self._recent.made >= _ENOUGH_BATCHES:
            self._before_growth = _BeforeGrowth(self.workers, _batch_seconds(self._recent))
        self.workers = workers
        budget = min(max(spare, 0) / 4, _MOST_BYTES_AHEAD)
        self._most_ahead = int(budget / max(costs.batch_bytes, self._shared_bytes, 1))

    def _judge_growth(self, period: Reading, now: float) -> None:
        """If a disk or a server is at its limit, more workers only make each one wait longer."""
        before, self._before_growth = self._before_growth, None
        if before is None or not period.made:
            return
        gain = self.workers / _batch_seconds(period) / (before.workers / before.batch_seconds)
        if gain < 1.1:
            self.hold_at(before.workers, now)


def _batch_seconds(period: Reading) -> float:
    return float(period.workers[WORK, WALL].sum()) / period.made + 1e-9

"""What is sent, how it is checked, and how it is timed: the same for every contender."""

import time
from collections.abc import Callable

import numpy as np

WARM_UP_SECONDS = 0.1
DISTINCT = 7  # A prime, so that a stale slot of a ring does not hold the right message.


class Stream:
    """Arrays that are sent in turn, of which any two differ in every word."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.small = size <= 4096
        # As ringfeed's default: four messages, or more up to 1 MiB.
        self.depth = min(max(4, (1 << 20) // size), 1024)
        words = np.random.default_rng(0).integers(1 << 62, size=size // 8, dtype=np.int64)
        self.arrays = [words + number for number in range(DISTINCT)]
        # The cheapest way to read every byte.
        self.digest = np.ndarray.tobytes if self.small else np.add.reduce
        self.digests = [self.digest(array) for array in self.arrays]
        self.lap = DISTINCT * (16 if self.small else 1)
        """How many messages pass between two looks at the clock."""

    def warm_up(self, run_lap: Callable[[], None]) -> None:
        """Goes on until every slot has been touched."""
        self.run(run_lap, WARM_UP_SECONDS, at_least=2 * self.depth)

    def run(
        self, run_lap: Callable[[], None], seconds: float, at_least: int = 1
    ) -> tuple[int, float]:
        """How many messages passed, and in how many seconds."""
        count, elapsed, start = 0, 0.0, time.perf_counter()
        while count < at_least or elapsed < seconds:
            run_lap()
            count += self.lap
            elapsed = time.perf_counter() - start
        return count, elapsed

"""Ray as a contender: the driver sends, and an actor on the same node receives.

Ray puts an argument above 100 KB in the object store, where the actor reads it in place, and sends
a smaller one with the call, which is faster. Its many processes are not pinned.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import ray
from examples.frameworks.local_cluster import one_node

from bench.arrays.stream import Stream
from bench.cases import Reading, TrialError


@ray.remote
class Checker:
    def __init__(self, digest: Callable[[np.ndarray], Any], digests: list[Any]) -> None:
        self.digest, self.expected = digest, itertools.cycle(digests)

    def is_right(self, array: np.ndarray) -> bool:
        return bool(self.digest(array) == next(self.expected))


def time_ray(stream: Stream, seconds: float) -> Reading:
    """Starts a node for this trial alone, as an idle one would take CPU from the others'."""
    with one_node(store_bytes=(200 << 20) + 4 * stream.depth * stream.size):
        checker = Checker.remote(stream.digest, stream.digests)
        arrays, pending = itertools.cycle(stream.arrays), []
        depth = min(stream.depth, 128)

        def send_lap() -> None:
            for array in itertools.islice(arrays, stream.lap):
                pending.append(checker.is_right.remote(array))
                if len(pending) > depth:
                    if not all(ray.get(pending[: depth // 2])):
                        raise TrialError("an array arrived with the wrong bytes, or out of turn")
                    del pending[: depth // 2]

        stream.warm_up(send_lap)
        count, elapsed = stream.run(send_lap, seconds)
    return {"rate": count / elapsed}

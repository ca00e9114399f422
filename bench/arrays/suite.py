"""ringfeed beside the other ways to hand NumPy arrays to another process."""

from collections.abc import Iterator
from functools import partial

from bench.arrays.measure import time_transport
from bench.arrays.stream import Stream
from bench.arrays.transports import TRANSPORTS
from bench.cases import Case, Plan, size_name
from bench.isolation import isolated

PACKAGES = ("numpy", "torch", "faster-fifo", "iceoryx2", "spdl", "ray")
SMALL = (64, 4 << 10)
LARGE = (1 << 20, 32 << 20)


def cases(plan: Plan) -> Iterator[Case]:
    for size in SMALL if plan.quick else SMALL + LARGE:
        stream = Stream(size)
        contenders = {
            name: partial(isolated, time_transport, transport, stream, plan.seconds)
            for name, transport in TRANSPORTS.items()
        }
        if not plan.quick:
            from bench.arrays.ray_actor import time_ray  # It takes seconds to import.

            contenders["Ray"] = partial(isolated, time_ray, stream, plan.seconds)
        yield Case("arrays", size_name(size), contenders, most_rounds=5 if size in SMALL else 3)

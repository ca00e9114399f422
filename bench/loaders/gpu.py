"""ringfeed's DataLoader and the stock one, each delivering to a GPU."""

from collections.abc import Iterator
from functools import partial

import torch

from bench.cases import Case, Plan
from bench.loaders.contenders import ON_GPU
from bench.loaders.measure import time_loader
from bench.loaders.workloads import WORKLOADS

PACKAGES = ("torch",)
WORKERS = 8


def cases(plan: Plan) -> Iterator[Case]:
    """Only the trials may start CUDA, which does not survive a fork."""
    torch.set_num_threads(1)
    for key in ("float32", "uint8"):
        work = WORKLOADS[key]()
        trials = {
            name: partial(time_loader, contender, work, WORKERS, plan.seconds)
            for name, contender in ON_GPU.items()
        }
        yield Case("loaders on a GPU", key, trials, most_rounds=3)

"""ringfeed's DataLoader and the stock one, each delivering to a GPU."""

from collections.abc import Iterator
from functools import partial

import torch

from bench.cases import Case, Plan
from bench.loaders.contenders import ON_GPU
from bench.loaders.measure import time_loader
from bench.loaders.training import resident, time_training
from bench.loaders.workloads import WORKLOADS, Images, Workload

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

    work = Workload(Images(torch.float32), 64, 120)
    trials = {
        name: partial(time_training, contender, work, WORKERS, "cuda")
        for name, contender in (ON_GPU | {"no loader": partial(resident, "cuda")}).items()
    }
    yield Case("training on a GPU", "ResNet-50", trials, most_rounds=3)

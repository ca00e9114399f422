"""ringfeed's DataLoader beside the stock one and its peers."""

import importlib
from collections.abc import Iterable, Iterator
from functools import partial

import torch

from bench.cases import Case, Plan
from bench.loaders.contenders import BASIC, PEERS, Contender
from bench.loaders.measure import time_loader
from bench.loaders.memory import peak_memory
from bench.loaders.workloads import WORKLOADS

PACKAGES = ("torch", "spdl", "torchdata", "grain")
WORKERS = 2
PAIR = {name: BASIC[name] for name in ("ringfeed", "stock")}


def cases(plan: Plan) -> Iterator[Case]:
    torch.set_num_threads(1)  # Before any work: OpenMP's threads do not survive a fork.
    if plan.quick:
        yield from _times(("uint8", "tokens"), PAIR, plan, most_rounds=5)
        return
    yield from _memory()  # First, as the peers' modules would count.
    for peer in ("grain", "spdl.pipeline", "torchdata.nodes"):
        importlib.import_module(peer)  # So that it is no part of the time to the first batch.
    yield from _times(WORKLOADS, BASIC | PEERS, plan, most_rounds=3)


def _times(
    keys: Iterable[str], field: dict[str, Contender], plan: Plan, most_rounds: int
) -> Iterator[Case]:
    for key in keys:
        work = WORKLOADS[key]()
        trials = {
            name: partial(time_loader, contender, work, WORKERS, plan.seconds)
            for name, contender in field.items()
        }
        yield Case("loaders", key, trials, most_rounds)


def _memory() -> Iterator[Case]:
    work = WORKLOADS["float32"]()
    for row, count, step in (
        (f"{work.batches} batches", work.batches, 0),
        (f"{10 * work.batches} batches", 10 * work.batches, 0),
        ("a trainer that takes 0.2 s a step", 12, 0.2),
    ):
        trials = {
            name: partial(peak_memory, contender, work, WORKERS, count, step)
            for name, contender in PAIR.items()
        }
        yield Case("loader memory", row, trials, most_rounds=1)

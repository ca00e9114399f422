"""Each case sets ringfeed beside peers that sleep while they wait, as those lose least."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial

import torch

from bench.cases import Case, Outcome, Plan, Reading
from bench.contention.conditions import busy_cpus, cpu_quota
from bench.isolation import isolated
from bench.loaders import suite as loaders
from bench.loaders.measure import time_loader
from bench.loaders.workloads import WORKLOADS
from bench.native.suite import outcomes_of
from bench.patterns import queues, streams

PACKAGES = ("numpy", "torch", "iceoryx2")
MOST_ROUNDS = 5
NATIVE_ROWS = {
    "round trip/64 B": "round trip, 64 B",
    "wake-up/64 B, 20,000 a second": "latency, 64 B, 20,000 a second",
    "wake-up/1 MiB, 1,000 a second": "latency, 1 MiB, 1,000 a second",
}

Condition = Callable[[], AbstractContextManager[None]]
Trials = dict[str, Callable[[], Reading]]


def busy(plan: Plan) -> Iterator[Case | Outcome]:
    yield from _cases("busy", busy_cpus, plan)
    control = _queue_trials(queues.time_request_and_reply, plan.seconds)
    yield Case("busy", "queue, request and reply, on idle CPUs", control, MOST_ROUNDS)


def quota(plan: Plan) -> Iterator[Case | Outcome]:
    return _cases("quota", cpu_quota, plan)


def _cases(table: str, condition: Condition, plan: Plan) -> Iterator[Case | Outcome]:
    # Long enough for many of the scheduler's slices, and several periods of a quota.
    plan = dataclasses.replace(plan, seconds=2 * plan.seconds)
    for row, title in NATIVE_ROWS.items():
        if not plan.wants(title):
            continue
        names = [f"{row}/{contender}" for contender in ("channel", "message_queue", "socket")]
        [outcome] = outcomes_of(names, plan, most_tries=1, condition=condition)
        outcome.table, outcome.row = table, title
        yield outcome

    def under_condition(trial: Callable[[], Reading]) -> Reading:
        with condition():
            return trial()

    for row, trials in _python_rows(plan.seconds):
        contenders = {name: partial(under_condition, trial) for name, trial in trials.items()}
        yield Case(table, row, contenders, MOST_ROUNDS)


def _python_rows(seconds: float) -> Iterator[tuple[str, Trials]]:
    yield "queue, request and reply", _queue_trials(queues.time_request_and_reply, seconds)
    for row in ("small dict", "1 MiB array"):
        yield f"queue, {row}", _queue_trials(queues.time_queue, queues.WORKS[row](), seconds)

    frames = int(2 * seconds / streams.PERIOD)
    yield "stream, copied in", streams.trials(in_place=False, frames=frames)

    torch.set_num_threads(1)  # Before any work: OpenMP's threads do not survive a fork.
    for key in ("uint8", "tokens"):
        work = WORKLOADS[key]()
        work.batches //= 4
        trials: Trials = {
            name: partial(time_loader, contender, work, loaders.WORKERS, seconds)
            for name, contender in loaders.PAIR.items()
        }
        yield f"loader, {key}", trials


def _queue_trials(measure: Callable[..., Reading], *arguments: object) -> Trials:
    return {
        name: partial(isolated, measure, queues.CONTENDERS[name], *arguments)
        for name in ("ringfeed", "multiprocessing.Queue")
    }

"""What a batch from Ray Data costs the trainer: through ringfeed.ray, and by iter_torch_batches.

The blocks are materialised on one node of a local cluster of two, and the trainer is this process,
on the other. Its step is a sleep, as when a GPU does the work. CPU is that of all its threads.
"""

import contextlib
import signal
import statistics
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NoReturn

import numpy as np
import ray.data
from examples.frameworks.local_cluster import two_nodes

import ringfeed.ray
from bench.cases import Case, Plan, Reading, TrialError
from bench.isolation import TIME_LIMIT

PACKAGES = ("ray", "torch")
BATCH_SIZE = 64
ROWS = 60 * BATCH_SIZE
SIDE = 128
BLOCK_ROWS = 200  # No multiple of the batch size, as is usual, so some batches span two blocks.
STEP_SECONDS = 0.01


def cases(plan: Plan) -> Iterator[Case]:
    if plan.quick:
        return

    def images(batch: dict[str, Any]) -> dict[str, Any]:  # Local, so that it travels by value.
        return {"label": batch["id"], "image": np.ones((len(batch["id"]), 3, SIDE, SIDE), "uint8")}

    with two_nodes(store_bytes=(200 << 20) + 2 * ROWS * 3 * SIDE * SIDE):
        dataset = ray.data.range(ROWS, override_num_blocks=-(-ROWS // BLOCK_ROWS))
        dataset = dataset.map_batches(images, batch_size=None).materialize()
        # As in Ray Train, each reads a split whose coordinator is another process.
        (ours,), (rays,) = dataset.streaming_split(1), dataset.streaming_split(1)
        same = {"batch_size": BATCH_SIZE, "device": "cpu"}
        with contextlib.closing(ringfeed.ray.iter_torch_batches(ours, **same)) as fed:
            contenders = {
                "ringfeed": partial(_trial, fed),
                "iter_torch_batches": partial(_trial, rays.iter_torch_batches(**same)),
            }
            for warm_up in contenders.values():
                warm_up()
            row = f"{BATCH_SIZE}×3×{SIDE}×{SIDE} bytes"
            yield Case("Ray ingest", row, contenders)


def _trial(batches: Iterable[Any]) -> Reading:
    """In this process, as one that has Ray running cannot fork."""

    def give_up(*_: object) -> NoReturn:
        raise TimeoutError(f"it had not finished after {TIME_LIMIT} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(TIME_LIMIT)
    try:
        return _epoch(batches)
    except Exception as error:
        raise TrialError(str(error) or repr(error)) from error
    finally:
        signal.alarm(0)


def _epoch(batches: Iterable[Any]) -> Reading:
    """Milliseconds for each batch. The wait for the first, while the pipeline starts, is apart."""
    waits, labels = [], []
    cpu, asked = time.process_time(), time.perf_counter()
    for batch in batches:
        waits.append(time.perf_counter() - asked)
        # Reads each page, so that neither side leaves its page faults uncounted.
        if not batch["image"].view(-1)[::4096].all():
            raise ValueError("a batch is corrupt")
        labels += batch["label"].tolist()
        time.sleep(STEP_SECONDS)
        asked = time.perf_counter()
    cpu = time.process_time() - cpu
    if sorted(labels) != list(range(ROWS)):
        raise ValueError(f"an epoch's {len(labels)} rows were not each of the {ROWS} once")
    return {
        "trainer_cpu_ms": 1e3 * cpu / len(waits),
        "wait_ms": 1e3 * statistics.mean(waits[1:]),
        "first_wait_ms": 1e3 * waits[0],
    }

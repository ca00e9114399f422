"""What a batch from Ray Data costs the trainer: through ringfeed.ray, and by iter_torch_batches.

The blocks are materialised on one node of a local cluster of two, and the trainer is this process,
on the other. Its step is a sleep, as when a GPU does the work. CPU is that of all its threads.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import ray.data

import ringfeed.ray

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "frameworks"))
from local_cluster import two_nodes

SIDE = 128
BLOCK_ROWS = 200  # No multiple of the batch size, as is usual, so some batches span two blocks.


def images(batch: dict[str, Any]) -> dict[str, Any]:
    return {"label": batch["id"], "image": np.ones((len(batch["id"]), 3, SIDE, SIDE), "uint8")}


def epoch(batches: Iterable[Any], rows: int, step: float) -> dict[str, float]:
    """Milliseconds for each batch. The wait for the first, while the pipeline starts, is apart."""
    waits, seen = [], 0
    cpu, asked = time.process_time(), time.perf_counter()
    for batch in batches:
        waits.append(time.perf_counter() - asked)
        # Reads each page, so that neither side leaves its page faults uncounted.
        if not batch["image"].view(-1)[::4096].all():
            raise SystemExit("a batch is corrupt")
        seen += len(batch["label"])
        time.sleep(step)
        asked = time.perf_counter()
    cpu = time.process_time() - cpu
    if seen != rows:
        raise SystemExit(f"an epoch had {seen} rows of {rows}")
    return {
        "CPU": 1e3 * cpu / len(waits),
        "wait": 1e3 * statistics.mean(waits[1:]),
        "first wait": 1e3 * waits[0],
    }


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.3f} ({min(values):.3f} to {max(values):.3f})"


def report(ours: list[dict[str, float]], rays: list[dict[str, float]]) -> None:
    print(f"{'ms':12}{'ringfeed':32}{'iter_torch_batches':32}ratio")
    for key in ours[0]:
        mine, theirs = [each[key] for each in ours], [each[key] for each in rays]
        ratios = [a / b for a, b in zip(mine, theirs, strict=True)]
        print(f"{key:12}{spread(mine):32}{spread(theirs):32}{spread(ratios)}")
    print(f"Median (least to most) of {len(ours)} rounds. The aim is a CPU ratio of 0.333 or less.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batches", type=int, default=60, help="in each round")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--step-ms", type=float, default=10)
    options = parser.parse_args()
    if min(options.rounds, options.batches - 1, options.batch_size) < 1 or options.step_ms < 0:
        parser.error("it takes at least one round, of two batches of one row, and no negative step")
    rows = options.batches * options.batch_size

    with two_nodes(store_bytes=(200 << 20) + 2 * rows * 3 * SIDE * SIDE):
        dataset = ray.data.range(rows, override_num_blocks=-(-rows // BLOCK_ROWS))
        dataset = dataset.map_batches(images, batch_size=None).materialize()
        # As in Ray Train, each reads a split whose coordinator is another process.
        (ours,), (rays,) = dataset.streaming_split(1), dataset.streaming_split(1)
        same = {"batch_size": options.batch_size, "device": "cpu"}
        sides = [ringfeed.ray.iter_torch_batches(ours, **same), rays.iter_torch_batches(**same)]
        results: list[list[dict[str, float]]] = [[], []]
        for number in range(options.rounds + 1):
            for side in (number % 2, 1 - number % 2):
                results[side].append(epoch(sides[side], rows, options.step_ms / 1e3))
        sides[0].close()
    print(f"Batches of {options.batch_size} x 3 x {SIDE} x {SIDE} bytes, Ray {ray.__version__}")
    report(results[0][1:], results[1][1:])  # The first round warms up.


if __name__ == "__main__":
    main()

"""Times ringfeed's DataLoader beside the stock one and its peers, in interleaved rounds."""

import argparse
import importlib
import statistics
from collections.abc import Iterable

import contenders
import torch
from measure import Timing, isolated, load_some, time_loader
from workloads import WORKLOADS, Workload


def summary(values: Iterable[float]) -> str:
    ordered = sorted(values)
    figures = (statistics.median(ordered), ordered[0], ordered[-1])
    return "{} ({} to {})".format(*(f"{float(f'{each:.3g}'):g}" for each in figures))


def compare(
    work: Workload, field: dict[str, contenders.Contender], workers: int, rounds: int
) -> None:
    timings: dict[str, list[Timing]] = {name: [] for name in field}
    names = list(field)
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            timings[name].append(isolated(time_loader, field[name], work, workers))

    row = "  {:17} {:24} {:24} {:26} {:24} {}".format
    print(
        row(
            "",
            "batches/s",
            "ringfeed is faster by",
            "trainer's CPU, ms",
            "ringfeed's is less by",
            "first batch, ms",
        )
    )
    for name, theirs in timings.items():
        pairs = list(zip(timings["ringfeed"], theirs, strict=True))
        print(
            row(
                name,
                summary(each.batches_per_second for each in theirs),
                summary(a.batches_per_second / b.batches_per_second for a, b in pairs),
                summary(each.trainer_cpu_ms for each in theirs),
                summary(b.trainer_cpu_ms / a.trainer_cpu_ms for a, b in pairs),
                summary(each.first_batch_ms for each in theirs),
            ),
            flush=True,
        )


def compare_memory(work: Workload, workers: int) -> None:
    for count, step in ((work.batches, 0), (10 * work.batches, 0), (12, 0.2)):
        for name in ("ringfeed", "stock"):
            arguments = contenders.BASIC[name], work, workers, count, step
            peak = isolated(load_some, *arguments, watch_memory=True)
            print(
                f"  {name:9} {count:5} steps of {step:3} s: peak PSS {peak.pss:4.0f} MiB, "
                f"{peak.whole:4.0f} with unmapped shared memory",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--peers", action="store_true", help="SPDL, torchdata.nodes and Grain too")
    kind.add_argument("--memory", action="store_true", help="measure memory, and not time")
    kind.add_argument("--gpu", action="store_true", help="deliver the batches to a GPU")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()!r}")

    torch.set_num_threads(1)
    for peer in ("grain", "spdl.pipeline", "torchdata.nodes") if options.peers else ():
        importlib.import_module(peer)  # So that it is no part of the time to the first batch.
    field = contenders.ON_GPU if options.gpu else contenders.BASIC
    print(f"torch {torch.__version__}, {options.workers} workers; median (least to most)")
    for name in options.workloads:
        print(name, flush=True)
        if options.memory:
            compare_memory(WORKLOADS[name](), options.workers)
        else:
            peers = contenders.PEERS if options.peers else {}
            compare(WORKLOADS[name](), field | peers, options.workers, options.rounds)


if __name__ == "__main__":
    main()

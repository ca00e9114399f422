"""Runs a suite's cases in interleaved rounds."""

import importlib
import importlib.metadata
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from bench.cases import Case, Plan, Reading, TrialError
from bench.machine import describe_machine
from bench.native import program

SUITES = {
    "throughput": "bench.native.suite:throughput",
    "senders": "bench.native.suite:senders",
    "latency": "bench.native.suite:latency",
    "scaling": "bench.native.suite:scaling",
    "devices": "bench.native.suite:devices",
    "arrays": "bench.arrays.suite:cases",
    "queues": "bench.patterns.queues:cases",
    "streams": "bench.patterns.streams:cases",
    "loaders": "bench.loaders.suite:cases",
    "auto": "bench.loaders.auto:cases",
    "start": "bench.loaders.start:cases",
    "cache": "bench.tables.caching:cases",
    "share": "bench.tables.sharing:cases",
    "ray": "bench.ray_ingest:cases",
    "gpu-loaders": "bench.loaders.gpu:cases",
}
SLOWEST_CACHE_LINE_NS = 1500
PATIENCE_SECONDS = 3


def run_suite(name: str, plan: Plan) -> dict[str, Any]:
    """In a process of its own, so that what one suite imports is no burden to the next."""
    with ProcessPoolExecutor(1) as process:
        return process.submit(_run_here, name, plan).result()


def _run_here(name: str, plan: Plan) -> dict[str, Any]:
    path, function = SUITES[name].split(":")
    module = importlib.import_module(path)
    versions = program.run("describe")["versions"]
    versions |= {package: importlib.metadata.version(package) for package in module.PACKAGES}
    cases = [run_case(case, plan) for case in getattr(module, function)(plan)]
    return {"machine": describe_machine(), "versions": versions, "cases": cases}


def _await_two_cores() -> float:
    """A cache line's round trip in ns. A busy host may run two virtual CPUs by turns on one core,
    which ruins whoever spins, so this waits a while for that to pass."""
    give_up = time.monotonic() + PATIENCE_SECONDS
    while True:
        round_trip: float = program.run("cache-line", seconds=0.03)["round_trip_ns"]
        if round_trip <= SLOWEST_CACHE_LINE_NS or time.monotonic() > give_up:
            return round_trip


def run_case(case: Case, plan: Plan) -> dict[str, Any]:
    """A contender that fails has no figures at all, as its good rounds would flatter it."""
    print(f"{case.table}: {case.row}", file=sys.stderr, flush=True)
    readings: dict[str, list[Reading]] = {name: [] for name in case.contenders}
    failures: dict[str, str] = {}
    cache_line = []
    for number in range(min(plan.rounds, case.most_rounds or plan.rounds)):
        cache_line.append(_await_two_cores())
        names = list(readings)
        first = number % max(len(names), 1)
        for name in names[first:] + names[:first]:
            try:
                readings[name].append(case.contenders[name]())
            except TrialError as error:
                print(f"  {name} failed: {error}", file=sys.stderr, flush=True)
                failures[name] = str(error)
                del readings[name]
    figures = {
        name: {key: [float(f"{each[key]:.4g}") for each in rounds] for key in rounds[0]}
        for name, rounds in readings.items()
    }
    return {
        "table": case.table,
        "row": case.row,
        "cache_line_ns": [round(each) for each in cache_line],
        "figures": figures,
        "failures": failures,
    }

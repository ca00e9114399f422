"""Runs a suite's cases in interleaved rounds."""

import contextlib
import importlib
import importlib.metadata
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from bench.cases import Case, Outcome, Plan, TrialError
from bench.machine import await_two_cores, describe_commit, describe_gpu, describe_machine
from bench.native import program

SUITES = {
    "throughput": "bench.native.suite:throughput",
    "senders": "bench.native.suite:senders",
    "latency": "bench.native.suite:latency",
    "scaling": "bench.native.suite:scaling",
    "devices": "bench.native.suite:devices",
    "micro": "bench.native.suite:micro",
    "arrays": "bench.arrays.suite:cases",
    "queues": "bench.patterns.queues:cases",
    "streams": "bench.patterns.streams:cases",
    "loaders": "bench.loaders.suite:cases",
    "delivery": "bench.gpu.host:cases",
    "busy": "bench.contention.suite:busy",
    "quota": "bench.contention.suite:quota",
    "jobs": "bench.jobs.suite:cases",
    "recipes": "bench.jobs.recipes:cases",
    "overlap": "bench.jobs.overlap:cases",
    "shared": "bench.sweeps.suite:cases",
    "auto": "bench.loaders.auto:cases",
    "start": "bench.loaders.start:cases",
    "cache": "bench.tables.caching:cases",
    "disk": "bench.tables.on_disk:cases",
    "share": "bench.tables.sharing:cases",
    "ray": "bench.ray_ingest:cases",
}
GPU_SUITES = {
    "gpu-copies": "bench.gpu.native:devices",
    "gpu-driver": "bench.gpu.driver:cases",
    "gpu-feeding": "bench.gpu.feeding:cases",
    "gpu-training": "bench.gpu.training:cases",
    "many-cores": "bench.gpu.native:senders",
}


def run_suite(name: str, plan: Plan) -> dict[str, Any]:
    """In a process of its own, so that what one suite imports is no burden to the next."""
    with ProcessPoolExecutor(1) as process:
        return process.submit(_run_here, name, plan).result()


def _run_here(name: str, plan: Plan) -> dict[str, Any]:
    path, function = (SUITES | GPU_SUITES)[name].split(":")
    module = importlib.import_module(path)
    versions = program.run([program.CACHE_LINE], 1, 0.01).versions
    for package in module.PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # A peer left out.
            versions[package] = importlib.metadata.version(package)
    commit = {"commit": describe_commit()}
    cases = [
        (run_case(case, plan) if isinstance(case, Case) else case).as_recorded() | commit
        for case in getattr(module, function)(plan)
        if plan.wants(case.row)
    ]
    machine = describe_machine() + (f"; {describe_gpu()}" if name in GPU_SUITES else "")
    suite = {"machine": machine, "versions": versions, "cases": cases}
    return suite | {"rows": plan.rows} if plan.rows else suite


def run_case(case: Case, plan: Plan) -> Outcome:
    outcome = Outcome.begin(case.table, case.row)
    outcome.readings = {name: [] for name in case.contenders}
    for number in range(min(plan.rounds, case.most_rounds or plan.rounds)):
        outcome.cache_line_ns.append(await_two_cores())
        names = list(outcome.readings)
        first = number % max(len(names), 1)
        for name in names[first:] + names[:first]:
            try:
                outcome.readings[name].append(case.contenders[name]())
            except TrialError as error:
                outcome.fail(name, str(error))
    return outcome

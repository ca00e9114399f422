"""The hardware and the code that figures were taken on."""

import os
import platform
import re
import subprocess
import time
from functools import partial
from pathlib import Path

from bench.native import program

SLOWEST_CACHE_LINE_NS = 1500
PATIENCE_SECONDS = 3


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", cpuinfo)
    name = model[1] if model else platform.machine()
    if family := re.search(r"cpu family\s*: (.*)", cpuinfo):
        name += f" (family {family[1]})"  # A host may give every generation one name.
    cpus = "vCPUs" if re.search(r"\bhypervisor\b", cpuinfo) else "CPUs"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} {cpus} of {name}, "
        f"{memory:.0f} GiB, Linux {platform.release().split('-')[0]}, "
        f"Python {platform.python_version()}"
    )


def describe_gpu() -> str:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    name, driver = subprocess.check_output(query, text=True).splitlines()[0].split(", ")
    return f"{name}, driver {driver}"


def describe_commit() -> str:
    """The date and name of the checkout's commit. Figures put in the docs are no change to it."""
    git = partial(subprocess.check_output, cwd=Path(__file__).parents[1], text=True)
    try:
        commit = git(["git", "log", "-1", "--format=%cs %h"]).strip()
        changes = git(["git", "diff", "--name-only", "HEAD", "--", ":!docs", ":!*.md"])
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
    return f"{commit}, changed" if changes else commit


def await_two_cores() -> float:
    """A cache line's round trip in ns. A busy host may run two virtual CPUs by turns on one core,
    which ruins whoever spins, so this waits a while for that to pass."""
    give_up = time.monotonic() + PATIENCE_SECONDS
    while True:
        [reading] = program.run([program.CACHE_LINE], 1, 0.03).readings[program.CACHE_LINE]
        if reading["round_trip_ns"] <= SLOWEST_CACHE_LINE_NS or time.monotonic() > give_up:
            return reading["round_trip_ns"]

"""Runs a trial in a process group of its own, so that a peer can neither hang nor litter a run."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import psutil

from bench.cases import TrialError

TIME_LIMIT = 60
FORK = multiprocessing.get_context("fork")

Result = TypeVar("Result")


def isolated(
    trial: Callable[..., Result],
    *arguments: Any,
    watch: Callable[[int], None] | None = None,
    time_limit: int = TIME_LIMIT,
) -> Result:
    """Ends whatever the trial leaves running. `watch` is given its pid every 10 ms."""
    results, outlet = FORK.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, results, outlet:
        child = FORK.Process(target=_run, args=(trial, arguments, outlet, folder, time_limit))
        child.start()
        deadline = time.monotonic() + time_limit
        try:
            # A death closes no pipe while the trial's workers live, so it is asked after.
            while not results.poll(0.01 if watch else 0.25):
                if not child.is_alive():
                    raise TrialError(f"it crashed, with exit code {child.exitcode}")
                if time.monotonic() > deadline:
                    os.kill(child.pid, signal.SIGUSR1)  # Prints where its threads are.
                    time.sleep(0.2)
                    raise TrialError(f"it had not finished after {time_limit} s")
                if watch:
                    watch(child.pid)
            result = results.recv()
        finally:
            _end_group(child.pid)
            child.kill()
            child.join()
    if isinstance(result, TrialError):
        raise result
    return result


def _run(
    trial: Callable[..., Any],
    arguments: tuple[Any, ...],
    outlet: Connection,
    folder: str,
    time_limit: int,
) -> None:
    os.setpgid(0, 0)
    tempfile.tempdir = os.environ["TMPDIR"] = folder
    os.environ["PYTHONWARNINGS"] = "ignore:resource_tracker"  # It is meant to clean up.
    faulthandler.register(signal.SIGUSR1)
    signal.alarm(2 * time_limit)  # In case the suite is killed.
    try:
        result = trial(*arguments)
    except TrialError as error:
        result = error
    except Exception as error:
        traceback.print_exc()
        result = TrialError(f"{type(error).__name__}: {error}")
    outlet.send(result)
    signal.pause()


def _end_group(group: int) -> None:
    # Python's resource tracker outlives SIGTERM, to unlink the semaphores and shared memory.
    members = _members(group)
    for ending in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, ending)
        deadline = time.monotonic() + 5
        while _members(group) and time.monotonic() < deadline:
            time.sleep(0.01)
    for pid in members | {group}:
        for owner in ("torch", "iox2"):
            for file in Path("/dev/shm").glob(f"{owner}_{pid}_*"):
                file.unlink(missing_ok=True)


def _members(group: int) -> set[int]:
    alive = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                alive.add(process.pid)
    return alive

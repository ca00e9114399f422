"""Runs ringfeed_trial, and iceoryx's daemon when a trial needs it."""

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.cases import Reading, TrialError

BUILD = Path(os.environ.get("RINGFEED_BUILD", Path(__file__).parents[2] / "build" / "release"))
PROGRAM = BUILD / "bench" / "native" / "ringfeed_trial"
TIME_LIMIT = 120


def run(*words: str, **options: float) -> Any:
    command = [str(PROGRAM), *words, *(f"{name}={value}" for name, value in options.items())]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIME_LIMIT)
    except subprocess.TimeoutExpired:
        raise TrialError(f"it hung for {TIME_LIMIT} s") from None
    if done.returncode != 0:
        raise TrialError(done.stderr.strip() or f"it ended with status {done.returncode}")
    return json.loads(done.stdout)


def run_with_roudi(*words: str, size: int, depth: int, senders: int = 1, **rest: float) -> Reading:
    # Besides those that wait: one being read, and for each sender one being written and its last.
    with _roudi(chunk_size=size + 64, chunks=depth + 1 + 2 * senders):
        reading: Reading = run(*words, size=size, depth=depth, senders=senders, **rest)
    return reading


@contextlib.contextmanager
def _roudi(chunk_size: int, chunks: int) -> Iterator[None]:
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as config:
        config.write("[general]\nversion = 1\n[[segment]]\n[[segment.mempool]]\n")
        config.write(f"size = {chunk_size}\ncount = {chunks}\n")
        config.flush()
        command = ["iox-roudi", "--config-file", config.name, "--monitoring-mode", "off"]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as daemon:
            assert daemon.stdout is not None
            try:
                if not any("ready for clients" in line for line in daemon.stdout):
                    raise TrialError("iox-roudi did not start; stop the one that is running")
                yield
            finally:
                daemon.terminate()
                daemon.communicate()

"""What several test files need, and no more than NumPy."""

import multiprocessing
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np

import ringfeed

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("RINGFEED_BUILD_DIR", ROOT / "build/release"))
PATIENCE = 60
"""Seconds for a wait that must succeed."""
FORK = multiprocessing.get_context("fork")


class OnlyDlpack:
    """An array of a library that ringfeed does not know."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


class WithPid:
    """Here, so that a spawned worker need not import torch."""

    def __init__(self):
        self.value = "first"

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return f"{os.getpid()} {self.value} {os.environ['OMP_STAGE']}"


def round_trip(value, **options):
    with ringfeed.Receiver(senders=1, **options) as rx, ringfeed.Sender(rx.handle) as tx:
        tx.send(value)
        return rx.receive(PATIENCE)


def send_numbers(handle, lane):
    """Here, so that a spawned child need not import torch."""
    with ringfeed.Sender(handle, lane=lane) as tx:
        for number in range(3):
            tx.send([np.full(20_000, 10 * lane + number)])


def python_command(code):
    forking = "import multiprocessing; multiprocessing.set_start_method('fork')\n"  # See conftest.
    return [sys.executable, "-c", forking * (sys.version_info >= (3, 14)) + textwrap.dedent(code)]


def environment(**extra):
    """So that a child imports this ringfeed, and the tests' own modules."""
    folders = [Path(ringfeed.__file__).parents[1], Path(__file__).parent]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))} | extra


def run_python(code, *, prefix=(), **extra):
    done = subprocess.run(
        [*prefix, *python_command(code)],
        env=environment(**extra),
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def start_python(code):
    """In a process group of its own, as a terminal would."""
    return subprocess.Popen(
        python_command(code),
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def is_in_shared_memory(array):
    address = array.ctypes.data
    for line in Path("/proc/self/maps").read_text().splitlines():
        low, high = (int(each, 16) for each in line.split()[0].split("-"))
        if low <= address < high:
            return "ringfeed" in line or "/dev/shm/" in line
    return False

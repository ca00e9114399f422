"""Puts a fault in a copy of the source for each of Python's checks, which must then find it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
COPY = ROOT / "build/verify-faults"


class Fault(NamedTuple):
    what: str
    file: str
    right: str
    wrong: str
    tests: str
    finding: str = "AssertionError"


FAULTS = [
    Fault(
        "a batch counts as taken before next() returns it",
        "python/ringfeed/_loading/scheduler.py",
        "return self, plan.past(task, 1), box, None",
        "self.state = plan.past(task, 1); return self, self.state, box, None",
        "tests/python/test_loader_interrupts.py -k shuffled",
    ),
    Fault(
        "an array in Fortran's order arrives in C's",
        "python/ringfeed/_exact.py",
        "array.flags.fnc",
        "False",
        "tests/python/test_generated_batches.py",
    ),
    Fault(
        "a block that a forked child can see is reused",
        "ring/src/window.cpp",
        "Window::make_all_private(nullptr);",
        "",
        "tests/python/test_channel_model.py",
    ),
    Fault(
        "the native module keeps a view of a dataset that it has freed",
        "python/native/receiver.cpp",
        "std::string last_name_;",
        "std::string_view last_name_;",
        "tests/python/test_channel.py",
        "AddressSanitizer",
    ),
]


def copy_source():
    for name in subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines():
        (COPY / name).parent.mkdir(parents=True, exist_ok=True)
        if not (COPY / name).exists() or (COPY / name).read_bytes() != (ROOT / name).read_bytes():
            shutil.copy(ROOT / name, COPY / name)
    venv = COPY / "build/venv"
    if not venv.exists():
        venv.parent.mkdir(exist_ok=True)
        venv.symlink_to(ROOT / "build/venv")


def check(tests):
    for command in ("--preset asan", "--build --preset asan --target _native cpp_peer"):
        subprocess.run(["cmake", *command.split()], cwd=COPY, check=True, stdout=subprocess.DEVNULL)
    command = [COPY / "scripts/sanitized-pytest", "-q", "-x", *tests.split()]
    return subprocess.run(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def is_found(fault):
    file = COPY / fault.file
    source = file.read_text()
    assert source.count(fault.right) == 1, f"{fault.file} has changed; update this fault"
    sound = check(fault.tests)
    assert sound.returncode == 0, sound.stdout
    file.write_text(source.replace(fault.right, fault.wrong))
    try:
        faulty = check(fault.tests)
    finally:
        file.write_text(source)
    found = faulty.returncode != 0 and fault.finding in faulty.stdout
    print("found:" if found else f"{faulty.stdout}NOT FOUND:", fault.what, flush=True)
    return found


if __name__ == "__main__":
    os.environ.pop("RINGFEED_STRICT", None)
    copy_source()
    sys.exit(sum(not is_found(fault) for fault in FAULTS))

"""Puts a fault in a copy of the source for each of Python's checks, which must then find it.

With arguments, only the faults that have those words in their description or their tests.
"""

import compileall
import functools
import os
import py_compile
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]


def copy_for(check):
    """Each check has its own copy of the source, so that the checks can run side by side."""
    return ROOT / "build/verify-faults" / check.__name__


def output_of(*command, **options):
    options |= {"text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, **options)


def sanitized_tests(tests):
    copy = copy_for(sanitized_tests)
    for command in ("--preset asan", "--build --preset asan --target _native cpp_peer"):
        subprocess.run(["cmake", *command.split()], cwd=copy, check=True, stdout=subprocess.DEVNULL)
    return output_of(copy / "scripts/sanitized-pytest", "-q", "-x", *tests.split())


def generated_programs(topic):
    """For a fault in Python: the native module is the one that is built here."""
    copy = copy_for(generated_programs)
    for module in (ROOT / "python/ringfeed").glob("_native*.so"):
        shutil.copy(module, copy / "python/ringfeed")
    settings = {"PYTHONPATH": "python:tests/python"}
    command = f"-m programs 0-2999 --quick --first --topic {topic}".split()
    return output_of(sys.executable, *command, cwd=copy, env=os.environ | settings)


class Fault(NamedTuple):
    what: str
    file: str
    right: str
    wrong: str
    tests: str
    finding: str = "AssertionError"
    check: Callable = sanitized_tests


def in_programs(what, file, right, wrong, topic, finding="Fault at seed"):
    """One that the twenty or so generated programs of a topic must find, like "cache-closure".
    Where the cache's own comparisons catch it first, they find an error and not wrong data."""
    return Fault(what, file, right, wrong, topic, finding, generated_programs)


FAULTS = [
    Fault(
        "a batch counts as taken before next() returns it",
        "python/ringfeed/_loading/scheduler.py",
        "return self, plan.past(task, 1), batch, None",
        "self.state = plan.past(task, 1); return self, self.state, batch, None",
        "tests/python/test_loader_interrupts.py -k shuffled",
    ),
    Fault(
        "an array in Fortran's order arrives in C's",
        "python/ringfeed/_values/exact.py",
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
    in_programs(
        "a large container counts by its length alone",
        "python/ringfeed/_fingerprint/walker.py",
        "Scope.NO_BULK in self.scope",
        "True",
        "cache-one_label",
    ),
    in_programs(
        "a fingerprint leaves out a closure",
        "python/ringfeed/_fingerprint/code.py",
        'if name != "__class__" and name in usage.variables:',
        "if False:",
        "cache-closure",
    ),
    in_programs(
        "a value outlives the file that it came from",
        "python/ringfeed/_fingerprint/effects.py",
        'self.sees_files = "files" not in ignored',
        "self.sees_files = False",
        "cache-opened_file",
    ),
    in_programs(
        "a rare draw from the dataset's own generator is kept",
        "python/ringfeed/_fingerprint/effects.py",
        "self._own = fingerprint.generators",
        "self._own = []",
        "cache-seldom_own",
    ),
    in_programs(
        "a call that changes its owner is kept",
        "python/ringfeed/_caching/cache.py",
        "changed = self._changes_by(call)",
        "changed = []; self._accept(self._checker.walk(self.source))",
        "cache-seldom_noted",
    ),
    in_programs(
        "jobs share by name alone",
        "python/ringfeed/_tables/storing.py",
        "repr((name, identity))",
        "repr(name)",
        "share-fold_of_the_job",
    ),
    in_programs(
        '"auto" does not seed the dataset\'s own generators',
        "python/ringfeed/_loading/source.py",
        "self.reach.reseed(seed)",
        "pass",
        "auto-own_numpy",
    ),
    in_programs(
        "a worker_init_fn that shards leaves the loader free",
        "python/ringfeed/_loading/policies/dependence.py",
        "if found.digest != first.digest:",
        "if False:",
        "auto-shard",
    ),
    in_programs(
        "a resume leaves the dataset's own generators as they start",
        "python/ringfeed/_loading/resume/reach.py",
        "generators.set_state(known[place], state)",
        "pass",
        "resume-own_numpy",
    ),
    in_programs(
        "share(dataset) takes a list that is there to be filled",
        "python/ringfeed/_tables/sharing.py",
        "and has_placeholders(found.container)",
        "and False",
        "share-placeholders",
        "needless error",
    ),
]


def copy_source(copy):
    for name in subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        if not (copy / name).exists() or (copy / name).read_bytes() != (ROOT / name).read_bytes():
            shutil.copy(ROOT / name, copy / name)
    # By hash: a fault of the same length, written within the second, would leave a timestamp valid.
    by_hash = py_compile.PycInvalidationMode.CHECKED_HASH
    compileall.compile_dir(copy / "python", force=True, quiet=1, invalidation_mode=by_hash)
    venv = copy / "build/venv"
    if not venv.exists():
        venv.parent.mkdir(exist_ok=True)
        venv.symlink_to(ROOT / "build/venv")


@functools.cache
def assert_passes(check, tests):
    sound = check(tests)
    assert sound.returncode == 0, sound.stdout


def is_found(fault):
    file = copy_for(fault.check) / fault.file
    source = file.read_text()
    assert source.count(fault.right) == 1, f"{fault.file} has changed; update this fault"
    assert_passes(fault.check, fault.tests)
    file.write_text(source.replace(fault.right, fault.wrong))
    try:
        faulty = fault.check(fault.tests)
    finally:
        file.write_text(source)
    found = faulty.returncode != 0 and fault.finding in faulty.stdout
    print("found:" if found else f"{faulty.stdout}NOT FOUND:", fault.what, flush=True)
    return found


def count_missed(check, faults):
    copy_source(copy_for(check))
    return sum(not is_found(fault) for fault in faults if fault.check is check)


if __name__ == "__main__":
    os.environ.pop("RINGFEED_STRICT", None)
    chosen = [each for each in FAULTS if " ".join(sys.argv[1:]) in f"{each.what} {each.tests}"]
    assert chosen, "no fault has those words"
    checks = {each.check for each in chosen}
    with ThreadPoolExecutor() as threads:
        sys.exit(sum(threads.map(functools.partial(count_missed, faults=chosen), checks)))

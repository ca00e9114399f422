"""Whether a batch depends on which worker makes it, or on what that worker made before."""

import contextlib
import dataclasses
import math
import os
import time
import types
from collections.abc import Callable, Iterable
from typing import Any

from ... import _passes
from ..._duck_typing import attribute, is_stateful
from ..._errors import BadValue
from ..._fingerprint import CALLED, Fingerprint, Place, Scope, fingerprint_of, spell
from ..._fingerprint.bytecode import reads_of_self
from ..._fingerprint.effects import CallTrace, DrawDetector
from ..._overlap.event_loop import result_of
from ..accounts.verdict import MOST_WORKERS
from ..job import Collate, Job
from ..resume.reach import Reach

# These seed only the generators that each batch seeds again.
_KNOWN_SEEDERS = {
    *(
        "builtins",
        "generator",
        "random",
        "numpy",
        "torch",
        "cv2",
        "monai",
        "albumentations",
        "ultralytics",
    ),
    *("lightning", "lightning_fabric", "pytorch_lightning", "transformers", "accelerate", "timm"),
}
_TELL_WORKERS_APART = {"id", "num_workers", "seed", "initial_seed", "getpid", "current_process"}
_COSTS_BETWEEN_WALKS = 100
_SECONDS_BEFORE_DOUBT = 10.0


def reason_in_kind(job: Job) -> str | None:
    if job.iterable:
        return "the dataset is iterable"
    return "the dataset has a state_dict()" if is_stateful(job.dataset) else None


def reason_in_code(found: Fingerprint) -> str | None:
    """A reason to fix the number of workers that shows without running the dataset's code."""
    if found.cursors:
        return f"{spell(found.cursors[0])} is read on from where the last batch left it"
    if "get_worker_info" in found.code.names and found.code.names & {"id", "num_workers"}:
        return "the dataset asks which worker it is in"
    # A trial could change what other processes see, unless it writes only to empty containers.
    written = found.written_places()
    filled = [each for each in written if found.parts.get(each) and not found.has_handle_in(each)]
    if written and found.watch.reaches_outside and (found.code.may_write or filled):
        return _changes(written)
    return None


def needs_trial(job: Job, found: Fingerprint) -> bool:
    return job.worker_init_fn is not None or _needs_samples(found)


def _needs_samples(found: Fingerprint) -> bool:
    """Whether the trial makes samples. It must not change what other processes see."""
    may_change = found.code.may_write or found.code.may_change or bool(found.memos)
    return bool(found.written_places()) or (may_change and not found.watch.reaches_outside)


def _changes(places: Iterable[Place]) -> str:
    return f"making a sample changes {spell(min(places))}"


class Trial:
    """A job that tries another job's worker_init_fn and samples. Its one batch is the reason to fix
    the number of workers, or an empty string."""

    iterable = False
    collate_fn: Collate | None = None
    worker_init_fn: Callable[[int], None] | None = None
    num_workers = 1

    def __init__(self, job: Job, workers: int) -> None:
        self.dataset, self.randomness = job.dataset, job.randomness
        self.reach = Reach()
        self._job, self._workers = job, workers
        self._reason: str | None = None

    def start(self, _: int) -> None:
        job = self._job
        reach = Reach().aim(job.dataset, job.collate_fn, False)
        needs_samples = _needs_samples(reach.current())
        self._reason = self._try_workers(reach)
        if self._reason is None and needs_samples:
            self._reason = self._try_samples(reach)

    def _try_workers(self, reach: Reach) -> str | None:
        """Runs worker_init_fn as the first, second and last of a fixed number of workers, and as
        the last of the most that there can be. All must leave the dataset the same."""
        init = self._job.worker_init_fn
        if init is None:
            self._start_as(0, self._workers)
            return None
        own = fingerprint_of({"worker_init_fn": (init, CALLED)}, Scope.NO_BULK | Scope.WORKER_STATE)
        for package, _, name in sorted(each.partition(":") for each in own.code.names):
            if "seed" in name.lower() and package not in _KNOWN_SEEDERS:
                return f"worker_init_fn seeds a generator of {package}'s"
        may_reach = own.code.writes or own.code.may_write or "dataset" in own.code.names
        scope = Scope.WORKER_STATE if may_reach else Scope.WORKER_STATE | Scope.NO_BULK

        cpus = os.sched_getaffinity(0)
        self._start_as(0, self._workers)
        if not _may_know_worker(init, own):
            return None
        first, variables = reach.walk(scope, None), _variables()
        others = {
            (each, self._workers) for each in {1, self._workers - 1} if 0 < each < self._workers
        }
        for number, workers in (*sorted(others), (MOST_WORKERS - 1, MOST_WORKERS)):
            try:
                self._start_as(number, workers)
            except Exception as error:
                return f"worker_init_fn fails for worker {number} ({type(error).__name__})"
            found = reach.walk(scope, first)
            if found.digest != first.digest:
                place = min(found.changes_since(first) or found.handles)
                return f"worker_init_fn gives each worker its own {spell(place)}"
            if os.sched_getaffinity(0) != cpus or _variables() != variables:
                return "worker_init_fn gives each worker its own CPUs or environment"
        return None

    def _start_as(self, number: int, workers: int) -> None:
        dataclasses.replace(self._job, num_workers=workers).start(number)  # type: ignore[type-var]

    def _try_samples(self, reach: Reach) -> str | None:
        """Makes the first sample and the last. They may change nothing but handles."""
        dataset, before = self.dataset, reach.walk(Scope.WORKER_STATE, None)
        made_by_trainer = {place for place, _ in before.lazy}
        for is_last in (False, True, True):
            with contextlib.suppress(Exception):  # The loader will tell of that.
                index = len(dataset) - 1 if is_last else 0
                get_many = attribute(dataset, "__getitems__")
                samples: Any = result_of(get_many([index])) if get_many else [dataset[index]]
                samples = list(map(result_of, samples)) if type(samples) is list else samples
                (self._job.collate_fn or list)(samples)
            found = reach.walk(Scope.WORKER_STATE, before)
            if changed := found.changes_since(before):
                return _changes(changed)
            before = found
        unexplained = [each for each in before.written_places() if not before.has_handle_in(each)]
        unexplained += [
            place
            for place, make in before.lazy
            if place not in made_by_trainer and _draws(make, before)
        ]
        return _changes(unexplained) if unexplained else None

    def make_fetcher(self, *_: object) -> "Trial":
        return self

    def fetch(self, _: object) -> str:
        return self._reason or ""

    def seed_batch(self, _: bytes) -> None:
        """Its one worker has torch's order."""

    def has_own_array_reducer(self) -> bool:
        return False


def _may_know_worker(init: object, own: Fingerprint) -> bool:
    """Whether `init` can tell workers apart: by its argument, by asking, or by a random draw."""
    if type(init) is not types.FunctionType or reads_of_self(init):
        return True
    packages = {each.partition(":")[0] for each in own.code.names if ":" in each}
    asks = own.code.names & _TELL_WORKERS_APART
    return bool(asks or "random" in packages or any("rand" in each for each in own.code.names))


def _draws(make: Callable[[], Any], found: Fingerprint) -> bool:
    call = CallTrace(DrawDetector(found, ("files",)), ())
    with contextlib.suppress(Exception):  # It may need arguments, or open only once.
        make()
    call.finish()
    return bool(call.draws)


def _variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if "SEED" not in name}


class Guard:
    """In a free worker, raises if the dataset changes itself in a way that no trial saw."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._found = reach.current()
        code = self._found.code
        self._whole: Fingerprint | None = None
        self._pass_number, self._due = _passes.number, math.inf
        if reach.is_guarded and code.may_write:
            self._check_whole()
        elif reach.is_guarded and code.may_change:  # Mostly harmless, so no start waits for it.
            self._due = time.monotonic() + _SECONDS_BEFORE_DOUBT

    def check(self) -> None:
        """After each batch. Large containers are checked in each epoch, and as time allows."""
        if (found := self._reach.current()) is not self._found:
            self._compare(found, self._found)
            self._found = found
        is_new_pass = self._pass_number != _passes.number and self._found.code.may_write
        if (self._whole is not None and is_new_pass) or time.monotonic() >= self._due:
            self._check_whole()

    def _check_whole(self) -> None:
        start = time.monotonic()
        found = self._reach.walk(Scope.WORKER_STATE, self._whole)
        self._whole = self._whole or found
        self._compare(found, self._whole)
        self._pass_number = _passes.number
        self._due = start + _COSTS_BETWEEN_WALKS * (time.monotonic() - start)

    def _compare(self, found: Fingerprint, earlier: Fingerprint) -> None:
        if self._reach.is_guarded and (changed := found.changes_since(earlier)):
            raise BadValue(
                f'{_changes(changed)}, so with num_workers="auto" a batch would depend on the '
                "worker that makes it; give num_workers a number"
            )

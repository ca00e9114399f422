"""What `num_workers="auto"` comes to for one loader."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

from .._errors import BadValue
from . import dependence, machine, starting
from .epochs import Crew
from .governor import Governor, usual_number
from .ledger import Setting
from .options import Options
from .protocol import Job
from .randomness import Randomness, stir
from .sampling import Order, Sampling
from .state import State
from .stats import Stats


class AutoNumber(int):
    """ "auto", for frameworks that do sums with `num_workers` and give it to a new loader."""


def number_for(ranks: int) -> AutoNumber:
    return AutoNumber(usual_number(machine.cpus(ranks)))


class Auto:
    """Its workers are either free to make any batch, or `fixed` in number and order."""

    def __init__(self) -> None:
        self.fixed: int | None = None
        self.reason: str | None = None
        self.governor: Governor | None = None
        self._is_settled = False
        self._must_be_free = False

    def is_free(self, job: Job, options: Options, ranks: int) -> bool:
        """Settles it, the first time. `options.workers` is the number to fix."""
        if not self._is_settled:
            reason = dependence.reason_in(job.dataset, job.collate_fn, job.iterable)
            if reason is None and not starting.can_keep_job(options.context):
                reason = "this multiprocessing context would give a late worker a later dataset"
            if reason is None and job.worker_init_fn is not None:
                reason = _try_worker_init_fn(job, options)
            if reason is not None and self._must_be_free:
                raise BadValue(
                    f"the state was saved while any worker could make any batch, and now {reason}; "
                    "resume with the same dataset, or start afresh with load_state_dict({})"
                )
            if reason is not None:
                self._fix(options.workers, reason)
            self._is_settled = True
        if self.fixed is None and self.governor is None:
            self.governor = Governor(machine.cpus(ranks), options.prefetch)
        return self.fixed is None

    def describe(self) -> State:
        """Its fields of the loader's state."""
        if self.fixed is None:
            return {"num_workers": "auto"}
        return {"num_workers": self.fixed, "fixed_because": self.reason}

    def load(self, state: State) -> None:
        """Goes on as a loader did whose state this is."""
        if state == {}:
            self._must_be_free = False
        elif state["num_workers"] != "auto":
            self.fixed, self._is_settled = state["num_workers"], True
            self.reason = state.get("fixed_because", "the state was saved with that number")
        elif state["epoch"] is not None:
            self._is_settled &= self.fixed is None
            self.fixed, self.reason, self._must_be_free = None, None, True

    def _fix(self, workers: int, reason: str) -> None:
        warnings.warn(
            f'num_workers="auto" is fixed at {workers}, in torch\'s order, as {reason}, and so a '
            "batch depends on the worker that makes it",
            stacklevel=5,
        )
        self.fixed, self.reason = int(workers), reason


def _try_worker_init_fn(job: Job, options: Options) -> str | None:
    """In a worker that is started for this alone."""
    probe = _Probe(job)
    options = Options(
        title=options.title, workers=1, context=options.context, timeout=options.timeout
    )
    crew = Crew(probe, options, Stats(), Setting())  # type: ignore[arg-type]
    try:
        order = Order(batches=[[0]], randomness=Randomness())
        sampling = Sampling(order, None)
        scheduler = crew.begin(sampling, sampling.begin(iter(order.batches)), None, None)
        _, _, box, error = scheduler.next_step()
        if error is not None:
            raise error
        return box[0] or None
    finally:
        crew.close()


class _Probe:
    """A job whose one batch says what another's worker_init_fn does."""

    iterable = False

    def __init__(self, job: Job) -> None:
        self.dataset, self.randomness = job.dataset, job.randomness
        self._init: Callable[[int], None] = job.worker_init_fn  # type: ignore[assignment]
        self._job = dataclasses.replace(job, worker_init_fn=None)  # type: ignore[type-var]
        self._reason = ""

    def start(self, worker: int) -> None:
        self._job.start(worker)
        stir()
        before = self.randomness.get()
        self._init(worker)
        if self.randomness.get() != before:
            self._reason = "worker_init_fn seeds a generator"
        elif found := dependence.generator_in((self.dataset, self._job.collate_fn)):
            self._reason = f"worker_init_fn makes a generator ({found})"

    def make_fetcher(self, *_: Any) -> "_Probe":
        return self

    def fetch(self, _: Any) -> str:
        return self._reason

    def has_own_array_reducer(self) -> bool:
        return False

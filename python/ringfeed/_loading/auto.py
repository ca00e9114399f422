"""Chooses a loader's policy. Under "auto" that is Free, unless a batch depends on its worker."""

import warnings

from .._errors import BadValue
from .._processes import machine, starting
from .accounts.ledger import Books
from .accounts.readings import Setting
from .delivery.pipeline import Pipeline
from .engine import Crew, Epoch
from .job import Job
from .options import Options
from .policies import dependence
from .policies.free import Free
from .policies.governor import Governor, usual_number
from .policies.in_turn import InTurn
from .policies.policy import Outline, Policy
from .policies.shared import Shared
from .resume.randomness import Randomness
from .resume.sampling import Order, Sampling
from .resume.state import State, first_version_of
from .sharing.membership import Sharing


class AutoNumber(int):
    """ "auto", for frameworks that do sums with `num_workers` and give it to a new loader."""


def number_for(ranks: int) -> AutoNumber:
    return AutoNumber(usual_number(machine.cpus(ranks)))


class Auto:
    """What "auto" comes to for one loader: free workers, or a `fixed` number in torch's order."""

    def __init__(self) -> None:
        self.fixed: int | None = None
        self.reason: str | None = None
        self._governor: Governor | None = None
        self._must_be_free = False
        self._is_of_old_run = False  # Before state version 3, a changing dataset stayed free.
        self._passed_trial: object = None
        self._has_samplers_rank: bool | None = None  # A run keeps the rule that it began with.

    def decide(self, job: Job, options: Options) -> None:
        """Before each new set of workers, decides whether any worker may make any batch. It may
        start a process to try that. If not, the number is fixed at `options.workers`."""
        if self.fixed is None and (reason := self._reason_to_fix(job, options)):
            if self._must_be_free:
                raise BadValue(
                    f"the state was saved while any worker could make any batch, and now {reason}; "
                    "resume with the same dataset, or start afresh with load_state_dict({})"
                )
            self._fix(options.workers, reason)
        self._must_be_free = False
        job.reach.is_guarded = not self._is_of_old_run

    def seeds_by_samplers_rank(self, options: Options) -> bool:
        """Otherwise a batch's seed has the rank of the process."""
        if self._has_samplers_rank is None:
            self._has_samplers_rank = bool(options.shared)
        return self._has_samplers_rank

    def policy(self, options: Options, ranks: int, sharing: Sharing | None = None) -> Policy:
        if self.fixed is not None:
            return InTurn(options)
        self._governor = self._governor or Governor(machine.cpus(ranks), options.prefetch)
        if sharing is None:
            return Free(options, self._governor)
        return Shared(options, self._governor, *sharing)

    def check_prefetch_epochs(self, options: Options) -> None:
        if self.fixed is not None:
            options.refuse_prefetch_epochs(f"needs free workers, and {self.reason}")

    def describe(self) -> State:
        """The fields of the loader's state that say what was decided."""
        if self.fixed is None:
            return {"num_workers": "auto"} | (
                {"seeded_by": "sampler"} if self._has_samplers_rank else {}
            )
        return {"num_workers": self.fixed, "fixed_because": self.reason}

    def load(self, state: State) -> None:
        """Takes over the decision of the loader that saved `state`."""
        if state == {}:
            self._must_be_free = self._is_of_old_run = False
            self._has_samplers_rank = None
        elif state["num_workers"] != "auto":
            self.fixed = state["num_workers"]
            self.reason = state.get("fixed_because", "the state was saved with that number")
        elif state["epoch"] is not None:
            self.fixed, self.reason, self._must_be_free = None, None, True
            self._is_of_old_run = first_version_of(state) < 3
            self._has_samplers_rank = state.get("seeded_by") == "sampler"

    def _reason_to_fix(self, job: Job, options: Options) -> str | None:
        if reason := dependence.reason_in_kind(job):
            return reason
        if not starting.can_keep_job(options.context):
            return "this multiprocessing context would give a late worker a later dataset"
        if self._is_of_old_run:
            return None
        found = job.reach.aim(job.dataset, job.collate_fn, False).current()
        reason = dependence.reason_in_code(found)
        subject = (
            id(job.dataset),
            id(job.worker_init_fn),
            found.code.writes,
            found.code.may_write,
            found.code.may_change,
        )
        if reason is None and subject != self._passed_trial and dependence.needs_trial(job, found):
            reason = _run_trial(job, options)
        self._passed_trial = None if reason else subject
        return reason

    def _fix(self, workers: int, reason: str) -> None:
        warnings.warn(
            f'num_workers="auto" is fixed at {workers}, in torch\'s order, as {reason}, and so a '
            "batch depends on the worker that makes it",
            stacklevel=5,
        )
        self.fixed, self.reason = int(workers), reason


def _run_trial(job: Job, options: Options) -> str | None:
    """The reason to fix the number, if a worker that is started for this alone finds one."""
    trial = dependence.Trial(job, options.workers)
    options = Options(
        title=options.title, workers=1, context=options.context, timeout=options.timeout
    )
    crew = Crew(trial, options, InTurn(options), Pipeline(options), Books(), Setting())
    try:
        sampling = Sampling(Order(batches=[[0]], randomness=Randomness()), None)
        _, _, batch, error = crew.begin(Epoch(sampling, None, Outline(), {}, {}), None).next_step()
        if error is not None:
            raise error
        return str(batch.content) or None
    finally:
        crew.close()

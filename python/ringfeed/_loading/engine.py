"""Opens epochs, for either loader and either policy."""

import dataclasses
import weakref
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from .. import _passes
from .._duck_typing import is_stateful
from .accounts import stages
from .accounts.ledger import Books, Ledger
from .accounts.readings import Setting
from .delivery.pipeline import Pipeline
from .job import Job
from .options import Options
from .policies.policy import Outline, Plan, Policy, Positions
from .resume import plain
from .resume.position import Position
from .resume.sampling import Order, Sampling
from .resume.state import State
from .scheduler import Scheduler


class Past(NamedTuple):
    """What an epoch follows on from."""

    resumed: State | None
    """The saved epoch, if it is to be taken up in the middle."""
    ended: State | None
    """The saved epoch, if it was over."""
    is_unbroken: bool
    """False after a state was loaded, or an iter() was interrupted."""
    has_workers: bool
    """Whether the workers of the last epoch serve this one too."""


class Epoch(NamedTuple):
    sampling: Sampling
    indices: Iterator[object] | None
    """The pass over the sampler, if the loader has had to start that itself."""
    outline: Outline
    seeds: State
    """What the loader needs to make the same epoch again."""
    fields: State
    """The loader's own state, beside the epoch's."""


class Running(NamedTuple):
    """The latest epoch, if there has been one. It outlives its iterator and its workers."""

    scheduler: Scheduler | None
    seeds: State
    fields: State


class Crew:
    """One set of workers, for one epoch or for many."""

    def __init__(
        self,
        job: Job,
        options: Options,
        policy: Policy,
        pipeline: Pipeline,
        books: Books,
        setting: Setting,
    ) -> None:
        reach = job.reach.aim(job.dataset, job.collate_fn, job.iterable)
        needs_walk = options.snapshot_every_n_steps or _passes.has_caches
        # Forked workers inherit this walk.
        self._caches = tuple(dict.fromkeys(reach.current().caches)) if needs_walk else ()
        caches = tuple(map(weakref.ref, self._caches))
        setting = dataclasses.replace(setting, caches=caches, is_auto=policy.sizes_pool)
        self._ledger = Ledger(books, setting, reach.release)
        if mover := pipeline.mover:
            self._ledger.counters.append(mover.totals.copy)
        self.workers = policy.make_workers(job, self._ledger, pipeline)
        self._scheduler: Scheduler | None = None
        self._job = job
        self._options = options
        self._policy = policy
        self._has_state = bool(options.snapshot_every_n_steps) and is_stateful(job.dataset)

    def begin(self, epoch: Epoch, ended: State | None) -> Scheduler:
        cursor = epoch.sampling.begin(epoch.indices)
        options = self._options
        positions: Positions = ()
        if ended is not None and not options.workers:
            self._job.reach.require_restorable()
        if (last := self._scheduler) is not None:
            positions = last.state.positions_after(last.state.tasks)
            last.drop_batches()
            self.workers.forget_tasks()
        elif ended is not None and (options.persistent if options.workers else self._has_state):
            positions = _positions_in(ended)
        return self._start(epoch, self._policy.plan_new(epoch.outline, cursor, positions))

    def resume(self, epoch: Epoch, saved: State) -> Scheduler:
        if not self._options.workers:  # Otherwise each worker checks its own dataset.
            self._job.reach.require_restorable()
        feed = saved["feed"]
        backlog = [indices for _, indices in plain.decode(feed["tasks"])]
        cursor = epoch.sampling.resume(saved["sampling"], backlog, is_over=False)
        plan = self._policy.plan_resumed(epoch.outline, cursor, _positions_in(saved), feed["turn"])
        return self._start(epoch, plan._replace(wasted=feed.get("void", 0)))

    def close(self) -> None:
        (self._scheduler or self.workers).close()

    def _start(self, epoch: Epoch, plan: Plan) -> Scheduler:
        policy, workers, ledger, options = self._policy, self.workers, self._ledger, self._options
        scheduler = Scheduler(policy, workers, ledger, options, epoch.sampling, epoch.outline, plan)
        is_first = self._scheduler is None
        try:
            ledger.open_epoch()
            with _passes.forking(self._caches if is_first and workers.forks else ()):
                if is_first:
                    policy.start_workers(plan.positions)
            if options.workers:
                scheduler.deal()
                workers.await_start()
            # As in torchdata, the state of a dataset is there once iter() returns.
            if self._has_state or not options.workers:
                scheduler.await_beginning()
        except BaseException:
            scheduler.close()
            raise
        if options.workers:
            self._job.reach.release()
        ledger.meter.lap(stages.START)
        self._scheduler = scheduler
        return scheduler


class Front(Protocol):
    """What a loader does for the engine in one iter(): all that depends on how it draws seeds."""

    options: Options

    @property
    def order(self) -> Order | None:
        """The loader's sampler, if that carries anything from one epoch to the next."""

    def draw_epoch(self, past: Past) -> Epoch: ...

    def make_crew(self) -> Crew:
        """Is called after draw_epoch(), if the epoch needs new workers."""


class Engine:
    """Stands behind one iterator, and ends its workers when that iterator is dropped."""

    scheduler: Scheduler

    def __init__(self, iterator: object) -> None:
        self.crew: Crew | None = None
        weakref.finalize(iterator, self.close)

    @property
    def is_running(self) -> bool:
        crew = self.crew
        return crew is not None and not (crew.workers.closed or crew.workers.are_inherited())

    def open_epoch(self, front: Front, saved: State | None, is_unbroken: bool) -> Running:
        resumed = ended = None
        if saved is not None and not saved["finished"]:
            resumed = saved
        elif saved is not None:
            ended = saved if "feed" in saved else None  # Or no workers have run.
            if front.order is not None:
                sampling = Sampling(front.order, front.options.snapshot_every_n_steps)
                sampling.resume(saved["sampling"], [], is_over=True)
        has_workers = is_unbroken and self.is_running
        if not has_workers:
            self.close()
        epoch = front.draw_epoch(Past(resumed, ended, is_unbroken, has_workers))
        if not has_workers or self.crew is None:
            self.crew = front.make_crew()
        crew = self.crew
        self.scheduler = crew.resume(epoch, resumed) if resumed else crew.begin(epoch, ended)
        return Running(self.scheduler, epoch.seeds, epoch.fields)

    def close(self) -> None:
        if self.crew is not None:
            self.crew.close()


def _positions_in(saved: State) -> Positions:
    return tuple(map(Position.from_state, saved["feed"]["workers"]))

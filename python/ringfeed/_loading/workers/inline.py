"""The trainer as its own only worker."""

import contextlib
from collections.abc import Sequence

from ..accounts import stages
from ..accounts.ledger import Ledger
from ..delivery.batch import Failure
from ..delivery.pipeline import Pipeline
from ..job import Job
from ..options import Options
from ..resume.position import BEGIN, FETCH, Position
from ..source import Source
from .protocol import BATCH, BEGUN, EXHAUSTED, FAILED, Task, WorkerLost


class Inline:
    """Serves each task when the task is awaited. `Workers` says what its methods do."""

    closed = forks = False

    def __init__(self, job: Job, options: Options, ledger: Ledger, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self._job = job
        self._interval = options.snapshot_every_n_steps
        self._ledger = ledger
        self._source: Source | None = None
        """None in the middle of a task, and so after a task that was interrupted."""

    def are_inherited(self) -> bool:
        return False

    def start(self, number: int, position: Position) -> None:
        self._source, ledger = None, self._ledger
        source = Source(
            self._job, self._interval, ledger.meter, ledger.overlapped, owns_random=False
        )
        # The generators are the caller's own, and only borrowed for the replay.
        with contextlib.ExitStack() as borrowed:
            if position != Position():
                borrowed.enter_context(self._job.randomness.preserved())
                borrowed.enter_context(self._job.reach.preserved())
            source.restore(position)
        self._source = source

    def start_all(self, positions: Sequence[Position]) -> None:
        self.start(0, positions[0])

    def send(self, task: Task | None = None) -> None:
        """Nothing happens ahead of the trainer."""

    await_start = forget_tasks = send

    def has_answered(self, task: Task) -> bool:
        return task.outcome is not None

    def await_any(self, tasks: Sequence[Task], lane: int | None) -> Task:
        task, source = tasks[0], self._source
        if source is None:
            raise WorkerLost(0)
        self._source = None
        if task.kind == BEGIN:
            task.answer(BEGUN, source.begin(task.argument), None)
        else:
            self._fetch(task, source)
        self._source = source
        return task

    def refine(self, number: int, position: Position) -> Position:
        source = self._source
        if source is None or not source.is_stateful:
            return position
        return position.after(FETCH, None, source.snapshot(), position.exhausted)

    def close(self, busy: bool = True) -> None:
        """An iterator may go on all the same."""
        if self._source is not None:
            self._source.close()
        self.pipeline.close()
        self._ledger.close()

    def _fetch(self, task: Task, source: Source) -> None:
        meter = self._ledger.meter
        try:
            batch = source.fetch(task.argument)
            note = source.note(batch)
            if note is not None:
                meter.lap(stages.SNAPSHOT)
            task.answer(BATCH, note, batch)
            if slowest := stages.newly_slowest(meter):
                self._ledger.note_slowest(slowest)
        except Exception as error:
            failure = None if source.exhausted else Failure(type(error), "", error)
            task.answer(EXHAUSTED if source.exhausted else FAILED, source.note(None), failure)

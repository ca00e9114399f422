"""What the scheduler asks of a policy, and the plan of an epoch that the two share."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from ..accounts.ledger import Ledger
from ..delivery.pipeline import Pipeline
from ..job import Job
from ..resume.position import FETCH, REPLAY, Position
from ..resume.sampling import Cursor
from ..step import new
from ..workers.protocol import BATCH, EXHAUSTED, Task, Workers

Positions = tuple[Position, ...]
Forecast = tuple[int, int, Iterable[object]]
"""The seed, the number and the batches of indices that the next epoch will probably have."""


class Outline(NamedTuple):
    """What a loader knows of an epoch before it runs. Each policy uses what it needs."""

    argument: int | None = None
    """For the job's make_fetcher()."""
    seed: int = 0
    number: int = 0
    batches: int = 0
    """How many the epoch has, or 0 if only the user's sampler could say."""
    is_private: bool = False
    """Whether nothing but the loader can see how far the sampler has been drawn."""
    forecast: Callable[[], Forecast] | None = None
    rank: int = 0
    """It goes into each batch's seed."""


class Plan(NamedTuple):
    """Where an epoch stands."""

    tasks: tuple[Task, ...]
    """Dealt, and not yet delivered."""
    positions: Positions
    """Where each worker is before those tasks."""
    cursor: Cursor
    """Where the sampler is after those tasks."""
    turn: int = 0
    """The worker that gets the next task."""
    dealt: int = 0
    """The number of the next batch."""
    fetches: int = 0
    """How many of the tasks are for a batch."""
    delivered: int = 0
    wasted: int = 0
    """Tasks that came to a worker after its stream's end. As in torch, they are not replaced."""
    finished: bool = False

    def past(self, task: Task, batches: int) -> "Plan":
        """The plan without `task`, which has given the trainer that many batches."""
        tasks, positions, cursor, turn, dealt, fetches, delivered, wasted, _ = self
        tasks = tasks[1:] if task is tasks[0] else tuple(t for t in tasks if t is not task)
        if task.note is not None or task.outcome != BATCH:
            each, number = list(positions), task.worker
            wasted += each[number].exhausted and task.kind == FETCH
            is_end = task.outcome == EXHAUSTED
            each[number] = each[number].after(task.kind, task.argument, task.note, is_end)
            positions = tuple(each)
        fetches -= task.kind == FETCH
        delivered += batches
        return new(Plan, (tasks, positions, cursor, turn, dealt, fetches, delivered, wasted, False))

    def dealing(self, task: Task, cursor: Cursor) -> "Plan":
        """The plan with one more task, whose indices have brought the sampler to `cursor`."""
        tasks, positions, _, _, dealt, fetches, delivered, wasted, _ = self
        turn = (task.worker + 1) % len(positions)
        tasks += (task,)
        dealt, fetches = dealt + 1, fetches + 1
        return new(Plan, (tasks, positions, cursor, turn, dealt, fetches, delivered, wasted, False))

    def positions_after(self, tasks: Iterable[Task]) -> Positions:
        """Where the workers will be once they have served these tasks too."""
        positions = list(self.positions)
        for task in tasks:
            note = REPLAY if task.outcome is None else task.note
            exhausted = task.outcome == EXHAUSTED
            positions[task.worker] = positions[task.worker].after(
                task.kind, task.argument, note, exhausted
            )
        return tuple(positions)


class Dealer(Protocol):
    """The scheduler, as its policy sees it."""

    state: Plan

    def deal(self) -> None: ...


class Policy(Protocol):
    """One serves one set of workers, for as many epochs as those last."""

    in_order: bool
    sizes_pool: bool
    """Whether the policy chooses the number of workers."""
    window: int
    """The fewest batches that are drawn ahead of the trainer."""

    def make_workers(self, job: Job, ledger: Ledger, pipeline: Pipeline) -> Workers: ...

    def start_workers(self, positions: Positions) -> None: ...

    def plan_new(self, outline: Outline, cursor: Cursor, positions: Positions) -> Plan:
        """`positions` are empty unless the workers go on from an earlier epoch."""

    def plan_resumed(
        self, outline: Outline, cursor: Cursor, positions: Positions, turn: int
    ) -> Plan:
        """`positions` are empty if the epoch was taken over from other ranks."""

    def turn_to_save(self, plan: Plan, fetches: Sequence[Task]) -> int:
        """What plan_resumed() needs to deal these tasks as they were dealt."""

    def limits(self, wasted: int) -> tuple[int, int]:
        """How many batches to draw ahead, and how many of the tasks to send to the workers."""

    def note_sampler_ended(self, room: int) -> None:
        """The workers have room for that many more tasks than the epoch has left."""

    def await_next(self, dealer: Dealer) -> Task:
        """The answered task that the trainer is to take next. Raises WorkerLost."""

    def position_of_successor(self, plan: Plan, number: int) -> Position:
        """Where the worker starts that replaces a lost worker."""

"""What a trainer and its workers say to each other, and the parts that a policy supplies.

Each worker replies in a lane of the trainer's channel. How requests reach it is the policy's
choice. Tickets only grow, so a request that is sent again after an interruption does no harm.
"""

import itertools
import pickle
import signal
from collections.abc import Callable, Sequence
from typing import Final, Literal, NamedTuple, Protocol

from ..._messaging.sender import Sender
from ..._processes.pickled_job import Unpickle
from ..accounts.stages import Row, Slowest, describe_indices
from ..delivery.batch import Batch
from ..delivery.pipeline import Pipeline
from ..resume.position import FETCH, Kind, Position, StateNote
from ..source import Source

Outcome = Literal[0, 1, 2, 3, 4]
BATCH: Final = 0
FAILED: Final = 1  # The value is a Failure.
EXHAUSTED: Final = 2  # This worker's copy of an iterable dataset has ended.
BEGUN: Final = 3
HELLO: Final = 4  # A worker's first word, with its pid in place of a ticket.

DUMP_STACK: Final = signal.SIGRTMAX - 3
AWAITED_CALL: Final = "\0"  # In a worker's log, it comes before the marked call that is awaited.

Key = tuple[int, int, int, int]
"""Which batch a task is for: the loader's seed, the epoch, the rank and the batch's number."""
NO_RANK: Final = -1
"""For a process among several, whose sampler does not say which of them get the same batches. The
batch's indices then go into its seed, as they do with any lower rank."""

tickets = itertools.count(1)


class ExactSender(Sender):
    _exact = True


class Request(NamedTuple):
    """A task, as its worker gets it."""

    ticket: int
    kind: Kind
    argument: object
    """The indices of a batch, or the job's argument for an epoch."""
    key: Key | None = None


class Reply(NamedTuple):
    ticket: int
    outcome: Outcome
    note: StateNote
    slowest: Slowest | None
    value: object
    copied_bytes: int

    @staticmethod
    def send(
        lane: Sender,
        ticket: int,
        outcome: Outcome,
        note: StateNote = None,
        slowest: Slowest | None = None,
        values: list[object] | None = None,
    ) -> None:
        """Takes the value out of `values`. If that was the last reference to a batch, tensors that
        were made in the lane need no copy."""
        lane._give((ticket, outcome, note, slowest), values or [None])


class Task:
    """A request in the trainer, from when it is dealt until the trainer has gone past it."""

    __slots__ = (
        "argument",
        "attempts",
        "batch",
        "is_sent",
        "key",
        "kind",
        "note",
        "outcome",
        "ticket",
        "worker",
    )

    def __init__(self, worker: int, kind: Kind, argument: object, key: Key = (0, 0, 0, 0)) -> None:
        self.ticket = next(tickets)
        self.worker = worker
        self.kind = kind
        self.argument = argument
        self.key = key
        self.attempts = 1
        self.is_sent = False
        self.outcome: Outcome | None = None

    def answer(self, outcome: Outcome, note: StateNote, content: object) -> None:
        self.batch = Batch(content) if outcome <= FAILED else Batch()
        self.note = note
        self.outcome = outcome  # Last, as the outcome says that the other fields are there.


def describe_work(unanswered: Sequence[Task]) -> str:
    """What the worker that has these tasks is doing."""
    task = next((each for each in unanswered if each.kind == FETCH), None)
    if task is None:
        return "between batches"
    indices = describe_indices(task.argument)
    if indices == "None" or indices.startswith("[None"):
        return "reading the next batch of an iterable dataset"
    return f"loading samples {indices}"


class WorkerLost(Exception):
    """Without a `cause` the worker is not to blame: an interruption spoilt it, or its start."""

    def __init__(
        self,
        number: int,
        cause: str | None = None,
        tasks: Sequence[Task] = (),
        last_words: str = "",
    ) -> None:
        self.number = number
        self.cause = cause
        self.tasks = tasks
        self.last_words = last_words


class Workers(Protocol):
    """Who serves a scheduler's tasks: a pool of processes, or the trainer itself."""

    closed: bool
    forks: bool
    pipeline: Pipeline

    def are_inherited(self) -> bool:
        """Whether this process is a fork of the one that they serve. It must leave them alone: its
        tickets repeat the parent's, so the parent would take their batches for its own."""

    def start(self, number: int, position: Position) -> None:
        """Puts a new worker at `position`. It gets the tasks of any old worker of that number."""

    def start_all(self, positions: Sequence[Position]) -> None: ...

    def await_start(self) -> None:
        """Waits briefly, until the tasks that have been sent are sure to be served."""

    def send(self, task: Task) -> None:
        """Never waits. It may be called again for the same task."""

    def forget_tasks(self) -> None:
        """Drops the tasks of an epoch that was left. Their replies are dropped as they come."""

    def has_answered(self, task: Task) -> bool:
        """Never waits."""

    def await_any(self, tasks: Sequence[Task], lane: int | None) -> Task:
        """One of `tasks` that has its answer: with `lane`, the first. Raises WorkerLost."""

    def refine(self, number: int, position: Position) -> Position:
        """`position`, or the same place with nothing to replay."""

    def close(self, busy: bool = True) -> None: ...


class Dispatch(Protocol):
    """The trainer's end of the way in which a policy gets tasks to workers. Nothing here waits."""

    unanswered: dict[int, Task]
    """By ticket. The pool takes each task out as its reply comes."""

    def open(self, number: int) -> int:
        """The descriptor from which a new worker is to read its requests."""

    def greet(self, number: int) -> None:
        """The worker has said hello."""

    def reaches(self, number: int) -> bool:
        """Whether the worker will get its tasks with no more help from the trainer."""

    def send(self, task: Task) -> None: ...

    def flush(self, number: int) -> None:
        """Sends the worker what there was no room for."""

    def forget_tasks(self) -> None: ...

    def worker_of(self, task: Task) -> int | None: ...

    def tasks_of(self, number: int) -> list[Task]: ...

    def dismiss(self, number: int) -> bool:
        """Tells the worker to leave. False if the worker cannot hear that yet."""

    def is_dismissed(self, number: int) -> bool: ...

    def note_gone(self, number: int) -> None:
        """A dismissed worker has ended."""

    def dismiss_all(self) -> None: ...

    def close(self) -> None: ...


class Role(Protocol):
    """A policy's half in a worker: where requests come from, and what goes with serving them."""

    def take(self, lane: Sender) -> Request | None:
        """Waits for room in the lane, and for a request. None once the worker is dismissed."""

    def begin(self, source: Source, request: Request) -> StateNote: ...

    def fetch(self, source: Source, request: Request) -> object: ...

    def close(self) -> None: ...


class Terms(NamedTuple):
    """What a policy tells the pool."""

    dispatch: Dispatch
    open_role: Callable[[int, Row], Role]
    """Runs in each worker, with the descriptor from `dispatch.open()` and the worker's row."""
    lanes: int
    lane_depth: int
    starts_late: bool
    """Whether workers may start in the middle of an epoch, and need the job as it was at first."""
    takes_snapshots: bool
    unpickle: Unpickle = pickle.loads
    """Runs first, in each worker that is not forked from the trainer."""

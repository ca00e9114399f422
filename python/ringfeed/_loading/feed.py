"""Deals out the batches of an epoch to a pool, and gives them back in order."""

import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .._errors import BadValue, WorkerFailed
from . import protocol
from .pool import Options, Pool
from .position import Position, Snapshot
from .stats import Stats

_POLL_SECONDS = 0.1
# iter() waits this long for workers to start, so that they prefetch while the caller gets ready.
_START_SECONDS = 0.5
_MOST_ATTEMPTS = 3


@dataclass(slots=True)
class _Task:
    worker: int
    indices: Any
    reply: tuple[int, Any, Snapshot] | None = None
    attempts: int = 1


class Feed:
    """Workers take tasks in turn, and each batch that is taken gives out one more, as in torch."""

    def __init__(self, job: protocol.Job, options: Options, stats: Stats) -> None:
        if options.restarts and job.iterable:
            raise BadValue(
                "restart_workers needs a dataset that can be indexed, as the batches of an "
                "iterable one cannot be asked for again; leave it 0"
            )
        self._options = options
        self._iterable = job.iterable
        self._tasks: dict[int, _Task] = {}  # By ticket, from when they are given out until taken.
        self._tickets = 0
        self._turn = 0
        self._draw: Callable[[], Any] = iter(()).__next__
        self._epoch_argument: Any = None
        self._positions = [Position() for _ in range(options.workers)]
        self._beginning: dict[int, int] = {}  # The workers whose BEGIN is awaited, by ticket.
        self._restarts = 0
        self._failure: str | None = None
        self.finished = False
        self.pool = Pool(job, options, stats)
        try:
            self.pool.start()
        except BaseException:
            self.close()
            raise

    @property
    def closed(self) -> bool:
        return self.pool.closed

    def close(self) -> None:
        """Ends the workers. The state can still be taken."""
        self.pool.close()
        for task in self._tasks.values():
            task.reply = None

    def begin(self, sampler: Iterator[Any], argument: Any, state: Any = None) -> None:
        """Starts an epoch, or with the `state` of one, goes on with it."""
        is_first = self._tickets == 0
        self._tasks.clear()
        self._beginning.clear()
        self._draw, self._epoch_argument = sampler.__next__, argument
        self._turn = self._restarts = 0
        self.finished = False
        self.pool.busy = True
        for number, position in enumerate(self._positions):
            position.exhausted = False
            if state is not None:
                position = self._positions[number] = Position.from_state(state["workers"][number])
            ticket = self._begin_worker(number, position if is_first else Position())
            if not is_first:
                self._beginning[ticket] = number
        # What is left of the last epoch comes first, and is dropped.
        self._wait(lambda: not self._beginning)

        if state is None:
            for _ in range(self._options.prefetch * self._options.workers):
                self._give_out()
        else:
            self._turn = state["turn"]
            for number, indices in state["tasks"]:
                self._ask(number, indices)
        give_up = time.monotonic() + _START_SECONDS
        for each in self.pool.workers:
            while not (each.greeted or each.is_dead()) and time.monotonic() < give_up:
                self.pool.collect(self._on_reply, each.number, 0.02)

    def state(self) -> dict[str, Any]:
        """With where the sampler is now, all that begin() needs to go on from here."""
        return {
            "turn": self._turn,
            "tasks": [[task.worker, task.indices] for task in self._tasks.values()],
            "workers": [position.to_state() for position in self._positions],
        }

    def take(self) -> Any:
        """The next batch. Raises StopIteration, or what its worker raised."""
        tasks = self._tasks
        while tasks:
            if self.pool.closed:
                raise WorkerFailed(self._failure or "the loader was closed; iterate over it again")
            ticket = self._await_next()
            task = tasks.pop(ticket)
            outcome, value, snapshot = task.reply  # type: ignore[misc]
            if snapshot is not None:
                self._positions[task.worker].advance(task.indices, snapshot, self._iterable)
            if outcome == protocol.EXHAUSTED:
                self._positions[task.worker].exhausted = True
            self._give_out()
            if outcome == protocol.BATCH:
                self.pool.counters.batches += 1
                return value
            if outcome == protocol.FAILED:
                value.reraise()
        if self._failure is not None:
            raise WorkerFailed(self._failure)
        self.finished = True
        self.pool.busy = False
        if not self._options.persistent:
            self.close()
        raise StopIteration

    def _begin_worker(self, number: int, position: Position) -> int:
        self._tickets += 1
        argument = self._epoch_argument, position.copy()
        self.pool.workers[number].request((self._tickets, protocol.BEGIN, argument))
        return self._tickets

    def _give_out(self) -> None:
        try:
            indices = self._draw()
        except StopIteration:
            return
        workers = self._options.workers
        for _ in range(workers):
            number, self._turn = self._turn, (self._turn + 1) % workers
            if self._positions[number].exhausted:
                continue
            if self._options.in_order or self._has_room(number):
                self._ask(number, indices)
                return

    def _has_room(self, number: int) -> bool:
        active = sum(not position.exhausted for position in self._positions)
        share = self._options.prefetch * self._options.workers // active
        return sum(task.worker == number for task in self._tasks.values()) < share

    def _ask(self, number: int, indices: Any) -> None:
        self._tickets = ticket = self._tickets + 1
        try:
            self.pool.workers[number].request((ticket, protocol.FETCH, indices))
        except Exception as error:
            self._fail(f"the indices of a batch could not be sent to a worker: {error}")
        self._tasks[ticket] = _Task(number, indices)

    def _on_reply(
        self, number: int, ticket: int | None, outcome: int, value: Any, snapshot: Snapshot
    ) -> None:
        if ticket is None:
            ticket = next(self._unanswered(number), 0)
        if (task := self._tasks.get(ticket)) is not None:
            task.reply = task.reply or (outcome, value, snapshot)
        elif self._beginning.pop(ticket, None) is not None:
            self._positions[number] = Position()
            self._positions[number].advance(None, snapshot, self._iterable)

    def _unanswered(self, number: int | None = None) -> Iterator[int]:
        for ticket, task in self._tasks.items():
            if task.reply is None and number in (None, task.worker):
                yield ticket

    def _first_answered(self) -> int:
        return next((ticket for ticket, task in self._tasks.items() if task.reply), 0)

    def _await_next(self) -> int:
        """The ticket of the task to take next, once it has its reply."""
        start = time.perf_counter()
        if self._options.in_order:
            ticket = next(iter(self._tasks))
            task = self._tasks[ticket]
            self._wait(lambda: task.reply, task.worker)
        else:
            self._wait(self._first_answered)
            ticket = self._first_answered()
        self.pool.counters.trainer_wait_seconds += time.perf_counter() - start
        return ticket

    def _wait(self, done: Callable[[], object], lane: int | None = None) -> None:
        """Takes replies until `done()`, and deals with workers that die or hang."""
        start = last_reply = last_check = time.perf_counter()
        timeout, warn_after = self._options.timeout, self._options.warn_after
        poll = min(timeout, _POLL_SECONDS) if timeout else _POLL_SECONDS
        while not done():
            came = self.pool.collect(self._on_reply, lane, poll)
            # Others' batches are best left in their lanes, but any reply puts off a timeout.
            if not came and (timeout or not all(each.greeted for each in self.pool.workers)):
                came = self.pool.collect(self._on_reply, None, 0)
            now = time.perf_counter()
            if came:
                last_reply = now
                if now - last_check < _POLL_SECONDS or done():
                    continue
            last_check = now
            for each in self.pool.workers:
                each.flush()
                if each.is_dead():
                    self._recover(each.number, each.obituary())
                    start = last_reply = now = time.perf_counter()
            if timeout and now - last_reply >= timeout:
                number = self._holding_up()
                cause = f"{self._options.title} timed out after {timeout} seconds"
                if not self._options.restarts:
                    raise WorkerFailed(cause)
                self._recover(number, f"{cause} on worker {number}")
                start = last_reply = time.perf_counter()
            elif warn_after is not None and now - start >= warn_after:
                self._warn_of_hang(now - start)
                warn_after = None

    def _holding_up(self) -> int:
        ticket = next(self._unanswered(), None)
        return (
            next(iter(self._beginning.values()), 0)
            if ticket is None
            else self._tasks[ticket].worker
        )

    def _doing(self, number: int) -> str:
        ticket = next(self._unanswered(number), None)
        if ticket is None:
            return "between batches"
        if self._iterable:
            return "reading the next batch of an iterable dataset"
        indices = repr(self._tasks[ticket].indices)
        return f"loading samples {indices if len(indices) <= 2000 else indices[:2000] + '...'}"

    def _warn_of_hang(self, seconds: float) -> None:
        each = self.pool.workers[self._holding_up()]
        warnings.warn(
            f"{self._options.title} on rank {self._options.rank} has waited {seconds:.0f} seconds "
            f"for worker {each.number} (pid {each.pid}), which is {self._doing(each.number)}. "
            f"Its stack:\n{each.stack()}",
            RuntimeWarning,
            stacklevel=2,
        )

    def _recover(self, number: int, cause: str) -> None:
        """Starts a new worker where this one was, or gives up."""
        while self.pool.collect(self._on_reply, None, 0):
            pass
        cause = f"{cause}, {self._doing(number)}"
        lost = [(ticket, self._tasks[ticket]) for ticket in self._unanswered(number)]
        if not self._options.restarts:
            self._fail(cause)
        if lost and lost[0][1].attempts == _MOST_ATTEMPTS:
            self._fail(
                f"{cause}. That batch has ended {_MOST_ATTEMPTS} workers; look at its samples"
            )
        if self._restarts == self._options.restarts:
            self._fail(f"{cause}. The epoch has had its {self._restarts} restart_workers")
        warnings.warn(f"{cause}. Starting another.", RuntimeWarning, stacklevel=2)
        self._restarts += 1
        self.pool.replace(number)

        position = self._positions[number].copy()
        for task in self._tasks.values():
            if task.worker == number and task.reply is not None:
                position.advance(task.indices, task.reply[2], self._iterable)
        ticket = self._begin_worker(number, position)
        if number in self._beginning.values():
            self._beginning = {a: b for a, b in self._beginning.items() if b != number}
            self._beginning[ticket] = number
        for nth, (ticket, task) in enumerate(lost):
            task.attempts += nth == 0
            self.pool.workers[number].request((ticket, protocol.FETCH, task.indices))

    def _fail(self, cause: str) -> None:
        self._failure = cause
        self.close()
        raise WorkerFailed(cause)

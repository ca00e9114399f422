"""Worker processes, and the channel that they reply in."""

import collections
import functools
import os
import time
import warnings
import weakref
from collections.abc import Sequence
from multiprocessing import util
from typing import Protocol

from ..._descriptors import descriptor_in, memory_file
from ..._errors import BadValue, SenderAborted, SenderDied, WorkerFailed
from ..._processes.starting import UNKNOWN_EXIT, Starter, StartOptions
from ..accounts import stages
from ..accounts.ledger import Ledger
from ..delivery.pipeline import Pipeline
from ..job import Job
from ..options import Options
from ..resume.position import Position
from ..step import new
from .process import WorkerProcess
from .protocol import AWAITED_CALL, HELLO, Reply, Task, Terms, WorkerLost, describe_work
from .worker import Setup

_POLL_SECONDS = 0.1
# Reading its memory takes a worker 10 ms, so the first reading waits: in a later epoch, for longer.
_MEMORY_SECONDS, _LATER_MEMORY_SECONDS = 0.25, 3.0
# iter() waits this long for workers to start, so that they prefetch while the caller gets ready.
_START_SECONDS = 0.5
# How long a worker gets to leave by itself. A busy worker has only batches that no one wants.
_IDLE_GRACE = 5.0
_BUSY_GRACE = 1.0
_SHUTDOWN_SECONDS = 1.0  # More for each spawned worker, as they may be many for the CPUs.


class Elsewhere(Protocol):
    """Where else a task may be answered, other than by the pool's own workers."""

    def attend(self, due: Sequence[Task]) -> bool:
        """Answers what it can. Says whether someone else is at work on the first task."""

    def pause_for(self, task: Task) -> float:
        """Seconds until attend() should be called again."""


def _close_if_alive(reference: "weakref.ref[Pool]") -> None:
    if (pool := reference()) and not pool.closed:
        pool.close()


class Pool:
    """`Workers` says what its methods do."""

    def __init__(
        self, job: Job, options: Options, ledger: Ledger, pipeline: Pipeline, terms: Terms
    ) -> None:
        if options.restart_workers and job.iterable:
            raise BadValue(
                "restart_workers needs a dataset that can be indexed, as the batches of an "
                "iterable one cannot be asked for again; leave it 0"
            )
        self.receiver = channel = pipeline.open_channel(terms.lanes, terms.lane_depth)
        self.pipeline = pipeline
        starting = StartOptions(
            options.title,
            options.context,
            options.timeout,
            options.warn_after,
            may_lose_job=options.restart_workers > 0,
        )
        self._starter = Starter(starting, job, keeps_job=terms.starts_late)
        self.forks = not self._starter.spawns
        self._rows_file = memory_file("stages")
        self._rows_file.truncate(terms.lanes * stages.ROW.itemsize)
        ledger.rows = stages.map_rows(self._rows_file.fileno())
        before = channel.stats()
        ledger.counters.append(lambda: {key: n - before[key] for key, n in channel.stats().items()})
        self._ledger = ledger
        self._options = options
        self._owner = os.getpid()
        memory_wait = 0 if terms.starts_late else _MEMORY_SECONDS  # Growing needs the reading.
        memory_wait = _LATER_MEMORY_SECONDS if ledger.books.epochs else memory_wait
        self._setup = Setup(
            options.title,
            self._owner,
            terms.unpickle,
            terms.open_role,
            options.snapshot_every_n_steps if terms.takes_snapshots else None,
            pipeline.reduce,
            memory_due=time.monotonic() + memory_wait,
        )
        self._dispatch = terms.dispatch
        self.send = terms.dispatch.send
        self.forget_tasks = terms.dispatch.forget_tasks
        self._inbox: collections.deque[tuple[int, tuple[object, ...]]] = collections.deque()
        self._second_starts: set[int] = set()
        self.processes: dict[int, WorkerProcess] = {}
        self.closed = False
        # Before multiprocessing terminates its daemons at exit, and also where no atexit runs.
        util.Finalize(self, _close_if_alive, (weakref.ref(self),), exitpriority=0)

    def are_inherited(self) -> bool:
        return os.getpid() != self._owner

    def start(self, number: int, position: Position) -> None:
        if old := self.processes.get(number):
            old.is_started = False
            self._dispatch.dismiss(number)
            old.reap()
            self._dispatch.note_gone(number)
        self.processes[number] = new = WorkerProcess(self._setup, number)
        replies, requests = descriptor_in(self.receiver.handle), self._dispatch.open(number)
        new.start(self._starter, position, replies, requests, self._rows_file.fileno())
        self._dispatch.flush(number)
        self._ledger.note_start(self._starter.pickled_bytes)

    def start_all(self, positions: Sequence[Position]) -> None:
        self._ledger.numbers = list(range(len(positions)))
        for number, position in enumerate(positions):
            self.start(number, position)
        self._starter.note_all_started()

    def resize(self, wanted: int) -> None:
        """Starts or dismisses workers. Raises WorkerFailed if fewer than `wanted` could start."""
        at_work = self._numbers_at_work()
        unused = [each for each in range(len(self._ledger.rows)) if each not in self.processes]
        try:
            for number in at_work[wanted:]:
                self._dispatch.dismiss(number)
            for number in unused[: max(wanted - len(at_work), 0)]:
                self.start(number, Position())
        except WorkerFailed:
            self.processes.pop(number).reap()
            raise
        finally:
            self._ledger.numbers = self._numbers_at_work()

    def await_start(self) -> None:
        self._second_starts.clear()
        give_up = time.monotonic() + _START_SECONDS
        for number, each in self.processes.items():
            while not (self._dispatch.reaches(number) or each.is_dead()):
                if time.monotonic() >= give_up:
                    return
                self._collect(number, 0.02)

    def has_answered(self, task: Task) -> bool:
        while task.outcome is None and self._collect(self._dispatch.worker_of(task), 0):
            pass
        return task.outcome is not None

    def await_any(
        self, tasks: Sequence[Task], lane: int | None, elsewhere: Elsewhere | None = None
    ) -> Task:
        first = tasks[0]
        if lane is not None and self._collect(lane, 0) and first.outcome is not None:
            return first
        awaited = tasks if lane is None else tasks[:1]
        start = last_reply = last_check = time.perf_counter()
        timeout, warn_after = self._options.timeout, self._options.warn_after
        poll = min(timeout, _POLL_SECONDS) if timeout else _POLL_SECONDS
        while True:
            for task in awaited:
                if task.outcome is not None:
                    return task
            came = self._collect(lane, min(poll, elsewhere.pause_for(first)) if elsewhere else poll)
            # Others' batches are best left in their lanes, but any reply puts off a timeout.
            if not came and (timeout or not all(each.greeted for each in self.processes.values())):
                came = self._collect(None, 0)
            now = time.perf_counter()
            if (elsewhere and elsewhere.attend(tasks[:1])) or came:
                last_reply = now
            is_check_due = now - last_check >= poll or not (came or elsewhere)
            if first.outcome is not None or not is_check_due:
                continue
            last_check = now
            self.check_workers()
            if timeout and now - last_reply >= timeout:
                self._time_out(first)
            if warn_after is not None and now - start >= warn_after:
                self._warn_of_hang(first, now - start)
                warn_after = None

    def refine(self, number: int, position: Position) -> Position:
        return position

    def check_workers(self) -> None:
        """Raises WorkerLost for a worker that has died, and forgets those that have left."""
        dispatch = self._dispatch
        for number, each in list(self.processes.items()):
            if not each.is_started:
                raise WorkerLost(number)
            if not dispatch.is_dismissed(number):
                if each.is_dead():
                    raise self._death_of(each)
            elif not each.process.is_alive():
                if each.process.exitcode not in (0, UNKNOWN_EXIT):
                    raise self._death_of(each)
                dispatch.note_gone(number)
                each.reap()
                del self.processes[number]
            dispatch.flush(number)

    def close(self, busy: bool = True) -> None:
        """It may be called again, to finish what an interruption left undone."""
        if self.are_inherited():
            return
        self.closed = True
        self.pipeline.stop_channel(is_idle=not busy and not self._dispatch.unanswered)
        self._dispatch.dismiss_all()
        now = time.monotonic()
        try:
            for number, each in self.processes.items():
                dismiss = functools.partial(self._dispatch.dismiss, number)
                each.await_exit(now + self._grace(each, busy), dismiss)
        finally:
            for each in self.processes.values():
                each.reap()
            self._starter.close()
            self._dispatch.close()
        self._inbox.clear()
        self.pipeline.close(all(each.has_left() for each in self.processes.values()))
        self.processes = {}
        self._rows_file.close()
        self._ledger.close()

    def _grace(self, each: WorkerProcess, busy: bool) -> float:
        if self.forks:
            usual = _BUSY_GRACE if busy and self._dispatch.unanswered else _IDLE_GRACE
            return usual if each.greeted else 0
        # A worker that has begun on its job may have files open, which only its shutdown finishes.
        has_begun = self._ledger.rows["times"][each.number].any()
        return _IDLE_GRACE + _SHUTDOWN_SECONDS * len(self.processes) if has_begun else 0

    def _numbers_at_work(self) -> list[int]:
        return sorted(each for each in self.processes if not self._dispatch.is_dismissed(each))

    def _collect(self, lane: int | None, timeout: float) -> bool:
        """Waits for one reply, from `lane` or from any lane, and says whether a reply came."""
        inbox, dispatch = self._inbox, self._dispatch
        try:
            if not inbox and not self.receiver._receive_into(inbox, timeout, lane):
                return False
        except (SenderDied, SenderAborted) as error:
            # Before a worker's hello, this is news of the worker that it has replaced.
            if each := self.processes.get(error.lane):
                each.left_lane = each.greeted
            return False
        # The reply leaves the inbox last, so that Ctrl-C can make it count twice but never lose it.
        number, message = inbox[0]
        reply = new(Reply, message)
        if reply.outcome == HELLO:
            self._greet(number, pid=reply.ticket)
        elif (task := dispatch.unanswered.get(reply.ticket)) is not None:
            if task.outcome is None:
                task.answer(reply.outcome, reply.note, reply.value)
            del dispatch.unanswered[reply.ticket]
            self._ledger.worker_copied_bytes += reply.copied_bytes
            if reply.slowest:
                self._ledger.note_slowest(reply.slowest)
        dispatch.flush(number)  # The worker has taken a request, which makes room for another.
        inbox.popleft()
        return True

    def _greet(self, number: int, pid: int) -> None:
        each = self.processes.get(number)
        if each is None or each.pid != pid:
            return  # The hello is from a worker that has been replaced.
        if not any(other.greeted for other in self.processes.values()):
            self._ledger.meter.lap(stages.START)
        self._dispatch.greet(number)
        each.greeted = True

    def _death_of(self, dead: WorkerProcess) -> WorkerLost:
        while self._collect(None, 0):
            pass
        number = dead.number
        if dead.may_have_been_interrupted() and number not in self._second_starts:
            self._second_starts.add(number)
            return WorkerLost(number)
        cause = dead.describe_death()
        return WorkerLost(number, cause, self._dispatch.tasks_of(number), dead.last_words())

    def _awaited_worker(self, task: Task) -> int:
        """If no worker has the task, all are busy with other tasks or yet to start."""
        number = self._dispatch.worker_of(task)
        return number if number in self.processes else min(self.processes)

    def _time_out(self, task: Task) -> None:
        cause = f"{self._options.title} timed out after {self._options.timeout} seconds"
        if not self._options.restart_workers:
            raise WorkerFailed(cause)
        number = self._awaited_worker(task)
        raise WorkerLost(number, f"{cause} on worker {number}", self._dispatch.tasks_of(number))

    def _warn_of_hang(self, task: Task, seconds: float) -> None:
        each = self.processes[self._awaited_worker(task)]
        work = describe_work(self._dispatch.tasks_of(each.number))
        stack, _, call = each.stack().partition(AWAITED_CALL)
        warnings.warn(
            f"{self._options.title} on rank {self._options.rank} has waited {seconds:.0f} seconds "
            f"for worker {each.number} (pid {each.pid}), which is {work}"
            + (f", and {call}" if call else f". Its stack:\n{stack}"),
            RuntimeWarning,
            stacklevel=2,
        )

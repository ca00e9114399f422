"""Worker processes and the channel that they reply in."""

import collections
import dataclasses
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._errors import SenderAborted, SenderDied
from .._receiver import Receiver
from . import protocol, worker
from .process import WorkerProcess
from .relay import Finisher, Relay
from .stats import Counters, Stats

# How long a worker gets to leave by itself. One that is busy has only batches that no one wants.
_IDLE_GRACE = 5.0
_BUSY_GRACE = 1.0

OnReply = Callable[[int, int | None, int, Any, Any], None]
"""Takes the worker, and the ticket, outcome, value and snapshot of its reply."""


@dataclass(frozen=True, kw_only=True)
class Options:
    title: str
    """What messages call the loader."""
    workers: int
    context: Any
    """A context of multiprocessing, or the module itself."""
    prefetch: int
    in_order: bool
    persistent: bool
    timeout: float
    warn_after: float | None
    restarts: int
    snapshot_interval: int | None
    rank: int = 0
    device: str | None = None
    capacity: int | str | None = None
    receiver_class: type[Receiver] = Receiver
    finish: Finisher | None = None


class Pool:
    def __init__(self, job: protocol.Job, options: Options, stats: Stats) -> None:
        # Out of order, or once the others have ended, one worker may have every task.
        most_tasks = options.prefetch * options.workers + 2
        self._receiver = options.receiver_class(
            max_senders=options.workers,
            depth=min(most_tasks, 65536),
            capacity=options.capacity,
            device=options.device,
            max_dataset=2**62,
            allow_pickle=True,
        )
        self._inlet: Receiver | Relay = self._receiver
        self._options = options
        self._owner = os.getpid()
        self._setup = worker.Setup(
            job,
            options.title,
            self._receiver.handle,
            self._owner,
            options.prefetch,
            min(most_tasks, 65536),
            options.snapshot_interval,
        )
        self._inbox: collections.deque[Any] = collections.deque()
        self._stats = stats
        self.counters = Counters()
        self.workers: list[WorkerProcess] = []
        self.busy = True
        self.closed = False
        stats.add(self)

    def start(self) -> None:
        for number in range(self._options.workers):
            self.workers.append(WorkerProcess(self._options.context, self._setup, number))
        if self._options.finish is not None:
            self._inlet = Relay(self._receiver, self._options.finish)

    def collect(self, on_reply: OnReply, lane: int | None, timeout: float) -> bool:
        """Waits for one message, from `lane` if that can be chosen, and says whether one came."""
        inbox = self._inbox
        if not inbox:
            try:
                if not self._inlet._receive_into(inbox, timeout, lane):
                    return False
            except (SenderDied, SenderAborted) as error:
                # Before the hello, it is news of the worker that this one has replaced.
                self.workers[error.lane].left_lane = self.workers[error.lane].greeted
                return False
        # It leaves the inbox last, so that Ctrl-C can make it count twice but never lose it.
        number, message = inbox[0]
        if isinstance(message, BaseException):
            failure = protocol.Failure.of(message, "while unpickling a batch")
            on_reply(number, None, protocol.FAILED, failure, None)
        else:
            (ticket, outcome, value, snapshot, idle), copied = message
            self.counters.worker_copied_bytes += copied
            if outcome == protocol.HELLO:
                self.workers[number].greet(*value)
            else:
                if outcome != protocol.BEGUN:
                    self.counters.worker_wait_seconds += idle / len(self.workers)
                on_reply(number, ticket, outcome, value, snapshot)
        inbox.popleft()
        return True

    def replace(self, number: int) -> None:
        self.workers[number].dismiss()
        self.workers[number].reap(0)
        self.workers[number] = WorkerProcess(self._options.context, self._setup, number)
        self.counters.restarts += 1

    def totals(self) -> dict[str, Any]:
        return self._receiver.stats() | dataclasses.asdict(self.counters)

    def close(self) -> None:
        # A forked child has a copy of every pool, and none of their workers.
        if self.closed or os.getpid() != self._owner:
            return
        self.closed = True
        self._receiver.stop()
        for each in self.workers:
            each.dismiss()
        deadline = time.monotonic() + (_BUSY_GRACE if self.busy else _IDLE_GRACE)
        try:
            for each in self.workers:
                each.reap(deadline)
        finally:
            for each in self.workers:
                each.process.kill()  # Only if that was interrupted is one still there.
            self._inbox.clear()
            self._receiver.close()
            self.workers = []
            self._stats.retire(self)

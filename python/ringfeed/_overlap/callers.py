"""Makes marked calls, on threads or on the event loop, so many at a time."""

import asyncio
import functools
import heapq
import itertools
import queue
import threading
import time
from dataclasses import dataclass, field

from . import event_loop, modes, stand_ins
from .call import Call
from .level import Level

Rank = tuple[int, int]
"""A call's batch and its sample's place. The lowest rank is needed soonest, and goes first."""


@dataclass
class _Gate:
    """For the calls of one function."""

    limit: int | None
    level: Level = field(default_factory=Level)
    running: int = 0
    queued: list[tuple[Rank, int, Call]] = field(default_factory=list)


_Start = tuple[Call, _Gate, int, float]  # With the level's round, and the time.


@dataclass
class _Threads:
    """They are daemons, so that a call that never returns keeps no process from ending."""

    starts: "queue.SimpleQueue[_Start | None]" = field(default_factory=queue.SimpleQueue)
    count: int = 0
    idle: int = 0


class Callers:
    def __init__(self) -> None:
        self.workers = 1
        """How many workers share each limit."""
        self.calls, self.seconds = 0, 0.0
        self.have_left_responses_unread = False
        self._lock = threading.RLock()  # The collector may call rest() at any time.
        self._gates: dict[tuple[str, int | None], _Gate] = {}
        self._numbers = itertools.count()
        self._threads = _Threads()
        self._tasks: set[asyncio.Task[object]] = set()

    def is_idle(self) -> bool:
        return not any(each.running for each in list(self._gates.values()))

    def await_idle(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.is_idle() and time.monotonic() < deadline:
            time.sleep(0.005)

    def has_room(self) -> bool:
        """Whether every call that has been asked for has begun."""
        return not any(each.queued for each in list(self._gates.values()))

    def submit(self, call: Call, rank: Rank) -> None:
        # By name, as a dataset may mark a function afresh for each sample or each part.
        key = call.request.marked.title, call.request.marked.limit
        with self._lock:
            gate = self._gates.get(key) or self._gates.setdefault(key, _Gate(key[1]))
            heapq.heappush(gate.queued, (rank, next(self._numbers), call))
            self._admit(gate)

    def rest(self) -> None:
        """Ends each thread once that is idle. Later calls start new threads."""
        threads, self._threads = self._threads, _Threads()
        for _ in range(threads.count):
            threads.starts.put(None)

    def _admit(self, gate: _Gate) -> None:
        level = gate.level
        most = level.value if gate.limit is None else max(gate.limit // self.workers, 1)
        while gate.queued and gate.running < most:
            call = heapq.heappop(gate.queued)[2]
            if call.is_dropped:
                continue
            gate.running += 1
            start = call, gate, level.round, time.monotonic()
            if call.request.marked.is_async:
                event_loop.get().call_soon_threadsafe(self._start_task, start, context=call.context)
            else:
                self._give_to_thread(start)
        level.is_reached |= bool(gate.queued)

    def _give_to_thread(self, start: _Start) -> None:
        threads = self._threads
        if threads.idle <= 0:
            thread = threading.Thread(None, self._serve, "ringfeed-call", (threads,), daemon=True)
            threads.count += 1  # First, as Ctrl-C may come once the thread has started.
            try:
                thread.start()
                threads.idle += 1
            except RuntimeError as error:  # The system allows no more.
                threads.count -= 1
                if not threads.count:
                    start[0].error, start[1].running = error, start[1].running - 1
                    return start[0].finish()
        threads.idle -= 1
        threads.starts.put(start)

    def _serve(self, threads: _Threads) -> None:
        with modes.enter(stand_ins.for_torch(modes.now())):
            while (start := threads.starts.get()) is not None:
                start[0].fetch()
                self._finish(start, threads)
                del start

    def _start_task(self, start: _Start) -> None:
        divert_torch_on_loop()
        task = start[0].task = asyncio.Task(start[0].fetch_async())
        self._tasks.add(task)
        task.add_done_callback(functools.partial(self._end_task, start))

    def _end_task(self, start: _Start, task: "asyncio.Task[object]") -> None:
        self._tasks.discard(task)
        start[0].task = None
        self._finish(start, None)

    def _finish(self, start: _Start, threads: _Threads | None) -> None:
        call, gate, round_, began = start
        call.seconds = time.monotonic() - began
        if call.has_unread_response():
            self.have_left_responses_unread = True
        with self._lock:
            self.calls, self.seconds = self.calls + 1, self.seconds + call.seconds
            gate.running -= 1
            if threads is not None:
                threads.idle += 1
            if gate.limit is None and call.error is None:
                gate.level.note(round_, call.seconds)
            self._admit(gate)
        call.finish()


_of_thread = threading.local()


def divert_torch_on_loop() -> None:
    """Call on the loop's thread. The mode is never left."""
    if getattr(_of_thread, "modes", None) is None and (usual := modes.now()) is not None:
        _of_thread.modes = modes.enter(stand_ins.for_torch(usual))

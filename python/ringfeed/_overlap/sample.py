"""One sample, which is suspended at each marked call."""

import asyncio
import contextlib
import contextvars
import inspect
import itertools
import threading
import time
import types
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from greenlet import GreenletExit

from .._errors import BadValue, is_interruption
from .._fingerprint import Place, generators, spell
from .._fingerprint.generators import Generator
from . import event_loop, scratch
from .call import Call
from .callers import Callers, Rank
from .lending import Lender, Own
from .marked import Request, host
from .runner import Runner
from .stand_ins import Seed, StandIns, on_look
from .steps import Steps

_T = TypeVar("_T")
_LOCK_SECONDS, _LOCK_TRIES = 0.2, 10
_RLOCK: type = type(threading.RLock())
_numbers = itertools.count(1)


class Wait(Protocol):
    """What a suspended sample waits for, beside its turn."""

    @property
    def is_marked(self) -> bool:
        """Whether the wait ends with no help from another sample."""

    @property
    def is_for_lock(self) -> bool: ...

    def wait(self, seconds: float) -> bool: ...

    def describe(self) -> str: ...

    def drop(self) -> None: ...


@dataclass
class Shared:
    """What all of a worker's samples use."""

    callers: Callers = field(default_factory=Callers)
    lender: Lender = field(default_factory=Lender)
    files: scratch.Files = field(default_factory=scratch.Files)
    locks: list[tuple[Place, threading.Lock]] = field(default_factory=list)


class InPlace:
    """For code that cannot be suspended, like an iterable dataset. Its calls are made one by one,
    and still draw from stand-ins. `Host` says what its methods do."""

    _number = 0
    has_looked = False
    """Whether the code has read a generator's state, which it may restore after a call."""

    def __init__(self, shared: Shared, seed: Seed) -> None:
        self._shared = shared
        self._seed = seed
        # Counts the calls. All the calls inside a cached one count as that one, hit or miss.
        self._path = [0]
        # For each generator, its mark after the last call, and the mark that a cache sees then.
        self._hidden: dict[int, tuple[object, object]] = {}

    def enter(self) -> contextlib.ExitStack:
        """Hosts the code of the current context, until the result's block ends."""
        undo = contextlib.ExitStack()
        undo.callback(generators.marker.reset, generators.marker.set(self._mark))
        undo.callback(host.reset, host.set(self))
        return undo

    def call(self, request: Request) -> object:
        call = self._new_call(request)
        every = self._shared.lender.generators.values() if len(self._path) > 1 else ()
        before = [(each, self._mark(each)) for each in every]
        try:
            self._make(call)
        finally:
            # A cache must see the call's own draws, and not those of other samples.
            for each, seen in before:
                shown = object() if call.generators.has_drawn(each) else seen
                self._hidden[id(each)] = self._real_mark(each), shown
        return call.result()

    async def call_awaited(self, request: Request) -> object:
        if self.can_suspend():
            return self.call(request)
        if not event_loop.is_this_thread():  # The code runs a loop of its own, with its sessions.
            return await self.context_for_task().run(asyncio.ensure_future, request.run())
        call = self._new_call(request)
        self._shared.callers.submit(call, (0, 0))
        await call.wait_async()
        return call.result()

    def call_cached(self, get: Callable[[], _T], reaches_marked: Callable[[], bool]) -> _T:
        self._path[-1] += 1
        self._path.append(0)
        try:
            return get()
        finally:
            self._path.pop()

    def can_suspend(self) -> bool:
        return False

    def context_for_task(self) -> contextvars.Context:
        context = contextvars.copy_context()
        context.run(self._next_stand_ins().install)
        return context

    def _next_stand_ins(self) -> StandIns:
        self._path[-1] += 1
        seeds, rest = self._seed
        return StandIns(self._shared.lender.places, (seeds, (*rest, *self._path)))

    def _new_call(self, request: Request) -> Call:
        return Call(request, self._next_stand_ins(), self._number)

    def _make(self, call: Call) -> None:
        call.fetch()

    def _real_mark(self, generator: Generator) -> object:
        has_looked, mark = self.has_looked, generators.state_mark(generator)
        self.has_looked = has_looked
        return mark

    def _mark(self, generator: Generator) -> object:
        mark = self._real_mark(generator)
        after, shown = self._hidden.get(id(generator), (None, None))
        return shown if mark == after else mark


class Sample(InPlace):
    def __init__(self, shared: Shared, seed: Seed, rank: Rank, make: Callable[[], object]) -> None:
        super().__init__(shared, seed)
        self.values: list[object] = []
        self.error: Exception | None = None
        self.seconds = 0.0
        """Of its own code and its calls."""
        self.is_done = False
        self.is_alone = False
        """Whether no other sample runs meanwhile. Its calls are then plain, and share its locks."""
        self.awaited: Wait | None = None
        self.site: object = None
        """Where it is suspended. Samples at one site will probably do the same next."""
        self.own: Own | None = None
        self.writer = scratch.Writer(shared.files)
        self._unsent: Call | None = None
        self._rank = rank
        self._make_sample = make
        self._number = next(_numbers)
        self._suspensions = 0
        self._runner: Runner | None = None
        self._steps: Steps | None = None
        self._is_dropped = False

    @property
    def has_begun(self) -> bool:
        return self._runner is not None or self.is_done

    def advance(self, will_end: bool = False) -> None:
        """Runs the sample until it is suspended or done. What it awaits must be over. Its next
        call begins with send()."""
        start, self.has_looked = time.monotonic(), False
        if self._runner is None:
            self._runner = Runner(self.fetch, contextvars.copy_context(), self._number)
        self._runner.resume(None, will_end)
        if self._runner.is_done:
            self.is_done, self.awaited, self._runner, self._steps = True, None, None, None
            self.writer.end()
        self.seconds += time.monotonic() - start

    def send(self) -> None:
        call, self._unsent = self._unsent, None
        if call is not None:
            self._shared.callers.submit(call, self._rank)

    @property
    def pending_call(self) -> Call | None:
        awaited = self.awaited.awaited if isinstance(self.awaited, Steps) else self.awaited
        return awaited if isinstance(awaited, Call) else None

    @property
    def frame(self) -> types.FrameType | None:
        """Where the sample is suspended."""
        runner = self._runner if self._steps is None else self._steps.runner
        return None if runner is None else runner.frame

    def drop(self) -> None:
        """Unwinds the sample, so that it leaves its `with` blocks."""
        self._is_dropped = True
        self.writer.end()
        if self.awaited is not None:
            self.awaited.drop()
        runner = self._runner
        if runner is not None and not runner.is_done:
            runner.resume(GreenletExit())
            if not runner.is_done:  # It catches everything, and tries again.
                runner.give_up()
        self.awaited = self._runner = self._unsent = None

    def again(self) -> "Sample":
        return Sample(self._shared, self._seed, self._rank, self._make_sample)

    def fetch(self) -> None:
        """The runner's code. A cache knows a loader's stack by this name."""
        host.set(self)
        scratch.writer.set(self.writer)
        on_look.set(self._note_look)
        generators.marker.set(self._mark)
        try:
            value = self._make_sample()
            self.values.append(self._drive(value) if inspect.iscoroutine(value) else value)
        except Exception as error:
            if is_interruption(error):
                raise
            self.error = event_loop.explain(error)

    def call_cached(self, get: Callable[[], _T], reaches_marked: Callable[[], bool]) -> _T:
        before = self._suspensions
        value = super().call_cached(get, reaches_marked)
        # A hit waits for its turn as a miss does, so that no batch depends on what is cached.
        if self._suspensions == before and self.can_suspend() and reaches_marked():
            self._check_locks()
            self._suspend_for_hit()
        return value

    def can_suspend(self) -> bool:
        runner = self._current_runner()
        is_plain = self.is_alone and self._steps is None
        return not is_plain and runner is not None and runner.is_running()

    def _note_look(self, generator: Generator) -> Generator:
        self.has_looked |= id(generator) in self._shared.lender.places
        return generator

    def _suspend_for_hit(self) -> None:
        every = self._shared.lender.generators.values() if len(self._path) > 1 else ()
        before = [(each, self._mark(each)) for each in every]
        self._suspend(None, ("hit", *self._path))
        self._hidden |= {id(each): (self._real_mark(each), seen) for each, seen in before}

    def _make(self, call: Call) -> None:
        if not self.can_suspend():  # As when the sample has given this work to a thread or a task.
            return call.fetch()
        self._check_locks()
        self._unsent = call
        self._suspend(call, (call.request.marked.title, *self._path))
        self.seconds += call.seconds

    def _current_runner(self) -> Runner | None:
        steps = self._steps
        return steps.runner if steps is not None and event_loop.is_this_thread() else self._runner

    def _suspend(self, call: Call | None, site: object) -> None:
        runner = self._current_runner()
        assert runner is not None
        self._suspensions += 1
        self.site = site
        if runner is self._runner:
            self.awaited = call
        elif self._is_dropped:
            raise GreenletExit
        runner.suspend(call, None if call is None else call.modes)

    def _drive(self, coroutine: Coroutine[object, None, object]) -> object:
        assert self._runner is not None
        steps = self.awaited = self._steps = Steps(coroutine, self._number)
        while True:
            before = self._suspensions
            steps.step()
            if steps.is_done:
                return steps.result()
            if self._suspensions == before:
                self.site = steps.place()
            self._runner.suspend()

    def _check_locks(self) -> None:
        for place, lock in self._shared.locks:
            if self._holds(lock):
                raise BadValue(
                    f"the sample holds {spell(place)} while it calls a marked function, and other "
                    "samples run meanwhile; take the lock inside that function"
                )

    def _holds(self, lock: threading.Lock) -> bool:
        """A plain lock has no owner, but while no call runs, only this sample can have it."""
        if type(lock) is _RLOCK:
            return is_owned(lock)
        for _ in range(_LOCK_TRIES if lock.locked() else 0):
            is_idle = self._shared.callers.is_idle()
            if lock.acquire(timeout=_LOCK_SECONDS):
                lock.release()
                return False
            if is_idle:
                return True
        return False


def is_owned(lock: object) -> bool:
    """Whether it is an RLock that this thread holds. Only its repr says that in public."""
    return type(lock) is _RLOCK and f" owner={threading.get_ident()} " in repr(lock)

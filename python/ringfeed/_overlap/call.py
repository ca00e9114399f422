"""One call of a marked function."""

import asyncio
import contextvars
import functools
import gc
import inspect
import threading
import traceback
import types
from collections.abc import Callable

from .. import _native
from .._foreign import in_cpython
from . import event_loop, modes, responses, stand_ins
from .marked import Request, host
from .stand_ins import StandIns

_MOST_FRAMES = 12


class Call:
    """It is made where the sample makes the call, and takes the sample's context from there."""

    is_marked, is_for_lock = True, False

    def __init__(self, request: Request, generators: StandIns, sample: int) -> None:
        self.request = request
        self.generators = generators
        self.sample = sample
        self.context = contextvars.copy_context()
        self.context.run(self._enter_context)
        self.task: asyncio.Task[object] | None = None
        self.seconds = 0.0
        self.is_done = self.is_dropped = False
        self.error: BaseException | None = None
        self.modes = modes.now()
        self._values: list[object] = []
        self._thread = 0
        self._on_done: Callable[[], object] | None = None
        self._done = threading.Lock()
        self._done.acquire()

    def _enter_context(self) -> None:
        host.set(None)
        self.generators.install()

    def fetch(self) -> None:
        """Makes the call on this thread. A cache knows a loader's stack by this name."""
        self._thread = threading.get_ident()
        outer = _native.work_for_sample(self.sample)
        try:
            with modes.enter(stand_ins.for_torch(self.modes)):
                value = self.context.run(lambda: event_loop.result_of(self.request.run()))
            self._values.append(value)
        except BaseException as error:
            self.error = error
        _native.work_for_sample(outer)

    async def fetch_async(self) -> None:
        try:
            self._values.append(await self.request.run())
        except BaseException as error:  # SystemExit would end the loop.
            self.error = error

    def has_unread_response(self) -> bool:
        return any(map(responses.is_unread, self._values))

    def finish(self) -> None:
        self.is_done = True
        self._done.release()
        if self._on_done is not None:
            self._on_done()

    def wait(self, seconds: float) -> bool:
        return self.is_done or self._done.acquire(timeout=seconds)

    async def wait_async(self) -> None:
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        self._on_done = functools.partial(loop.call_soon_threadsafe, done.set)
        try:
            if not self.is_done:
                await done.wait()
        except BaseException:
            self.drop()
            raise

    def result(self) -> object:
        """Takes the result out, so that no idle thread holds it."""
        if self._values:
            return self._values.pop()
        error, self.error = self.error, None
        try:
            raise error or asyncio.CancelledError()
        finally:
            del error

    def drop(self) -> None:
        """No one wants the result. A call that is running on a thread cannot be stopped."""
        self.is_dropped = True
        if self.task is not None:
            event_loop.get().call_soon_threadsafe(self.task.cancel)

    def frames(self) -> list[types.FrameType]:
        """Of a call that is running. The innermost comes last."""
        if (task := self.task) is not None:
            return frames_of(task.get_coro())
        frame = None if self.is_done else in_cpython.frame_of(self._thread)
        return [each for each, _ in traceback.walk_stack(frame)][::-1] if frame else []

    def describe(self) -> str:
        if self.task is not None:
            return f"{self.request}:\n{describe_coroutine(self.task.get_coro())}"
        if frame := in_cpython.frame_of(self._thread):
            return f"{self.request}:\n{''.join(traceback.format_stack(frame, _MOST_FRAMES))}"
        return f"{self.request}, which has not begun, as other calls take up the limit.\n"


def frames_of(coroutine: object) -> list[types.FrameType]:
    """Of a suspended coroutine, and of those that it awaits."""
    frames = []
    while isinstance(coroutine, types.CoroutineType) and coroutine.cr_frame is not None:
        frames.append(coroutine.cr_frame)
        coroutine = coroutine.cr_await
        if not inspect.iscoroutine(
            coroutine
        ):  # What __await__() gives has no way to its coroutine.
            coroutine = next(filter(inspect.iscoroutine, gc.get_referents(coroutine)), None)
    return frames


def describe_coroutine(coroutine: object) -> str:
    lines = [(each, each.f_lineno) for each in frames_of(coroutine)[-_MOST_FRAMES:]]
    return "".join(traceback.StackSummary.extract(iter(lines)).format())

"""Code that can be left in the middle, and taken up again on the same thread.

It is a greenlet and not a thread, so that a sample still has the worker's thread-locals, its
handles that belong to one thread, and its signals.
"""

import asyncio
import contextvars
import threading
import types
from collections.abc import Callable

from greenlet import getcurrent, greenlet

from .. import _native
from .._foreign import in_cpython
from . import modes

_never_resumed: list[greenlet] = []  # Dropping one would run it again.
_ENDED = object()


class _Spare(threading.local):
    """A new greenlet maps memory for its frames, which costs more than the rest of a turn."""

    def __init__(self) -> None:
        self.greenlets: list[greenlet] = []


_spare = _Spare()


def _serve(runs: list[Callable[[], None]]) -> None:
    """The code comes in a list, so that a spare greenlet holds nothing of its last sample."""
    while True:
        runs.pop()()
        parent = getcurrent().parent
        assert parent is not None
        runs = parent.switch(_ENDED)


def _running_loop() -> object:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class Runner:
    def __init__(self, run: Callable[[], None], context: contextvars.Context, sample: int) -> None:
        """A cache's trace of files tells the samples apart by the number `sample`."""
        self._runs, self._has_ended = [run], False
        self._greenlet = _spare.greenlets.pop() if _spare.greenlets else greenlet(_serve)
        self._greenlet.gr_context = context
        self._sample = sample
        self._outside: modes.Modes | None = None
        self._loop_outside: object = None
        self._redirections_outside: list[object] = []

    @property
    def is_done(self) -> bool:
        return self._has_ended or bool(self._greenlet.dead)

    @property
    def frame(self) -> types.FrameType | None:
        """Where the code is suspended."""
        frame: types.FrameType | None = self._greenlet.gr_frame
        return frame

    def is_running(self) -> bool:
        """False too inside a loop that the code has started, which the next code would inherit."""
        is_current = not self._has_ended and getcurrent() is self._greenlet
        return is_current and _running_loop() is self._loop_outside

    def resume(self, error: BaseException | None = None, will_end: bool = False) -> object:
        """Returns what the code next gives to suspend(). `error` is raised where it stopped. If the
        code `will_end` in this turn, what it would restore in suspend() is not read afresh."""
        if not will_end:
            self._outside, self._loop_outside = modes.now(), _running_loop()
            self._redirections_outside = in_cpython.redirections()
        own = self._greenlet
        own.parent = getcurrent()
        outer = _native.work_for_sample(self._sample)
        try:
            given = own.switch(self._runs) if error is None else own.throw(error)
        finally:
            _native.work_for_sample(outer)
        if given is not _ENDED:
            return given
        self._has_ended, own.gr_context = True, None
        if threading.current_thread() is threading.main_thread():  # Another's end would leak them.
            _spare.greenlets.append(own)
        return None

    def suspend(self, value: object = None, present: modes.Modes | None = None) -> None:
        parent = self._greenlet.parent
        assert parent is not None
        own = in_cpython.redirections()
        in_cpython.set_redirections(self._redirections_outside)
        try:
            with modes.enter(self._outside, present):
                parent.switch(value)
        finally:
            in_cpython.set_redirections(own)

    def give_up(self) -> None:
        _never_resumed.append(self._greenlet)

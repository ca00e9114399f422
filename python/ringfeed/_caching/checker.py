"""Decides when a cache must take its source's fingerprint again."""

import contextlib
import functools
import mmap
import multiprocessing
import os
import time
import weakref
from collections.abc import Callable
from multiprocessing import reduction

from .. import _passes
from .._fingerprint import Fingerprint, Reads, fingerprint_of
from .._fingerprint.fingerprint import Watch
from .keys import Key

_KEY_FLAGS = 1 << 22  # Two keys that share a flag only cause an early walk.
# Walks are paid for from a credit of seconds, which grows by this share of the time that passes.
_SHARE_OF_TIME = 1 / 8
_LEAST_CREDIT = 0.25
_WALKS_IN_CREDIT = 3
# Within a pass, the next walk is due after max(_COSTS_BETWEEN_WALKS * cost, _LEAST_BETWEEN_WALKS).
_COSTS_BETWEEN_WALKS = 100
_LEAST_BETWEEN_WALKS = 1.0


class Checker:
    """Each call checks the fingerprint's watch, which is quick. If the watch cannot show every
    change, each pass over the data also begins with a full walk. While walks are needed faster than
    they can be afforded, calls bypass the cache: a check is never skipped."""

    def __init__(self, reads: Reads, ignored: tuple[str, ...]) -> None:
        self.latest = Fingerprint()
        self.pass_number = -1
        self.needs_walk = True
        """Whether the source may have changed in a way that the watch cannot show."""
        self._reads, self._ignored = reads, ignored
        self._fetcher: Callable[[], object] = lambda: None
        self._used: mmap.mmap | None = None  # This pass's keys. None if the watch shows everything.
        self._lines: set[int] = set()  # The lines that have called in this pass.
        self._repeated: list[int] = []  # The flags of keys used twice since the last walk.
        self._cost = self._walked_at = self._due = 0.0
        self._credit = _LEAST_CREDIT

    def holds_for(self, key: Key) -> bool:
        """Whether the latest fingerprint holds for this call, without a walk."""
        if self.pass_number != _passes.number or self.needs_walk or not self.latest.is_unchanged():
            return False
        if self._used is None:
            return True
        is_first = self.is_first_use(key)
        return self._is_known(_passes.caller()) and is_first and time.monotonic() < self._due

    def _is_known(self, caller: object) -> bool:
        """A new fetcher of torch's begins a pass. With no loader, so may a call from a new line."""
        if type(caller) is int:
            return caller in self._lines
        if caller is not None and caller is not self._fetcher():
            self._fetcher, self.pass_number = weakref.ref(caller), -1
            return False
        return True

    def is_first_use(self, key: Key) -> bool:
        """Marks the key as used. A key that is used twice begins a new pass."""
        used, flag = self._used, hash(key) % _KEY_FLAGS
        if used is None:
            return True
        was_used, used[flag] = used[flag], 1
        if was_used:
            self._repeated.append(flag)
        return not was_used

    def begin_pass(self, key: Key) -> None:
        """Follows the check that a call with `key` caused. If that check was not for a new pass,
        the keys stay marked, so that the next pass shows by its first key."""
        if self._used is not None and (self._repeated or self.pass_number != _passes.number):
            self._used, self._lines = _no_keys(), set()
        if type(caller := _passes.caller()) is int:
            self._lines.add(caller)
        elif caller is not None:
            self._fetcher = weakref.ref(caller)
            _start_sharing_descriptors(os.getpid())
        repeated, self._repeated = self._repeated, []
        if self._used is not None:
            for flag in (*repeated, hash(key) % _KEY_FLAGS):
                self._used[flag] = 1
        self.pass_number = _passes.number

    def holds_in_new_pass(self) -> bool:
        return self._used is None and not self.needs_walk and self.latest.is_unchanged()

    def can_afford_walk(self) -> bool:
        return self._credit + (time.monotonic() - self._walked_at) * _SHARE_OF_TIME >= self._cost

    def add_credit(self, seconds: float) -> None:
        """For a call that bypassed the cache: a walk is worth the time that it would have saved."""
        self._credit += seconds

    def walk(self, source: object, is_charged: bool = False) -> Fingerprint:
        """The caller deals with any change, and then calls accept(). A walk that could be needed
        again and again `is_charged` to the credit."""
        start = time.monotonic()
        found = fingerprint_of(
            {"": (source, self._reads)}, ignored=self._ignored, earlier=self.latest
        )
        end = time.monotonic()
        earned, self._cost = (start - self._walked_at) * _SHARE_OF_TIME, end - start
        most = max(_LEAST_CREDIT, _WALKS_IN_CREDIT * self._cost)
        self._credit = max(min(self._credit + earned, most) - self._cost * is_charged, 0)
        self._walked_at = end
        self._due = end + max(_COSTS_BETWEEN_WALKS * self._cost, _LEAST_BETWEEN_WALKS)
        return found

    def walk_by_type(self, source: object, found: Fingerprint) -> Fingerprint:
        """As `found`, but each unknown object counts by its type, so that two runs can agree."""
        pins = {
            key: (each, type(each).__qualname__.encode()) for key, (each, _) in found.pins.items()
        }
        return fingerprint_of(
            {"": (source, self._reads)}, ignored=self._ignored, earlier=Fingerprint(pins=pins)
        )

    def invalidate(self) -> None:
        """Fails every check until accept(), so that an interruption between the two is safe."""
        self.latest = Fingerprint(watch=Watch([(bool, True, False)]), pins=self.latest.pins)

    def accept(self, found: Fingerprint) -> None:
        self._used = None if found.watch.is_whole else self._used or _no_keys()
        self.latest, self.needs_walk = found, False


@functools.cache
def _start_sharing_descriptors(pid: int) -> None:
    """torch's worker would do this in another thread, as it sends its first batch. The cached call
    under way would then be blamed for the new random generator, and its value would not be kept."""
    if multiprocessing.parent_process() is not None:
        with contextlib.suppress(OSError), open(os.devnull, "rb") as file:
            os.close(reduction.DupFd(file.fileno()).detach())


def _no_keys() -> mmap.mmap:
    return mmap.mmap(-1, _KEY_FLAGS, mmap.MAP_PRIVATE)

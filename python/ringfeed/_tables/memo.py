"""A cache's table, and the checks that keep it from changing what a program computes."""

import contextlib
import functools
import os
import time
import warnings
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any, NoReturn

from .. import _native
from .._errors import BadValue, Error
from .._native import Table
from . import changes, draws, sites, storing
from .keys import are_different
from .storing import MISSING, RESTORER

Key = int | bytes
MakeMany = Callable[[list[int]], list[Any]]
"""Makes the values of the keys at these places."""

_FIRST_HITS = 5
"""How many are made again and compared. So is the first in each process."""
_BETWEEN_CHECKS = 4096
"""And one in so many, for the changes that nothing else shows."""
_REFUSALS = 16
"""After so many in a row it is full, and only one value in so many is offered to it."""

_REMEDY = (
    "; cache only what is the same each time, and augment after it, as in "
    "ImageFolder(root, augment, loader=ringfeed.cache(default_loader))"
)
_DRAWS = (
    "what is cached uses the global random generator of Python, NumPy or torch, so caching it "
    "would freeze the augmentation" + _REMEDY
)
_DIFFERS = (
    "a cached value was made again, and came out different: it is random, or its dataset or files "
    "have changed, or others use the cache's name for something else" + _REMEDY
)


class Memo:
    def __init__(
        self,
        name: str,
        version: str,
        capacity: int | None,
        site: sites.Site | None = None,
        table: Table | None = None,
    ) -> None:
        self._options = name, version, capacity
        self._table = table or _open(name, version, capacity)
        self._site = site
        self._pid = 0
        self._doubts = 0  # Hits still to be compared.
        self._unchecked = 0
        self._refusals = 0
        self._shares_generators = False  # With another thread that draws from them.
        self._watch = changes.Watch()
        self._fault: str | None = None
        if site is not None:
            sites.handles().setdefault(site, self._table.handle())

    @property
    def table(self) -> Table:
        if self._pid != os.getpid() and not sites.is_importing_main():
            self._enter_process()
        return self._table

    def get(self, key: Key, make: Callable[[], Any], owner: Any) -> Any:
        """`owner` has the attributes that the value may depend on."""
        value = self._prepare(owner, 1).get(key, RESTORER, False, MISSING)
        if value is not MISSING and not self._doubts:
            return value
        return self._complete([key], [value], lambda _: [make()], owner)[0]

    def get_many(self, keys: list[Key], make: MakeMany, owner: Any) -> list[Any]:
        table = self._prepare(owner, len(keys))
        values = [table.get(key, RESTORER, False, MISSING) for key in keys]
        return self._complete(keys, values, make, owner)

    def _prepare(self, owner: Any, looks: int) -> Table:
        """Decides whether the next hits are to be compared."""
        if self._fault is not None:
            raise BadValue(self._fault)
        table = self.table
        self._unchecked += looks
        if self._watch.has_changed(owner, looks) or self._unchecked > _BETWEEN_CHECKS:
            self._doubts, self._unchecked = max(self._doubts, 1), 0
        if self._doubts > 1:  # Other processes do their part of the first hits.
            self._doubts = self._first_hits_left()
        return table

    def _complete(
        self, keys: list[Key], values: list[Any], make: MakeMany, owner: Any
    ) -> list[Any]:
        for place, value in enumerate(values):
            if self._doubts > 0 and value is not MISSING:
                self._compare(value, self._make([place], make, owner)[0])
        if missing := [place for place, value in enumerate(values) if value is MISSING]:
            for place, value in zip(missing, self._make(missing, make, owner), strict=True):
                values[place] = value
                self._offer(keys[place], value)
        return values

    def _enter_process(self) -> None:
        if self._site is not None:
            handles = sites.handles()
            with contextlib.suppress(Error, KeyError):  # If its parent's is gone, it has its own.
                if handles[self._site] != self._table.handle():
                    self._table = Table(handles[self._site])
            handles[self._site], self._site = self._table.handle(), None
        self._doubts = self._first_hits_left()
        self._shares_generators = False
        self._pid = os.getpid()

    def _first_hits_left(self) -> int:
        return max(_FIRST_HITS - self._table.stats()["hits"], 1)

    def _compare(self, cached: Any, fresh: Any) -> None:
        # By the same road, so that only what a hit would show can differ.
        scratch = Table("", capacity=_native.memory_limit(), entries=1)
        scratch.put(0, fresh, storing.Reducer())
        if are_different(cached, scratch.get(0, RESTORER, False, None)):
            self._fail(_DIFFERS)
        self._doubts -= 1

    def _make(self, places: list[int], make: MakeMany, owner: Any) -> list[Any]:
        generators = draws.generators()
        before, start = generators.glance(), time.monotonic()
        values = make(places)
        if not self._shares_generators and generators.glance() != before:
            drawer = draws.who_drew(lambda: make(places), time.monotonic() - start)
            if drawer is draws.Drawer.THE_CALL:
                self._fail(_DRAWS)
            self._shares_generators = drawer is draws.Drawer.ANOTHER_THREAD
        self._watch.accept(owner)
        return values

    def _fail(self, fault: str) -> NoReturn:
        self._fault = fault  # For good, or a dataset that skips bad samples would go on.
        raise BadValue(fault)

    def _offer(self, key: Key, value: Any) -> None:
        is_kept = False
        try:
            if self._refusals < _REFUSALS or self._refusals % _REFUSALS == 0:
                is_kept = self._table.put(key, value, storing.Reducer())
        except Error as error:
            if error.code != "out_of_shared_memory":
                raise
            if not self._refusals:
                warnings.warn(f"the cache admits no more: {error}", RuntimeWarning, 1)
        self._refusals = 0 if is_kept else self._refusals + 1

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty, unless it has a name."""
        return Memo, self._options


def _open(name: str, version: str, capacity: int | None) -> Table:
    try:
        table = Table(name, "cache", version, capacity)
    except Error as error:
        if not name or error.code != "out_of_shared_memory":
            raise
        warnings.warn(f"this job has a cache of its own: {error}", RuntimeWarning, 4)
        return Table("", "cache", "", capacity)
    if name and table.is_creator():
        storing.remove_name_after_use(table)
    return table


def _reduce_for_process(memo: Memo) -> tuple[Any, ...]:
    if storing.is_spawning():
        return Memo, (*memo._options, None, memo.table)
    return _reopen, (memo.table.handle(), *memo._options)


@functools.lru_cache(maxsize=4)  # Each task brings it again, and is not to count as a new process.
def _reopen(handle: str, name: str, version: str, capacity: int | None) -> Memo:
    """After a queue, as to a Pool's worker. If the sender has gone, this one starts empty."""
    with contextlib.suppress(Error):
        if "/" in handle:
            return Memo(name, version, capacity, None, Table(handle))
    return Memo(name, version, capacity)


reduction.register(Memo, _reduce_for_process)

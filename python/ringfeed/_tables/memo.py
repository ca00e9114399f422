"""A cache's table, and the checks that keep it from changing what a program computes."""

import contextlib
import os
import time
import warnings
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any

from .._errors import BadValue, Error
from .._native import Table
from . import draws, sites, storing
from .keys import are_different
from .storing import MISSING, RESTORER

Key = int | bytes
MakeMany = Callable[[list[int]], list[Any]]
"""Makes the values of the keys at these places."""

_FIRST_HITS = 5
"""How many are made again and compared. So is the first in each process."""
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
        self._refusals = 0
        self._shares_generators = False  # With another thread that draws from them.
        self._attributes: list[int] | None = None
        self._has_failed = False
        if site is not None:
            sites.handles().setdefault(site, self._table.handle())

    @property
    def table(self) -> Table:
        if self._pid != os.getpid():
            self._enter_process()
        return self._table

    def get(self, key: Key, make: Callable[[], Any], owner: Any) -> Any:
        """`owner` has the attributes that the value may depend on."""
        return self.get_many([key], lambda _: [make()], owner)[0]

    def get_many(self, keys: list[Key], make: MakeMany, owner: Any) -> list[Any]:
        table = self.table
        self._notice_changes(owner)
        if self._has_failed:
            raise BadValue(_DIFFERS)
        values = [table.get(key, RESTORER, False, MISSING) for key in keys]
        if self._doubts:
            self._compare(values, make, owner)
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
        self._doubts = max(_FIRST_HITS - self._table.stats()["hits"], 1)
        self._shares_generators = False
        self._pid = os.getpid()

    def _notice_changes(self, owner: Any) -> None:
        """Such as set_epoch() makes. They are no fault unless they change the values."""
        now = _attributes_of(owner)
        if self._attributes not in (None, now):
            self._doubts = max(self._doubts, 1)
        self._attributes = now

    def _compare(self, values: list[Any], make: MakeMany, owner: Any) -> None:
        hits = [place for place, value in enumerate(values) if value is not MISSING]
        for place in hits[: self._doubts]:
            if are_different(values[place], self._make([place], make, owner)[0]):
                self._has_failed = True  # Or a dataset that skips bad samples would go on.
                raise BadValue(_DIFFERS)
            is_past_the_first = self._table.stats()["hits"] - len(hits) >= _FIRST_HITS
            self._doubts = 0 if is_past_the_first else max(self._doubts - 1, 0)
            if not self._doubts:
                return

    def _make(self, places: list[int], make: MakeMany, owner: Any) -> list[Any]:
        before, start = draws.glance(), time.monotonic()
        values = make(places)
        if not self._shares_generators and draws.drawn_since(before):
            if draws.is_drawn_by(lambda: make(places), time.monotonic() - start):
                raise BadValue(_DRAWS)
            self._shares_generators = True  # From now on only comparing can tell.
        self._attributes = _attributes_of(owner)
        return values

    def _offer(self, key: Key, value: Any) -> None:
        self._refusals += 1
        if self._refusals > _REFUSALS and self._refusals % _REFUSALS:
            return
        try:
            if self._table.put(key, value, storing.Reducer()):
                self._refusals = 0
        except Error as error:
            if error.code != "out_of_shared_memory":
                raise
            if self._refusals == 1:
                warnings.warn(f"the cache admits no more: {error}", RuntimeWarning, 1)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty, unless it has a name."""
        return Memo, self._options


def _attributes_of(owner: Any) -> list[int]:
    return list(map(id, getattr(owner, "__dict__", {}).values()))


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


def _reopen(handle: str, name: str, version: str, capacity: int | None) -> Memo:
    """After a queue, as to a Pool's worker. If the sender has gone, this one starts empty."""
    with contextlib.suppress(Error):
        if "/" in handle:
            return Memo(name, version, capacity, None, Table(handle))
    return Memo(name, version, capacity)


reduction.register(Memo, _reduce_for_process)

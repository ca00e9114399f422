"""Notices that a cached dataset has been changed, as by set_epoch() or by a new transform."""

import collections
import functools
import itertools
import types
from collections.abc import Iterable
from typing import Any

_SOON = 32
"""Look-ups. A member that keeps changing within so many is a counter, or the like."""
_MOST_QUICK_CHANGES = 3
_MOST_PARTS = 16


class Watch:
    """Of which objects a dataset, its inner datasets and its transforms have as members."""

    def __init__(self) -> None:
        self._owner = 0
        self._parts: list[Iterable[Any]] = []
        self._known: list[int] | None = None
        self._looks = 0
        self._changed_at: dict[int, int] = {}
        self._quick_changes: collections.Counter[int] = collections.Counter()

    def has_changed(self, owner: Any, looks: int) -> bool:
        self._looks += looks
        if type(owner) in (types.FunctionType, functools.partial):
            return False
        known = self._known
        self.accept(owner)
        if known is None or known is self._known:
            return False
        pairs = enumerate(itertools.zip_longest(known, self._known or ()))
        changed = [place for place, (before, now) in pairs if before != now]
        for each in changed:
            self._quick_changes[each] += self._looks - self._changed_at.get(each, -_SOON) < _SOON
            self._changed_at[each] = self._looks
        return any(self._quick_changes[each] < _MOST_QUICK_CHANGES for each in changed)

    def accept(self, owner: Any) -> None:
        """Takes it as it is now."""
        if id(owner) != self._owner or self._identities() != self._known:
            self._owner, self._parts = id(owner), _parts_of(owner)
            self._known = self._identities()

    def _identities(self) -> list[int]:
        return list(map(id, itertools.chain.from_iterable(self._parts)))


def _parts_of(owner: Any) -> list[Iterable[Any]]:
    """Live views of the members of each, the nearest first."""
    parts: list[Iterable[Any]] = [getattr(owner, "__dict__", {}).values()]
    seen = {id(owner)}
    for part in parts:
        for member in list(part):
            if len(parts) == _MOST_PARTS or id(member) in seen:
                continue
            seen.add(id(member))
            if type(member) is list and len(member) <= _MOST_PARTS:
                parts.append(member)
            elif _is_a_step(member):
                parts.append(vars(member).values())
    return parts


def _is_a_step(value: Any) -> bool:
    kind = type(value)
    if isinstance(value, type | types.FunctionType) or kind.__module__.startswith("ringfeed."):
        return False
    return bool(kind.__dictoffset__) and (callable(value) or hasattr(kind, "__getitem__"))

"""Containers laid out in one table: writing them, and reading their items."""

import collections
import copy
import itertools
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _native, _pickling, _values
from .._errors import BadType, Error
from .._native import Table
from . import read_only, storing
from .storing import MISSING

KINDS = (list, tuple, dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
LARGE = 1000
"""The fewest items for which a container is worth sharing by itself."""
_MOST_SECTIONS = 256
_SAMPLES = 6
_MOST_REPEATED = 4096
_EMPTY_MAKERS = (None, list, dict, set, tuple, int, float, str, bool)
_REDUCER = _values.Reducer()


@dataclass(frozen=True)
class Part:
    """A container. Item n is under the number `first + n`.

    In a dict, item n is a key. If all are plain, each value is under its key's bytes; otherwise the
    values follow the keys, and each process finds them through a dict of its own.
    """

    kind: type
    first: int
    count: int
    has_plain_keys: bool = False
    default_factory: Any = None


def why_not_shared(container: Any) -> str | None:
    kind = container.__class__
    if kind not in KINDS or (kind is type(container) and getattr(container, "__dict__", None)):
        return f"a {kind.__name__} may do more than a list, a tuple or a dict does"
    if getattr(container, "default_factory", None) not in _EMPTY_MAKERS:
        return "its default_factory may have to add keys"
    return None


def _refuse_repeats(container: Any) -> None:
    """Each item is stored whole, with all that it refers to."""
    if len(container) <= _MOST_SECTIONS:
        return
    values = container.values() if isinstance(container, dict) else container
    step = len(container) // _SAMPLES
    sample = list(itertools.islice(values, 0, step * _SAMPLES, step))
    together, apart = _pickled_size(sample), sum(map(_pickled_size, sample))
    each = (apart - together) // (_SAMPLES - 1)
    if apart > 3 * together and each > _MOST_REPEATED and each * len(container) > 16 << 20:
        raise BadType(
            f"the items all refer to the same {each:,} bytes, of which each would get a copy; keep "
            "that outside them"
        )


def _pickled_size(value: Any) -> int:
    data, arrays = _pickling.dumps(value)
    return len(data) + sum(each.nbytes for each in arrays)


def plain_key(key: Any) -> Any:
    """Of all the keys that equal it, the one that is stored. MISSING if only Python can tell."""
    kind: Any = type(key)
    if kind is str or kind is int or kind is bytes or key is None:
        return key
    if isinstance(key, np.str_ | np.bytes_ | np.integer | np.bool_ | np.float64):
        return plain_key(key.item())
    if kind is bool or kind is float:
        return int(key) if key % 1 == 0 else key if key == key else MISSING
    if kind.__eq__ is tuple.__eq__ and kind.__hash__ is tuple.__hash__:
        members = tuple(map(plain_key, key))
        return MISSING if any(each is MISSING for each in members) else members
    return MISSING


def entry_of(part: Part, key: Any) -> bytes:
    return _native.key_of((part.first, key), _REDUCER)


@dataclass(frozen=True)
class _Section:
    """Stands for a large container that is a value of a small one, as in an index of several
    lists. It is a part of its own, or each look at it would decode all of it."""

    part: Part


class _Reducer(storing.Reducer):
    def reduce_whole(self, value: Any) -> _values.Reduced:
        if type(value) is _Section:
            return "section", pickle.dumps(value.part)
        return super().reduce_whole(value)


class Writer:
    def __init__(self, containers: list[Any], version: str = "") -> None:
        entries = sum(map(_entries_in, containers))
        self.table = Table("", "share", version, _native.memory_limit(), entries + 1)
        self._reducer = _Reducer()
        self._parts: dict[int, Part] = {}
        self._held: list[Any] = []
        self._next = 0
        self.unguarded: list[type] = []
        """The classes in the last container whose objects could be changed unnoticed."""

    def add(self, container: Any) -> Part:
        self._reducer.kinds.clear()
        part = self._add(container)
        self.unguarded = [each for each in self._reducer.kinds if not read_only.can_guard(each)]
        return part

    def put(self, key: int | bytes, value: Any) -> None:
        if not self.table.put(key, value, self._reducer):
            error = Error("this is larger than the memory that the process may use; share less")
            error.code = "out_of_shared_memory"
            raise error

    def _add(self, container: Any) -> Part:
        if id(container) in self._parts:
            return self._parts[id(container)]
        given = container
        if type(container) is not container.__class__:  # It is shared already.
            container = copy.copy(container)
        self._held.append((given, container))  # So that their ids stay their own.
        _refuse_repeats(container)
        kind, first, count = type(container), self._next, len(container)
        self._next += 2 * count + 1 if isinstance(container, dict) else count + 1
        if not isinstance(container, dict):
            part = Part(kind, first, count)
            for number, item in enumerate(self._values_of(container), first):
                self.put(number, item)
        else:
            keys = [plain_key(each) for each in container]
            are_plain = not any(each is MISSING for each in keys)
            part = Part(kind, first, count, are_plain, getattr(container, "default_factory", None))
            for number, key in enumerate(container, first):
                self.put(number, key)
                if not are_plain:
                    self._require_value(key, number)
            places = range(first + count, first + 2 * count)
            entries: Any = (entry_of(part, each) for each in keys) if are_plain else places
            for entry, value in zip(entries, self._values_of(container), strict=True):
                self.put(entry, value)
        self._parts[id(given)] = part
        return part

    def _values_of(self, container: Any) -> Iterator[Any]:
        values = container.values() if isinstance(container, dict) else container
        sections = {id(each) for each in _sections_of(container)}
        if not sections:
            return iter(values)
        return (_Section(self._add(each)) if id(each) in sections else each for each in values)

    def _require_value(self, key: Any, number: int) -> None:
        if self.table.get(number, storing.RESTORER, False, None) != key:
            raise BadType(
                f"the key {key!r} has only its identity, so no process could look it up; use keys "
                "that compare by value"
            )


def _sections_of(container: Any, depth: int = 0) -> list[Any]:
    if container.__class__ is list or len(container) > _MOST_SECTIONS or depth > 3:
        return []
    values = container.values() if isinstance(container, dict) else container
    return [
        each
        for each in values
        if isinstance(each, list | tuple | dict)
        and why_not_shared(each) is None
        and (len(each) >= LARGE or _sections_of(each, depth + 1))
        and not _leads_to(each, container)
    ]


def _leads_to(section: Any, container: Any, depth: int = 0) -> bool:
    if section is container:
        return True
    if depth > 3 or not isinstance(section, dict | tuple) or len(section) > _MOST_SECTIONS:
        return False
    values = section.values() if isinstance(section, dict) else section
    return any(_leads_to(each, container, depth + 1) for each in values)


def _entries_in(container: Any) -> int:
    own = len(container) * (2 if isinstance(container, dict) else 1)
    return own + sum(map(_entries_in, _sections_of(container)))


class Reader(storing.Restorer):
    """Makes the items of a table's parts: read-only, or for a copy ordinary."""

    guard = staticmethod(read_only.guard)

    def __init__(self, table: Table, is_read_only: bool) -> None:
        super().__init__()
        self._table = table
        self._is_read_only = is_read_only
        self._sections: dict[Part, Any] = {}

    def restore(self, tag: str, value: Any) -> Any:
        if tag == "section":
            return self._section(pickle.loads(value))
        restored = super().restore(tag, value)
        return read_only.guard(restored) if self._is_read_only else restored

    def _section(self, part: Part) -> Any:
        from .containers import container_of

        if part not in self._sections:
            section = container_of(self._table, part)
            self._sections[part] = section if self._is_read_only else section._gather(self)
        return self._sections[part]

"""A shared list, tuple or dict, as its user sees it."""

import collections
import functools
import operator
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, Sequence, ValuesView
from multiprocessing import reduction
from typing import Any

from .._native import Table
from . import read_only, storing
from .store import Part, Reader, entry_of, plain_key
from .storing import MISSING


class Shared:
    """`isinstance` takes it for the container that it stands for."""

    __slots__ = (
        "__dict__",
        "__weakref__",
        "_count",
        "_first",
        "_get",
        "_part",
        "_reader",
        "_table",
    )

    def __init__(self, table: Table, part: Part) -> None:
        put = functools.partial(object.__setattr__, self)
        put("_table", table)
        put("_part", part)
        put("_reader", Reader(table, True))
        put("_first", part.first)  # These three save a read some look-ups.
        put("_count", part.count)
        put("_get", table.get)

    _table: Table
    _part: Part
    _first: int
    _count: int
    _get: Callable[..., Any]
    _reader: Reader

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._part.kind

    __setattr__ = __delattr__ = read_only.refuse

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return self._read(range(self._count), self._reader)

    def __reversed__(self) -> Iterator[Any]:
        return self._read(range(self._count)[::-1], self._reader)

    def __repr__(self) -> str:
        if self._count <= 20:
            return repr(self.__copy__())
        return f"<a shared {self._part.kind.__name__} of {self._count:,} items>"

    def __copy__(self) -> Any:
        """An ordinary container. As in any shallow copy, its items are still the shared ones."""
        return self._gather(self._reader)

    copy = __copy__

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._contents()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([self._contents()], 0)

    def _contents(self) -> Any:
        return self._gather(Reader(self._table, False))

    def _gather(self, reader: Reader) -> Any:
        return self._part.kind(self._read(range(self._count), reader))

    def _read(self, places: range, reader: Reader) -> Iterator[Any]:
        get, first, is_read_only = self._get, self._first, reader is self._reader
        return (get(first + each, reader, is_read_only, None) for each in places)


class SharedSequence(Shared):
    def __getitem__(self, index: Any) -> Any:
        if type(index) is int and 0 <= index < self._count:
            return self._get(self._first + index, self._reader, True, None)
        try:
            place = range(self._count)[index]
        except (IndexError, TypeError) as error:
            raise type(error)(
                str(error)
                .replace("range object", "range")
                .replace("range", self._part.kind.__name__, 1)
            ) from None
        if isinstance(place, range):
            return self._part.kind(self._read(place, self._reader))
        return self[place]

    __contains__ = Sequence.__contains__
    count = Sequence.count

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        for place in range(self._count)[start:stop]:
            if self[place] == value:
                return place
        raise ValueError(f"{value!r} is not in the shared {self._part.kind.__name__}")

    def __eq__(self, other: Any) -> Any:
        if not issubclass(other.__class__, self._part.kind):
            return NotImplemented
        return self is other or (len(self) == len(other) and all(map(operator.eq, self, other)))

    def __hash__(self) -> int:
        return hash(self.__copy__())


class SharedMapping(Shared):
    def __getitem__(self, key: Any) -> Any:
        value = self.get(key, MISSING)
        if value is not MISSING:
            return value
        if self._part.kind is collections.Counter:
            return 0
        if self._part.default_factory is None:
            raise KeyError(key)
        return read_only.guard(self._part.default_factory())

    def get(self, key: Any, default: Any = None) -> Any:
        entry = self._entry_of(key)
        return default if entry is None else self._get(entry, self._reader, True, default)

    def __contains__(self, key: Any) -> bool:
        entry = self._entry_of(key)
        return entry is not None and self._table.has(entry)

    @property
    def default_factory(self) -> Any:
        return self._part.default_factory

    def keys(self) -> KeysView[Any]:
        return _Keys(self)

    def values(self) -> ValuesView[Any]:
        return _Values(self)

    def items(self) -> ItemsView[Any, Any]:
        return _Items(self)

    def __eq__(self, other: Any) -> Any:
        return self is other or self.__copy__() == other

    def _gather(self, reader: Reader) -> Any:
        part, is_read_only = self._part, reader is self._reader
        is_default = part.kind is collections.defaultdict
        result = part.kind(part.default_factory) if is_default else part.kind()
        for key in self._read(range(self._count), reader):
            result[key] = self._get(self._entry_of(key), reader, is_read_only, None)
        return result

    def _entry_of(self, key: Any) -> int | bytes | None:
        part = self._part
        plain = plain_key(key) if part.has_plain_keys else MISSING
        if plain is not MISSING:
            return entry_of(part, plain)
        place = self._places.get(key)
        if place is None:
            return None
        if not part.has_plain_keys:
            return part.first + part.count + place
        return self._entry_of(self._get(part.first + place, self._reader, True, None))

    @functools.cached_property
    def _places(self) -> dict[Any, int]:
        return {key: place for place, key in enumerate(self)}


class _Keys(KeysView[Any]):
    def __reversed__(self) -> Iterator[Any]:
        return reversed(self._mapping)  # type: ignore[attr-defined]


class _Values(ValuesView[Any]):
    def __reversed__(self) -> Iterator[Any]:
        return map(self._mapping.get, reversed(self._mapping))  # type: ignore[attr-defined]


class _Items(ItemsView[Any, Any]):
    def __reversed__(self) -> Iterator[Any]:
        return ((key, self._mapping[key]) for key in reversed(self._mapping))  # type: ignore[attr-defined]


def container_of(table: Table, part: Part) -> Any:
    return (SharedMapping if issubclass(part.kind, dict) else SharedSequence)(table, part)


def _on_a_copy(name: str) -> Callable[[Shared, Any], Any]:
    def method(self: Shared, other: Any) -> Any:
        other = other.__copy__() if isinstance(other, Shared) else other
        ours = self.__copy__()
        if name == "__radd__":
            return other + ours
        return getattr(ours, name, lambda _: NotImplemented)(other)

    return method


def _reduce_for_process(shared: Shared) -> Any:
    """Through a queue it goes whole, as this process may be gone before that is read."""
    if storing.is_spawning():
        return container_of, (shared._table, shared._part)
    return shared.__reduce_ex__(0)


# Not by __getattr__, which would slow every read.
for _name in (*read_only.WRITES, "subtract"):
    setattr(Shared, _name, read_only.refuse)
for _name in ("most_common", "elements", "total", "fromkeys"):
    setattr(SharedMapping, _name, property(lambda self, name=_name: getattr(self.copy(), name)))  # type: ignore[misc]
for _name in ("add", "radd", "mul", "rmul", "or", "ror", "sub", "and", "lt", "le", "gt", "ge"):
    setattr(Shared, f"__{_name}__", _on_a_copy(f"__{_name}__"))
for _kind, _interface in ((SharedSequence, Sequence), (SharedMapping, Mapping)):
    _interface.register(_kind)
    reduction.register(_kind, _reduce_for_process)

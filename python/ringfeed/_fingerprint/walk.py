"""The state of a walk: what has been found, and the watch that would show a change."""

import collections
import contextlib
import enum
import functools
import os
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, Protocol, TypeVar

from .. import _native
from . import generators
from .bytecode import WHOLE, Path, Reads, is_mutated
from .fingerprint import BEHIND_MARK, Fingerprint, Place, name_of

_T = TypeVar("_T")
ABSENT = object()
_MOST_MEMBERS = 24  # A snapshot of this many entries always fits in the watch's budget.
_REMOVED = b" (deleted)"
_COST_OF_A_GETTER = 40  # In pointer comparisons, the unit of fingerprint.cpp.


class Scope(enum.Flag):
    """How much a walk covers. Each flag leaves out what its comment names."""

    FULL = 0
    NO_BULK = enum.auto()  # The contents of large containers and arrays, bar generators and code.
    NO_SETTINGS = enum.auto()  # The working directory and other settings of the process.
    WORKER_STATE = enum.auto()
    """What a worker cannot carry from batch to batch: shared memory, files' times, and what a
    library's transforms keep of their last call."""
    NO_WRAPPERS = enum.auto()  # `overlap` and `cache`: the walk is that of a program with neither.


class Members(Protocol):
    def get(self, name: str, default: object, /) -> object: ...


class Attributes(NamedTuple):
    """An object's slots, or a closure's cell, read as if they were a dict."""

    owner: object
    only_name: str = ""

    def get(self, name: str, default: object) -> object:
        try:
            return object.__getattribute__(self.owner, self.only_name or name)
        except (AttributeError, ValueError):  # The slot or the cell is empty.
            return default


class MemoryMap(NamedTuple):
    start: int
    end: int
    flags: bytes
    offset: int
    inode: int
    path: bytes


class Walk:
    def __init__(self, scope: Scope, ignored: Collection[str], earlier: Fingerprint | None) -> None:
        self.found = Fingerprint()
        self.scope = scope
        self.earlier = earlier or Fingerprint()
        self.native = _native.Walker(self.found.watch.entries)
        self.bulk: Place | None = None  # The container whose items the native walk is digesting.
        self.stops_at_marks = Scope.WORKER_STATE in scope and Scope.NO_WRAPPERS not in scope
        self.behind_marks: list[tuple[Place, generators.Generator]] = []
        self.in_library = False  # Whether a library's object holds the value being walked.
        self.is_of_result = False  # Whether a call's result is walked, and not the code that ran.
        self.kinds: dict[int, tuple[type]] = {}  # One KindOf a class, so each is visited once.
        self.plain_kinds: dict[type, bytes] = {}  # Digests of user classes with no state in C.
        self._identities: dict[int, tuple[object, bytes]] = {}
        self._counts: collections.Counter[Place] = collections.Counter()
        self._ignored = tuple(f".{each}" for each in ignored)
        self._watched_members: set[tuple[int, str]] = set()

    def visit(self, value: object, place: Place, reads: Reads = WHOLE) -> bytes:
        """The digest of as much of the value as `reads` can reach."""
        raise NotImplementedError

    def contents_of(self, value: object) -> bytes:
        """The digest of a whole value, taken in native code."""
        raise NotImplementedError

    def identity_of(self, value: object, place: Place) -> bytes:
        """Where an object was first met. For objects that compare by identity, aliases matter."""
        if Scope.WORKER_STATE in self.scope or self.is_of_result:
            return b""
        if id(value) not in self._identities:
            count = self._counts[place] = self._counts[place] + 1
            self._identities[id(value)] = value, b"%r %d" % (place, count)
        return self._identities[id(value)][1]

    @property
    def is_skipping(self) -> bool:
        """Whether the walk only searches for generators here, and digests nothing."""
        return self.in_library and Scope.WORKER_STATE in self.scope

    @functools.cached_property
    def mappings(self) -> list[MemoryMap]:
        with open("/proc/self/maps", "rb") as lines:
            rows = [line.rstrip(b"\n").replace(b"-", b" ", 1).split(maxsplit=6) for line in lines]
        return [
            MemoryMap(
                int(start, 16), int(end, 16), flags, int(offset, 16), int(inode), b"".join(path)
            )
            for start, end, flags, offset, _, inode, *path in rows
        ]

    @functools.cached_property
    def writable_shared_maps(self) -> list[MemoryMap]:
        return [each for each in self.mappings if each.flags[1::2] == b"ws"]

    @functools.cached_property
    def removed_files(self) -> set[bytes]:
        """The former paths of deleted files that this process still has open."""
        paths = set()
        for each in os.listdir(b"/proc/self/fd"):
            with contextlib.suppress(OSError):
                paths.add(os.readlink(b"/proc/self/fd/" + each))
        return {each.removesuffix(_REMOVED) for each in paths if each.endswith(_REMOVED)}

    def is_ignored(self, place: Place) -> bool:
        return bool(self._ignored) and f".{name_of(place)}".endswith(self._ignored)

    def note(self, place: Place, digest: bytes) -> bytes:
        """Adds a digest to the part for `place`, and returns that digest."""
        if self.is_skipping:
            return b""
        if self.bulk is None:
            self.found.parts[place] = self.found.parts.get(place, b"") + digest
        return digest

    def note_mutation(self, place: Place, reads: Iterable[Path]) -> None:
        if is_mutated(reads) and not self.in_library:
            self.found.code.writes.add(place)

    def watched_member(self, members: Members, name: str) -> object:
        """Gets a member of a dict or a class, and adds that member to the watch."""
        value = members.get(name, ABSENT)
        if self.is_skipping and (value is None or generators.is_generator(type(value))):
            getter = functools.partial(members.get, name, ABSENT)
            self.found.watch.entries.append((getter, value, False))
        elif self.bulk is not None or (id(members), name) not in self._watched_members:
            if self.bulk is None and not self.is_skipping:
                self._watched_members.add((id(members), name))  # The watch keeps `members` alive.
            self.watch(functools.partial(members.get, name, ABSENT), value)
        return value

    def watch_members(self, members: dict[str, object]) -> None:
        """Call before getting each member. One snapshot is quicker to check than many getters."""
        if self._ignored or self.is_skipping or len(members) > _MOST_MEMBERS:
            self.poll(functools.partial(len, members), 1)
        else:
            self.watch_items(members)
            self._watched_members.update((id(members), name) for name in members)

    def watch(self, get: Callable[[], object], value: object, *, cost: int = 0) -> None:
        """The watch compares `get()` with `value`: by == if there is a `cost`, or else by `is`."""
        if not self.is_skipping and self.native.afford(_COST_OF_A_GETTER + cost):
            self.found.watch.entries.append((get, value, cost > 0))

    def poll(self, get: Callable[[], _T], cost: int) -> _T:
        value = get()
        self.watch(get, value, cost=cost)
        return value

    def watch_items(self, container: object) -> None:
        if not self.is_skipping:
            self.native.watch_items(container)

    def cannot_watch(self) -> None:
        self.native.is_complete = False

    def marked(self, function: object, place: Place, reads: Reads) -> bytes:
        """A marked function runs at any time, so what it keeps is no worker's state."""
        self.found.has_marked = True
        if not self.stops_at_marks:
            return self.visit(function, place, reads)
        self.find_generators_behind_mark(function)
        return self.handle(place, b"marked")

    def unwrapped(self, value: object) -> object:
        while Scope.NO_WRAPPERS in self.scope and hasattr(type(value), "_ringfeed_digest"):
            if (inner := getattr(value, "__dict__", {}).get("__wrapped__")) is None:
                break
            value = inner
        return value

    def find_generators_behind_mark(self, value: object) -> None:
        """They too need stand-ins, or the calls would race for their draws."""
        inner = type(self)(self.scope, (), None)
        inner.stops_at_marks = False
        inner.visit(value, ())
        self.behind_marks += [((BEHIND_MARK, *at), each) for at, each in inner.found.generators]

    def handle(self, place: Place, digest: bytes) -> bytes:
        self.found.handles.add(place)
        return self.note(place, digest)

    def opaque(self, value: object, place: Place, _: Reads = WHOLE) -> bytes:
        """An object that cannot be looked into counts by its identity, which only a fork keeps."""
        pin = self.found.pins.get(id(value)) or self.earlier.pins.get(id(value))
        pin = self.found.pins[id(value)] = pin or (value, os.urandom(16))
        self.found.unknown.append(place)
        return self.handle(place, pin[1])


def join(*digests: bytes) -> bytes:
    return _native.hash_of(b"".join(b"%d:%b" % (len(each), each) for each in digests))


_forgetters: list[Callable[[], None]] = []


def per_class(question: Callable[[type], _T]) -> Callable[[type], _T]:
    """Remembers the answers until forget_classes()."""
    memo = functools.cache(question)
    _forgetters.append(memo.cache_clear)
    return memo


def forget_classes() -> None:
    """A class holds its module's globals, whose files must be closed as the program ends."""
    for forget in _forgetters:
        forget()

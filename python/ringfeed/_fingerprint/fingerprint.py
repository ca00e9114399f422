"""What a walk finds."""

import threading
import types
from collections.abc import Callable
from dataclasses import dataclass, field

from .. import _native, _passes
from .._errors import is_interruption
from .generators import Generator

Place = tuple[str, ...]
"""The way from a root to a value, such as ("dataset", "transforms", "[0]")."""


BEHIND_MARK = "marked"  # Begins the place of a generator that only a marked function reaches.


def spell(place: Place) -> str:
    text = "".join(each if each.startswith("[") else f".{each}" for each in place)
    return text.removeprefix(".") or "the object itself"


def name_of(place: Place) -> str:
    """The place as `ignore=` names it: without subscripts."""
    return ".".join(each for each in place if not each.startswith("["))


def _is_within(place: Place, outer: Place) -> bool:
    return place[: len(outer)] == outer


@dataclass
class Watch:
    entries: list[tuple[object, ...]] = field(default_factory=list)  # See fingerprint.cpp.
    is_whole: bool = True  # Whether the entries show every change that a new walk would.
    gaps: set[Place] = field(default_factory=set)  # Where they do not.
    reaches_outside: bool = False  # Whether another process could change a value.


@dataclass
class CodeFacts:
    read: list[types.CodeType] = field(default_factory=list)  # All the user's that was reached.
    names: set[str] = field(default_factory=set)  # A library's function is also "package:name".
    writes: set[Place] = field(default_factory=set)  # What the code assigns to or mutates.
    may_write: bool = False  # Whether the code mutates a possible alias of a lasting value.
    may_change: bool = False  # Weaker signs of a change, such as a write to an argument.


@dataclass
class Fingerprint:
    digest: bytes = b""  # Equal programs have equal digests, in any process.
    parts: dict[Place, bytes] = field(default_factory=dict)  # b"" for None, or for no value.
    unknown: list[Place] = field(default_factory=list)  # These objects count by their identity.
    servers: list[Place] = field(default_factory=list)  # Every client of a server, or socket.
    clients: list[Place] = field(default_factory=list)  # Those with settings that are not seen.
    # Other processes can write these. A small value has a function that digests it.
    shared_memory: list[tuple[Place, Callable[[], bytes] | None]] = field(default_factory=list)
    files: set[bytes] = field(default_factory=set)  # Open or mapped. They count by their stamps.
    watch: Watch = field(default_factory=Watch)
    code: CodeFacts = field(default_factory=CodeFacts)

    generators: list[tuple[Place, Generator]] = field(default_factory=list)  # No state is digested.
    cursors: list[Place] = field(default_factory=list)  # Iterators and files that a read advances.
    handles: set[Place] = field(default_factory=set)  # Files, connections, lazy attributes.
    memos: list[Callable[[], object]] = field(default_factory=list)  # Each gives a memo's fill.
    # The user's memos that are too large to count in the digest. Each gives its entries.
    large_memos: list[tuple[Place, Callable[[], object]]] = field(default_factory=list)
    refilled: set[Place] = field(default_factory=set)  # Memos and saved pids: they change no value.
    lazy: list[tuple[Place, Callable[[], object]]] = field(default_factory=list)  # With its maker.
    caches: list[_passes.Cache] = field(default_factory=list)
    own_methods: set[Place] = field(default_factory=set)  # See code.is_own_method().
    locks: list[tuple[Place, threading.Lock]] = field(default_factory=list)
    has_marked: bool = False  # Whether the code leads to a function that `overlap` has marked.
    classes: list[type] = field(default_factory=list)  # The user's classes that have instances.

    unimported: set[Place] = field(default_factory=set)  # For the next walk. See code._data_in().
    # For the next walk, by id(). Each object is held, so that no other object takes its id.
    pins: dict[int, tuple[object, bytes]] = field(default_factory=dict)
    plain_bulk: dict[int, tuple[object, int, list[type]]] = field(default_factory=dict)

    def is_unchanged(self) -> bool:
        try:
            return _native.is_unchanged(self.watch.entries)
        except Exception as error:  # A getter fails on a file that has been closed.
            if is_interruption(error):
                raise
            return False

    def changes_since(self, earlier: "Fingerprint") -> list[Place]:
        """Where the two differ. Opening a handle or filling a memo is not a change."""
        places = {each for each, _ in self.generators if each[:1] != (BEHIND_MARK,)}
        if made := places - {each for each, _ in earlier.generators}:
            return sorted(made)
        if self.digest == earlier.digest:
            return []
        now, then = self.parts, earlier.parts
        changed = [each for each in then | now if now.get(each, b"") != then.get(each, b"")]
        opened = [each for each in changed if self._has_opened(each, earlier)]
        left = [each for each in changed if not any(_is_within(each, one) for one in opened)]
        return left if changed else [()]

    def written_places(self) -> list[Place]:
        """The places that the code writes to, apart from generators."""
        return sorted(self.code.writes - {place for place, _ in self.generators})

    def has_handle_in(self, place: Place) -> bool:
        return any(_is_within(each, place) for each in self.handles)

    def _has_opened(self, place: Place, earlier: "Fingerprint") -> bool:
        if any(_is_within(each, place) for each, _ in self.generators):
            return False
        is_new_handle = not earlier.parts.get(place) and self.has_handle_in(place)
        return is_new_handle or any(_is_within(place, each) for each in self.refilled)

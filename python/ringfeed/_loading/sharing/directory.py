"""Lets the processes of one user find each other's descriptors by key, with no server.

An entry is a POSIX lock on one small file. The lock's start is a hash of the key, and its length is
the descriptor's number + 1. Taking a lock is atomic, F_GETLK tells who has it, and the kernel drops
it with its process. So no entry is ever stale, and no one waits. Two keys may have one hash, so a
reader checks what it opens.
"""

import contextlib
import fcntl
import os
import struct
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from ... import _native
from ..._tables.storing import remove_name_after_use

_NAME = "shared-loaders-1"  # Releases that differ in any of this folder's formats must not meet.
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_ROOM = 1 << 21  # For each entry.
SEATS = 256
"""The entries that are numbered, and can be listed. Those of keys come after."""


class Holder(NamedTuple):
    pid: int
    descriptor: int

    @property
    def path(self) -> str:
        return f"/proc/{self.pid}/fd/{self.descriptor}"

    def has_memory_file(self, name: str) -> bool:
        """False if it has gone, or is in another PID namespace."""
        with contextlib.suppress(OSError):
            return self.pid > 0 and os.readlink(self.path) == f"/memfd:{name} (deleted)"
        return False


def entry_for(key: bytes) -> int:
    return SEATS + int.from_bytes(key[:5], "little")


class Directory:
    """One serves a whole process, as a process cannot see its own locks."""

    def __init__(self) -> None:
        # A table only for the sake of its name, which lasts as long as it has a user.
        table = _native.Table(f"{_NAME}.{os.geteuid()}", "shared loaders", capacity=0, entries=1)
        if table.is_creator():
            remove_name_after_use(table)
        self._table: _native.Table | None = table
        self._file = table.fileno()
        self._own: dict[int, Holder] = {}

    def offer(self, entry: int, descriptor: int) -> bool:
        """False if the entry is taken."""
        holder = Holder(os.getpid(), descriptor)
        if descriptor + 1 >= _ROOM or self._own.setdefault(entry, holder) is not holder:
            return False
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, descriptor + 1, entry * _ROOM)
        except OSError:
            del self._own[entry]
            return False
        return True

    def withdraw(self, entry: int, descriptor: int) -> None:
        if self._own.get(entry) == (os.getpid(), descriptor):
            fcntl.lockf(self._file, fcntl.LOCK_UN, _ROOM, entry * _ROOM)
            del self._own[entry]

    def find(self, entry: int) -> Holder | None:
        return self._own.get(entry) or dict(self._others(entry, entry + 1)).get(entry)

    def seats(self) -> list[Holder]:
        own = [holder for entry, holder in list(self._own.items()) if entry < SEATS]
        return own + [holder for _, holder in self._others(0, SEATS)]

    def forget_in_child(self) -> None:
        self._table, self._file, self._own = None, -1, {}

    def _others(self, first: int, end: int) -> Iterator[tuple[int, Holder]]:
        """The kernel names any one lock in a range, so the search goes on to both sides of it."""
        if first == end:
            return
        asked = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, first * _ROOM, (end - first) * _ROOM, 0)
        kind, _, start, length, pid = _FLOCK.unpack(fcntl.fcntl(self._file, fcntl.F_GETLK, asked))
        if kind != fcntl.F_UNLCK and first <= (entry := start // _ROOM) < end:
            yield entry, Holder(pid, length - 1)
            yield from self._others(first, entry)
            yield from self._others(entry + 1, end)


_opened: weakref.WeakValueDictionary[int, Directory] = weakref.WeakValueDictionary()
_opening = threading.RLock()


def open_directory() -> Directory:
    """It lasts as long as any caller keeps it."""
    with _opening:
        return _opened.get(0) or _opened.setdefault(0, Directory())


def _enter_child() -> None:
    global _opening
    _opening = threading.RLock()
    if inherited := _opened.pop(0, None):
        inherited.forget_in_child()


os.register_at_fork(after_in_child=_enter_child)

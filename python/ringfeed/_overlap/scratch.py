"""Notices that two unfinished samples write one file, such as a scratch file with a fixed name.

No reading of the code can tell which paths a sample will use. Python's audit events tell as the
sample runs, before the file is touched. A program that a sample starts raises no events, so the
files that its command names are watched instead. Nor does a library's C code, so where the samples
call such code, the C library's calls are traced.
"""

import collections
import contextlib
import contextvars
import filecmp
import functools
import os
import re
import stat
import sys
import threading
from dataclasses import dataclass, field
from typing import Any

from .. import _native
from .._fingerprint.effects import trace_extension

_EVENTS = frozenset({"open", "import", "os.rename", "subprocess.Popen", "os.system"})
_LOCK_OR_DEVICE = re.compile(r"/(dev/(?!shm/)|proc/|sys/).*|.*\.lock")
_WORDS = re.compile(r"[^\s=>;'\"]+")
_PATHS = str, bytes, os.PathLike
_OF_DATABASE = re.compile(rb".*(lock\.mdb|-lock|-shm|-wal)")  # Even a reader changes these.
_MOST_AUDITED = _MOST_OPENED = 4096
_MOST_WATCHED = 32

writer: contextvars.ContextVar["Writer | None"] = contextvars.ContextVar("writer", default=None)


class Clash(BaseException):
    """Its text is the reason. A sample's retries do not catch a BaseException."""


def _shared(path: str) -> str:
    return (
        f"several samples write {path!r}, and one could read what another wrote; give each "
        "sample its own file, as tempfile does"
    )


def _trace_of_all_samples() -> _native.FileTrace:
    """A trace that begins on a sample's thread would see only that sample's files."""
    sample = _native.work_for_sample(0)
    try:
        return _native.FileTrace()
    finally:
        _native.work_for_sample(sample)


class _Updates:
    """Files that C code opens for update. Like SQLite, it may only read. So a file counts as a
    clash once it has been opened twice, and has changed since the first time."""

    def __init__(self) -> None:
        self._first: dict[bytes, tuple[int, int]] = {}  # The record's number, and the stamp.
        self._watched: dict[bytes, int] = {}

    def find_changed(self, records: list[tuple[int, bytes, int]]) -> list[bytes]:
        for number, path, stamp in records:
            first, first_stamp = self._first.setdefault(path, (number, stamp))
            if first != number and not _OF_DATABASE.fullmatch(path):
                self._watched.pop(path, None)
                self._watched[path] = first_stamp
        changed = [
            path
            for path, stamp in self._watched.items()
            if stamp == _native.TOO_FRESH or _native.stamp_of(path) != stamp
        ]
        _keep_latest(self._first, _MOST_OPENED)
        _keep_latest(self._watched, _MOST_WATCHED)
        return changed


def _keep_latest(files: dict[bytes, Any], most: int) -> None:
    while len(files) > most:
        del files[next(iter(files))]


class Trace:
    """Sees the files that C code opens, but not for which sample, as the code may have threads of
    its own. So to write over any file counts as a clash, unless Python has opened that file too."""

    def __init__(self) -> None:
        self.audited: collections.deque[str] = collections.deque(maxlen=_MOST_AUDITED)
        # A trace leaves out a record that is still being made. So each record is in two traces.
        self._traces = collections.deque(_trace_of_all_samples() for _ in range(2))
        self._updates = _Updates()

    def find_clash(self) -> str | None:
        """Also begins to trace the libraries that have been loaded since the last call."""
        self._traces.append(_trace_of_all_samples())
        oldest = self._traces.popleft()
        updates = oldest.updates()
        if (records := oldest.finish_with_gaps()) is None:
            return (
                "a library opens too many files at once to tell whether samples share one; list "
                "the files in __init__"
            )
        written, changed = set(), self._updates.find_changed(updates)
        for name, stamp, is_written in records:
            if is_written and (stamp > _native.NOT_A_FILE or name in written):
                changed.append(name)
            if is_written:
                written.add(name)
        for path in (os.path.abspath(os.fsdecode(each)) for each in changed):
            if path not in self.audited and _holds_data(path):
                return _shared(path)
        return None


@dataclass
class Files:
    """Of all of a worker's samples."""

    clash: str | None = None
    writers: "set[Writer]" = field(default_factory=set)
    """The unfinished samples that have written a file or started a program."""
    trace: Trace | None = None
    _polling: "dict[int, threading.RLock]" = field(default_factory=dict)

    def poll(self) -> None:
        """Call often, as a trace has room for only so many records."""
        # Another thread may have taken the records that show a clash, and not yet have said so.
        # A forked child has a lock of its own, as no one would release its parent's.
        if (trace := self.trace) is not None:
            with self._polling.setdefault(os.getpid(), threading.RLock()):
                if clash := trace.find_clash():
                    self.clash = self.clash or clash


class Writer:
    """For one sample, with its marked calls and the threads that those start."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._written: set[str] = set()
        self._named: dict[str, object] = {}  # Each word of a command, and the stamp of such a file.
        self._named_by_others: set[str] = set()
        self._is_watched = True

    def end(self) -> None:
        self._is_watched = False
        self._files.writers.discard(self)

    def check(self) -> None:
        """Raises if the samples' files can no longer be trusted."""
        self._files.poll()
        for word in list(self._named_by_others):
            if _stamp(word) != self._named[word]:
                self._files.clash = _shared(word)
        if self._files.clash is not None:
            raise Clash(self._files.clash)

    def note(self, event: str, arguments: tuple[object, ...]) -> None:
        """Stops only the sample's first write that clashes, as a bare `except` may try for ever."""
        try:
            match (event if self._is_watched else None), *arguments:
                case "open", path, _, int(flags) if isinstance(path, _PATHS):
                    self._open(os.fsdecode(path), flags)
                case "import", _, str(extension), *_ if self._files.trace is not None:
                    trace_extension(extension)
                    self._files.poll()
                case "os.rename", source, path, *_:
                    self._write(path, source)
                case ("subprocess.Popen", _, command, *_) | ("os.system", command):
                    self._start(command if isinstance(command, list | tuple) else [command])
        except Clash:
            self._is_watched = False
            raise

    def _others(self) -> list["Writer"]:
        """Of two threads that note a path and then ask this, at least one sees the other."""
        self._files.writers.add(self)
        return [each for each in list(self._files.writers) if each is not self]

    def _open(self, path: str, flags: int) -> None:
        self._files.poll()
        if flags & os.O_TRUNC:
            self._write(path)
        elif flags & (os.O_EXCL | os.O_APPEND):
            self._note_audited(os.path.abspath(path))
        elif flags & os.O_ACCMODE == os.O_RDWR and _holds_data(path):
            self._name({path})  # Like np.memmap(), the sample may only read.

    def _note_audited(self, path: str) -> None:
        if (trace := self._files.trace) is not None:
            trace.audited.append(path)

    def _write(self, given: object, source: object = None) -> None:
        if not isinstance(given, _PATHS):
            return
        path = os.path.abspath(os.fsdecode(given))
        self._note_audited(path)
        self._written.add(path)
        is_taken = any(path in each._written for each in self._others())
        if is_taken and _holds_data(path) and not _is_copy(source, path):
            self._files.clash = _shared(path)
            raise Clash(self._files.clash)

    def _start(self, command: list[object] | tuple[object, ...]) -> None:
        parts = [os.fsdecode(each) for each in command if isinstance(each, _PATHS)]
        self._name({*parts, *_WORDS.findall(" ".join(parts))})

    def _name(self, words: set[str]) -> None:
        """A file that two samples name must stay as it is."""
        self._named = self._named | {each: _stamp(each) for each in words - self._named.keys()}
        for other in self._others():
            for word in words & other._named.keys():
                self._named_by_others.add(word)
                other._named_by_others.add(word)
                if other._named[word] != self._named[word]:  # The other has written the file.
                    self._files.clash = _shared(word)
        self.check()


def _stamp(path: str) -> object:
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG((found := os.stat(path)).st_mode):
            return found.st_ino, found.st_mtime_ns, found.st_size
    return None


def _holds_data(path: str) -> bool:
    """tempfile opens its folder, through an opener that picks the name."""
    return not _LOCK_OR_DEVICE.fullmatch(path) and not os.path.isdir(path)


def _is_copy(source: object, path: str) -> bool:
    """Two samples may each download one shard, and rename it into place."""
    with contextlib.suppress(OSError):
        return isinstance(source, _PATHS) and filecmp.cmp(source, path, shallow=False)
    return False


def _hear(event: str, arguments: tuple[object, ...]) -> None:
    if event in _EVENTS and (current := writer.get()) is not None:
        current.note(event, arguments)


@functools.cache
def watch() -> None:
    """Python cannot remove the hook, which does nothing outside a loader's samples."""
    sys.addaudithook(_hear)

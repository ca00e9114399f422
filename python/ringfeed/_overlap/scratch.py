"""Notices that two unfinished samples write one file, such as a scratch file with a fixed name.

No reading of the code can tell which paths a sample will use. Python's audit events tell as the
sample runs, before the file is touched. A program that a sample starts raises no events, so the
files that its command names are watched instead.
"""

import contextlib
import contextvars
import filecmp
import functools
import os
import re
import stat
import sys
from dataclasses import dataclass, field

_EVENTS = frozenset({"open", "os.rename", "subprocess.Popen", "os.system"})
_LOCK_OR_DEVICE = re.compile(r"/dev/(?!shm/).*|.*\.lock")
_WORDS = re.compile(r"[^\s=>;'\"]+")
_PATHS = str, bytes, os.PathLike

writer: contextvars.ContextVar["Writer | None"] = contextvars.ContextVar("writer", default=None)


class Clash(BaseException):
    """Its text is the path. A sample's retries do not catch a BaseException."""


@dataclass
class Files:
    """Of all of a worker's samples."""

    clash: str | None = None
    writers: "set[Writer]" = field(default_factory=set)
    """The unfinished samples that have written a file or started a program."""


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
        for word in list(self._named_by_others):
            if _stamp(word) != self._named[word]:
                self._files.clash = word
        if self._files.clash is not None:
            raise Clash(self._files.clash)

    def note(self, event: str, arguments: tuple[object, ...]) -> None:
        """Stops only the sample's first write that clashes, as a bare `except` may try for ever."""
        try:
            match (event if self._is_watched else None), *arguments:
                case "open", path, _, int(flags) if flags & os.O_TRUNC:
                    self._write(path)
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

    def _write(self, given: object, source: object = None) -> None:
        if not isinstance(given, _PATHS):
            return
        path = os.path.abspath(os.fsdecode(given))
        self._written.add(path)
        is_taken = any(path in each._written for each in self._others())
        if is_taken and _holds_data(path) and not _is_copy(source, path):
            self._files.clash = path
            raise Clash(path)

    def _start(self, command: list[object] | tuple[object, ...]) -> None:
        parts = [os.fsdecode(each) for each in command if isinstance(each, _PATHS)]
        words = {*parts, *_WORDS.findall(" ".join(parts))}
        self._named = self._named | {each: _stamp(each) for each in words - self._named.keys()}
        for other in self._others():
            for word in words & other._named.keys():
                self._named_by_others.add(word)
                other._named_by_others.add(word)
                if other._named[word] != self._named[word]:  # The other's program has written it.
                    self._files.clash = word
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

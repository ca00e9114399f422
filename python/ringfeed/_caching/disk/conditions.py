"""What must still be so, in a later run, for the values that this process made to be right.

A fingerprint is taken before any call, so it cannot show which libraries a call will load, or which
settings they will read. Those are noted as the calls are made, and stored beside the values. Each
value names the notes that it rests on, so losing a note loses hits and nothing else.
"""

import importlib
import itertools
import operator
import os
import pickle
import re
import sys
import time
import zlib
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ... import _native
from ..._errors import is_interruption
from ..._fingerprint import WHOLE, Fingerprint, fingerprint_of, libraries
from ..value_table import ValueTable
from . import still_times
from .folder import OpenTable

Subject = tuple[str, bytes]
"""A key of READERS or "contents", and the name of a thing of that kind."""

NOTHING = bytes(16)  # The id of no conditions.
SCALARS = bool, int, float, str, bytes, type(None)
_DELETED = b" (deleted)"
# Kernels that are compiled as a model runs differ from run to run, and make no samples.
_IS_COMPILED_KERNEL = re.compile(rb"/\.triton/|/torchinductor|/memfd:|/__triton_|/cuda_utils\.")
_MOST_MEMBERS = 256


def _sizes_and_times(paths: bytes) -> NDArray[np.int64]:
    """A row of (size, mtime, ctime) for each of the paths, which nulls separate."""
    return np.frombuffer(_native.sizes_and_times(paths), np.int64).reshape(-1, 3)


def _versions(paths: bytes) -> bytes:
    """With no inode and no ctime, so that each container of one image has the same libraries."""
    return _sizes_and_times(paths)[:, :2].tobytes()


def plain_part(value: object, depth: int = 4) -> str:
    """The text of a value's scalars, through small containers and objects' attributes."""
    if isinstance(value, SCALARS):
        return repr(value)
    members = value if isinstance(value, dict | list | tuple) else _members_of(value)
    if not depth or len(members) > _MOST_MEMBERS or callable(value):
        return type(value).__name__
    items = list(members.items() if isinstance(members, dict) else enumerate(members))
    return str([(plain_part(key, 0), plain_part(each, depth - 1)) for key, each in items])


def _setting(name: bytes) -> object:
    module, _, member = name.decode().rpartition(".")
    try:
        value = vars(sys.modules.get(module) or importlib.import_module(module))[member]
    except Exception as error:
        if is_interruption(error):
            raise
        return None
    return _native.hash_of(plain_part(value).encode(errors="surrogatepass"))


def _fingerprint_of_code(name: bytes) -> Fingerprint | None:
    """`name` is a module's and, after a space, that of a function or class in it."""
    module, _, member = name.decode().partition(" ")
    try:
        found = operator.attrgetter(member)(importlib.import_module(module))
    except Exception as error:
        if is_interruption(error):
            raise
        return None
    fingerprint = fingerprint_of({"": (found, WHOLE)})
    return None if fingerprint.unknown else fingerprint


def _code(name: bytes) -> object:
    fingerprint = _fingerprint_of_code(name)
    return fingerprint and fingerprint.digest


READERS: dict[str, Callable[[bytes], object]] = {
    "libraries": _versions,
    "file": _native.stamp_of,
    "variable": _native.variable,
    "setting": _setting,
    "code": _code,
}


def read_with_check(subject: Subject) -> tuple[object, Callable[[], bool]]:
    """The subject's value, and a function that is true if the value is surely still that."""
    kind, name = subject
    if kind == "code":
        found = _fingerprint_of_code(name)
        return (found.digest, found.is_unchanged) if found else (os.urandom(16), bool)
    if kind == "variable":
        text = _native.variable(name)
        return text, lambda: _native.variable(name) == text
    if kind == "setting":
        module, _, member = name.decode().rpartition(".")
        members = _members_of(sys.modules.get(module))
        if isinstance(value := members.get(member), SCALARS):
            return _setting(name), lambda: members.get(member) is value
    return READERS[kind](name), bool


def _change_in(subject: Subject, value: object, marks: ValueTable) -> str:
    """Names what no longer has this value, or is empty."""
    kind, name = subject
    now = still_times.contents_of(name, marks) if kind == "contents" else READERS[kind](name)
    if now == value:
        return ""
    if isinstance(now, bytes) and isinstance(value, bytes) and kind == "libraries":
        rows = np.frombuffer(now, "V16") != np.frombuffer(value, "V16")
        name = name.split(b"\0")[rows.argmax()]
    return "$" * (kind == "variable") + os.fsdecode(name)


class Conditions:
    """They are stored as a chain of notes, each with the id of the note before and what is new."""

    def __init__(self) -> None:
        self.values: dict[Subject, object] = {}
        self._head, self._stored = NOTHING, 0

    def set(self, subject: Subject, value: object) -> None:
        if self.values.setdefault(subject, value) != value:
            self._head, self._stored = NOTHING, 0
            self.values[subject] = value

    def add_held_file(self, path: bytes, stamp: int, marks: ValueTable) -> bool:
        """Returns False if the file is not as it was."""
        if ("file", path) not in self.values and still_times.needs_contents(path):
            self.values["contents", path] = still_times.contents_of(path, marks)
        return self.values.setdefault(("file", path), stamp) == stamp != _native.TOO_FRESH

    def first_changed_file(self, marks: ValueTable) -> str:
        files = (each for each in list(self.values.items()) if each[0][0] in ("file", "contents"))
        return next(filter(None, (_change_in(*each, marks) for each in files)), "")

    def move_to(self, table: OpenTable) -> None:
        """Starts a new chain, unless the table has this one."""
        if self._head != NOTHING and table.read_note(b"#if" + self._head) is None:
            self._head, self._stored = NOTHING, 0

    def store(self, table: OpenTable) -> bytes | None:
        """The id of all the conditions so far, or None if they could not be written."""
        if self._stored < (count := len(self.values)):
            new = sorted(itertools.islice(list(self.values.items()), self._stored, count))
            text = pickle.dumps((self._head, new))
            head = _native.hash_of(text)
            is_there = table.read_note(b"#if" + head) is not None
            if not is_there and not table.write_note(b"#if" + head, zlib.compress(text, 1)):
                return None
            self._head, self._stored = head, count
        return self._head


def broken_condition(
    table: OpenTable, head: bytes, verdicts: dict[bytes, str], marks: ValueTable
) -> str:
    """Names a stored condition that does not hold, or is empty. `verdicts` remembers, by id."""
    chain, broken = [], ""
    while head != NOTHING and not (broken := verdicts.get(head, "")) and head not in verdicts:
        note = table.read_note(b"#if" + head)
        if not isinstance(note, bytes):
            return "a damaged part of the table"
        earlier, new = pickle.loads(zlib.decompress(note))
        chain.append((head, new))
        head = earlier
    for head, new in reversed(chain):
        changes = filter(None, (_change_in(subject, value, marks) for subject, value in new))
        broken = verdicts[head] = broken or next(changes, "")
    return broken


class LoadedLibraries(Conditions):
    """The files of every library that this process has loaded, as any may have had a part."""

    def __init__(self) -> None:
        super().__init__()
        self._counts = 0, 0
        self._modules: set[str] = set()
        self._paths: set[bytes] = set()
        self._new: dict[bytes, int] = {}  # Each with the latest ctime that it may have.
        self._replaced = b""

    def add_file(self, path: bytes, loaded_after: int = sys.maxsize) -> None:
        """A file that has changed since `loaded_after` may not be the code that is running."""
        if path not in self._paths:
            self._new[path] = loaded_after

    def update(self) -> str:
        """Adds what has been loaded since. Names any file that has changed under the process."""
        counts = len(sys.modules), _native.libraries_loaded()
        if counts[0] != self._counts[0]:
            self._add_modules()
        if counts[1] != self._counts[1]:
            self._add_shared_libraries()
        self._counts = counts
        if paths := sorted(self._new):
            rows = _sizes_and_times(b"\0".join(paths))
            for nth in np.flatnonzero(rows[:, 2] > [self._new[each] for each in paths]):
                self._replaced = paths[nth]
            self.values["libraries", b"\0".join(paths)] = rows[:, :2].tobytes()
            self._paths.update(paths)
            for each in paths:
                del self._new[each]
        return os.fsdecode(self._replaced)

    def _add_modules(self) -> None:
        modules = sys.modules.copy()
        for name in modules.keys() - self._modules:
            file = _members_of(modules[name]).get("__file__")
            if (
                isinstance(file, str)
                and not file.endswith(".so")
                and not libraries.is_users_file(file)
            ):
                since = STARTED_AT if name in _EARLIER_MODULES else _IMPORTED_AT
                self.add_file(os.fsencode(file), since)
        self._modules = set(modules)

    def _add_shared_libraries(self) -> None:
        """The user's own compiled code too."""
        with open("/proc/self/maps", "rb") as lines:
            paths = {line[line.find(b"/") : -1] for line in lines if b" r-xp " in line}
        for path in paths:
            if not path or _IS_COMPILED_KERNEL.search(path):
                continue
            if (former := path.removesuffix(_DELETED)) == path:
                self.add_file(path)
            elif former not in self._paths and (b"/lib" in former or os.path.exists(former)):
                self._replaced = former


def _members_of(value: object) -> dict[str, object]:
    try:  # Not by vars(), which makes a lazy module load.
        members = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return members if isinstance(members, dict) else {}


def _start_of_process() -> int:
    """In nanoseconds since 1970. It is rounded up, as Python imports nothing in its first tick."""
    try:
        with open("/proc/self/stat", "rb") as file:
            ticks = int(file.read().rpartition(b")")[2].split()[19]) + 1
    except (OSError, ValueError, IndexError):
        return 0
    age = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - ticks * 10**9 // os.sysconf("SC_CLK_TCK")
    return time.time_ns() - age


# Nothing tells when a module was imported, but for these bounds. A forked worker inherits them.
STARTED_AT, _IMPORTED_AT = _start_of_process(), time.time_ns()
_EARLIER_MODULES = {name for name in list(sys.modules) if not name.startswith("ringfeed")}

"""Watches calls for what they take from outside, and that a later run could find different."""

import os
import re
import sys
import time
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from ... import _native
from ..._fingerprint import Fingerprint, libraries, spell
from ..._fingerprint.code import functions_in
from ..._fingerprint.effects import Files
from ..._foreign import in_cpython
from ..value_table import ValueTable
from .conditions import READERS, STARTED_AT, Conditions, LoadedLibraries, Subject, read_with_check
from .held_files import HeldFiles
from .profile import Profile

_Value = TypeVar("_Value")
_Input = tuple[str, bytes, int, bool]  # See InputTrace in file_trace.cpp.

_LIBRARY_FOLDERS = tuple(map(os.fsencode, libraries.FOLDERS))
_NO_DATA = b"/proc/", b"/sys/", b"/dev/fd/"
_CODE = b".pyc", b".so", b"__pycache__/"
_IS_FOR_IMPORTS = re.compile(rb"-info/|(/|\.pyc|\.so)$")
_BY_A_THREAD = " (in another thread, while a call waited; workers have no such thread)"
_UNSEEN = {
    "network": "what comes over the network",
    "program": "what a child process reads",
    "pipe": "what another process sends",
    "unknown": "which files a call reads, as it looks at over 4,096 or at a very long path",
}
# They say where and how fast to work, and differ from job to job.
_CHANGE_NO_VALUE = re.compile(rb"TMPDIR|TE?MP|CUDA_VISIBLE_DEVICES|.*_NUM_THREADS|COLUMNS|LINES")
_END_A_LOOP = StopIteration, StopAsyncIteration, GeneratorExit
_LONGEST_PATH = 1000
_MOST_WALKED = 4  # Entries of an lru_cache, as in _fingerprint/handles.py.


def unseen_part(fingerprint: Fingerprint, ignored: tuple[str, ...], own_cache: object) -> str:
    """Names what keeps a fingerprint from meaning the same in another run, or is empty."""
    if fingerprint.unknown:
        return f"what is in {spell(fingerprint.unknown[0])}"
    if fingerprint.servers:
        return f"what {spell(fingerprint.servers[0])} fetches"
    if "files" in ignored:
        return 'the files, given ignore=["files"]'
    if any(each is not own_cache for each in fingerprint.caches):
        return "what the hits of the cache inside this one were made from"
    if names := fingerprint.code.names & {"__subclasses__", "__annotations__", "get_type_hints"}:
        return f"what {min(names)} gives"
    has_random_hashes = os.getenv("PYTHONHASHSEED", "random") in ("random", "")
    if has_random_hashes and fingerprint.parts.get(("hash",)) == b"":
        return "the seed of hash(), which differs in each run"
    return ""


class Watcher:
    """Gathers one process's conditions. A forked worker goes on from its parent's."""

    def __init__(self, ignored: tuple[str, ...], has_version: bool) -> None:
        self.libraries = LoadedLibraries()
        self.conditions = Conditions()
        self.unseen = ""
        """Something that a call has depended on, and that no later run could check."""
        self.is_surely_unseen = False  # It may have been another thread's doing.
        self.held = HeldFiles()
        self._ignored = {os.fsencode(each) for each in ignored}
        # The conditions that the program can change, each with a quick check that it has not.
        self._changing: dict[Subject, Callable[[], bool]] = {}
        self._classes: set[bytes] = set()
        self._memo_fills: list[object] = []
        self._is_memo_filled_outside = False
        self._seen_code: dict[int, types.CodeType] = {}
        self._running = 0
        # With a version, a call may ask a server, and may return a stand-in if that fails. Looking
        # for errors slows a call, so that stops if the first call asks nobody.
        self._has_version = self._traces_errors = has_version
        self._has_asked = False

    def begin_fingerprint(self, fingerprint: Fingerprint) -> None:
        self._seen_code = {}  # The new walk may not have reached what the last one did.
        if fingerprint.handles and "h5py" in sys.modules:
            self.held.add_open_hdf5_files()
        self.held.uses_linecache |= any(
            each.startswith("linecache:") for each in fingerprint.code.names
        )
        if self._is_memo_filled_outside:  # Only the last fingerprint may have had those entries.
            self._memo_fills = []

    def run(self, call: "WatchedCall[_Value]") -> _Value:
        profile = Profile() if call.is_miss and sys.getprofile() is None else None
        self._check_memos(call.fingerprint)
        in_cpython.report_reads_of_environment()
        loaded = len(sys.modules), _native.libraries_loaded()
        self._running += 1
        trace, start = _native.InputTrace(), time.perf_counter()
        try:
            if self._traces_errors:
                call.may_have_met_an_error = False
                trace.trace_errors(_is_an_error)
            if profile is not None:
                _native.FirstRuns(self._seen_code, profile.note).start()
            return call.make()
        finally:
            if profile is not None:
                sys.setprofile(None)
            call.seconds = time.perf_counter() - start
            call.has_imported = loaded != (len(sys.modules), _native.libraries_loaded())
            try:
                self._absorb(trace.finish(), trace.has_slept, call)
                if profile is not None and (profile.modules or profile.users_code):
                    self._absorb_profile(profile, call.fingerprint)
                self._memo_fills = [each() for each in call.fingerprint.memos]
            except BaseException:
                self.unseen = self.unseen or "what an interrupted call read"
                raise
            finally:
                self._running -= 1

    def update(self, common_files: Files, marks: ValueTable) -> str:
        """Call before storing the conditions. Returns why values cannot be kept, or nothing."""
        for path, stamp in (*self.held.take_new(), *common_files.items()):
            if not self.conditions.add_held_file(path, stamp, marks):
                return _has_changed(os.fsdecode(path))
        for subject, is_unchanged in list(self._changing.items()):
            if not is_unchanged():
                value, self._changing[subject] = read_with_check(subject)
                self.conditions.set(subject, value)
        replaced = self.libraries.update()
        return replaced and _has_changed(replaced)

    def check_files(self, marks: ValueTable) -> str:
        changed = self.conditions.first_changed_file(marks)
        return changed and _has_changed(changed)

    def _check_memos(self, fingerprint: Fingerprint) -> None:
        """A walk sees what is in a small lru_cache, and a watched call what goes into any."""
        fills = [each() for each in fingerprint.memos]
        is_outside = fills != self._memo_fills and not self._running and any(fills)
        self._is_memo_filled_outside |= is_outside
        counts = (each for each in fills if isinstance(each, int))
        if any(each < 0 or (is_outside and each > _MOST_WALKED) for each in counts):
            self.unseen = "what an lru_cache holds, as that is large or filled by other calls too"
            self.is_surely_unseen = True

    def _absorb(
        self, inputs: list[_Input], has_slept: Callable[[], bool], call: "WatchedCall[_Value]"
    ) -> None:
        variables: set[bytes] = set()
        written: set[bytes] = set()
        opened: set[int] = set()
        paths: set[bytes] = set()
        has_asked = False
        for kind, name, stamp, is_own in inputs:
            if kind == "read":
                opened.add(stamp)
                paths.add(name)
                if is_own and name not in written:
                    self._note_file(name, stamp, call)
            elif kind == "write":
                written.add(name)
            elif kind == "fault":
                call.has_had_a_fault = True
            elif kind == "error":
                call.may_have_met_an_error |= is_own
            elif kind == "class":
                if is_own:
                    self._note_class(name)
            elif kind == "variable":
                variables |= {name} if is_own else set()
            elif kind == "descriptor":
                # A file that was open before the call. Its buffers may serve later calls.
                if stamp in opened or _is_code(name) or _is_among(name, written):
                    continue
                if is_own or (self._running == 1 and has_slept()):
                    self.held.add(name, stamp)
            elif call.has_imported and kind != "network":
                call.is_suspect = True  # Imports run ldconfig and the like. A repeat will tell.
            elif is_own or (kind != "pipe" and has_slept()):
                self.unseen = self.unseen or _UNSEEN[kind] + ("" if is_own else _BY_A_THREAD)
                self.is_surely_unseen |= is_own
                has_asked |= kind != "unknown"
        if self._has_version:
            call.has_had_a_fault |= has_asked and call.may_have_met_an_error
            self._traces_errors = self._has_asked = self._has_asked or has_asked
        if len(variables) >= len(os.environb) > 1 and variables.issuperset(os.environb):
            variables -= os.environb.keys()
            if not call.has_imported:
                self.unseen = self.unseen or "how a copy of os.environ is used"
        for name in variables - self._ignored:
            if not _CHANGE_NO_VALUE.fullmatch(name):
                self._add_changing(("variable", name))
        call.is_suspect |= self.held.is_unusual(call.files, call.samples)
        self.held.note_unopened(call.given - paths)

    def _note_file(self, path: bytes, stamp: int, call: "WatchedCall[_Value]") -> None:
        if stamp == _native.NOT_A_FILE or path in call.given:
            return
        if not _is_code(path):
            # An import lists the folders that it searches, and runs the user's files.
            is_searched = path.endswith(b"/") and os.fsdecode(path[:-1]) in sys.path_importer_cache
            if not is_searched:
                call.files.setdefault(path, stamp)
        elif stamp and not path.startswith(_NO_DATA) and not _IS_FOR_IMPORTS.search(path):
            self.libraries.add_file(path)  # A library's own data.

    def _absorb_profile(self, profile: Profile, fingerprint: Fingerprint) -> None:
        self.held.uses_linecache |= "linecache" in profile.modules
        for name in profile.settings():
            if name.rpartition(".")[2].encode() not in self._ignored:
                self._add_changing(("setting", name.encode()))
        # A library may call the user's code, by a registry or a patch, where no walk leads.
        for code in profile.users_code.keys() - set(_with_nested(fingerprint.code.read)):
            if code.co_filename == "<string>":  # As dataclasses write.
                continue
            if not self._add_code(_top_level_name(code, profile.users_code[code]).encode()):
                self.libraries.add_file(os.fsencode(code.co_filename), STARTED_AT)

    def _note_class(self, name: bytes) -> None:
        """An object that comes out of a pickle brings code that no walk has read."""
        if name not in self._classes:
            self._classes.add(name)
            is_users = libraries.is_users(name.decode().partition(" ")[0])
            if is_users and not self._add_code(name):
                self.unseen, self.is_surely_unseen = f"all that {name.decode()} uses", True

    def _add_code(self, name: bytes) -> bool:
        """Whether another run could check this function or class."""
        name = name.replace(b"__mp_main__", b"__main__")
        if name and ("code", name) not in self._changing and READERS["code"](name) is not None:
            self._add_changing(("code", name))
        return ("code", name) in self._changing

    def _add_changing(self, subject: Subject) -> None:
        self._changing.setdefault(subject, bool)  # bool() is false, so update() reads it.


class WatchedCall(Generic[_Value]):
    """Call this in place of `make`."""

    def __init__(
        self,
        watcher: Watcher,
        fingerprint: Fingerprint,
        make: Callable[[], _Value],
        arguments: Iterable[object],
        samples: int,
        is_miss: bool,
    ) -> None:
        self.fingerprint, self.make = fingerprint, make
        self.samples, self.is_miss = max(samples, 1), is_miss
        self.given = set(_paths_among(arguments))
        self.files: Files = {}  # Those that this thread opened, and that no argument names.
        self.seconds = 0.0
        self.has_imported = False
        self.has_had_a_fault = False  # The call may have caught that, and returned a stand-in.
        self.may_have_met_an_error = True
        self.is_suspect = False
        """Whether a library may have kept some of `files`, for later calls to use unseen. Then all
        later values depend on them, unless a repeat of the call opens them again."""
        self._watcher = watcher

    def __call__(self) -> _Value:
        return self._watcher.run(self)


def _is_an_error(frame: types.FrameType, outcome: object) -> bool:
    """`outcome` is an exception's (type, value, traceback), or an HTTP response being returned.
    Libraries use both in their ordinary work, so most count only if they reach the user's code."""
    if type(outcome) is tuple:
        is_failure = not issubclass(outcome[0], _END_A_LOOP)
        return is_failure and libraries.is_users_file(frame.f_code.co_filename)
    members = getattr(outcome, "__dict__", {})
    status = members.get("status_code", members.get("status"))
    if not isinstance(status, int) or status < 400:
        return False
    return (
        status >= 500
        or status == 429
        or libraries.is_users_file((frame.f_back or frame).f_code.co_filename)
    )


def _top_level_name(code: types.CodeType, members: dict[str, object]) -> str:
    """Of the function or the class that has this code, or is empty."""
    for name, value in list(members.items()):
        parts = list(vars(value).values()) if isinstance(value, type) else [value]
        functions = (each for part in parts for each in functions_in(part))
        own = (each.__code__ for each in functions if type(each) is types.FunctionType)
        if code in _with_nested(own):
            return f"{members.get('__name__')} {name}"
    return ""


def _with_nested(every: Iterable[object]) -> Iterator[types.CodeType]:
    for code in every:
        if isinstance(code, types.CodeType):
            yield code
            yield from _with_nested(code.co_consts)


def _paths_among(arguments: Iterable[object]) -> Iterator[bytes]:
    for each in arguments:
        if isinstance(each, str | os.PathLike):
            text = os.fspath(each)
            path = text.encode(errors="surrogatepass") if isinstance(text, str) else text
            if len(path) < _LONGEST_PATH and b"\0" not in path:
                yield path


def _is_among(real_path: bytes, written: set[bytes]) -> bool:
    """A temporary file may have lost its name by now."""
    is_gone = bool(written) and not os.path.exists(real_path)
    return is_gone or real_path in map(os.path.realpath, written)


def _is_code(path: bytes) -> bool:
    return path.startswith(_NO_DATA + _LIBRARY_FOLDERS) or path.endswith(_CODE)


def _has_changed(name: str) -> str:
    return f"{name} has changed, and this process may still hold the old one; restart the program"

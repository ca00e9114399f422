"""What each batch was made from, beside the job's identity: files, and values in shared memory."""

import mmap
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from typing import IO, Any, NamedTuple, cast

from ... import _native
from ..._fingerprint import Scope
from ..._fingerprint.effects import Files, files_read, trace_extension
from ..._fingerprint.file_systems import may_change_unseen
from ..._fingerprint.generators import trace_fresh_seeds
from ..._fingerprint.libraries import OURS, is_users_file
from ..source import Source
from .identity import Inputs, NotShared, SharedValues, digest_as_spawned

_MOST_FILES = 4096
_START_PROCESS = {"subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"}
_EVENTS = {"import", "ctypes.dlsym", "mmap.__new__", "exec", *_START_PROCESS}
_FILES_NOT_KNOWN = (
    f"their files were being written, were read by another process, or number over {_MOST_FILES:,}"
)
_DRAWS_ENTROPY = "a sample makes a random generator with no seed, or reads the system's entropy"
_MAPS_MEMORY = (
    "a worker maps a file in tmpfs, which could change unseen; map it in the dataset's __init__, "
    "or make it read-only with `chmod a-w`"
)
_IMPORTS_LATE = (
    "a worker is the first to import one of your modules, so no fingerprint shows what that reads; "
    "import it at the top of the dataset's module"
)
LASTING_REASONS = {_DRAWS_ENTROPY, _MAPS_MEMORY, _IMPORTS_LATE}


class Sources(NamedTuple):
    files: bytes
    """Their paths, with a null before each."""
    stamps: bytes
    """A hash of what those files were like."""
    shared_values: bytes
    as_spawned: bytes
    """The maker's own fingerprint of its job. Empty if it was forked."""

    def what_changed(self, own: SharedValues) -> str | None:
        """For the job that would take the batch."""
        if own.digest() != self.shared_values:
            return "the other job had other values in its dataset's shared memory"
        if _native.key_by_stamps(self.files) != self.stamps:
            return "their files have changed since another job read them"
        return None


class Watching(NamedTuple):
    trace: _native.FileTrace
    shared_values: bytes
    processes: int


class _Unpickler(pickle.Unpickler):
    """Imports outside the trace, as one library's would overrun that."""

    def __init__(
        self, data: mmap.mmap, pause: Callable[[], None], go_on: Callable[[], None]
    ) -> None:
        super().__init__(cast(IO[bytes], data))
        self._pause, self._go_on = pause, go_on

    def find_class(self, module: str, name: str, /) -> Any:
        self._pause()
        found = super().find_class(module, name)
        self._go_on()
        return found


class SourceWatch:
    """Each worker has a copy. A file that was read once may have gone into every later batch. So
    those read as the worker started, or as it opened a handle or filled a memo, count for all."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._start: _native.FileTrace | None = None
        self._has_hook = False
        self._processes = 0  # That the worker has started.
        self._refusal: str | None = None
        self.as_spawned = b""
        self._common: Files | None = {}
        self._told: Files | None = {}
        self.values = SharedValues()
        self._remembered: object = None

    def unpickle(self, data: mmap.mmap) -> Any:
        """A `__setstate__` may read files that the trainer never has."""
        self.begin_start()
        job = _Unpickler(data, self._pause, self.begin_start).load()
        self._pause()
        self.as_spawned = digest_as_spawned(job)
        return job

    def begin_start(self) -> None:
        trace_fresh_seeds()
        if not self._has_hook:
            sys.addaudithook(self._hear)
            _native.clean_pages_on_opening()
            self._has_hook = True
        self._start = _native.FileTrace()

    def end_start(self, source: Source) -> None:
        self._note_start()
        try:
            if self._inputs.has_shared_memory:
                self.values = SharedValues(source.job, Scope.NO_BULK)
        except NotShared:  # The trainer will find the same, and say so.
            self._common = None

    def begin_batch(self) -> Watching:
        trace = _native.FileTrace()
        for each in self._inputs.open_files:
            _native.stamp_of(each)
        return Watching(trace, self.values.digest(), self._processes)

    def end_batch(self, watching: Watching, source: Source) -> Sources | str:
        """Or the reason why no other job may have the batch."""
        trace = watching.trace
        files = files_read(trace.finish_with_gaps(), {})
        found = source.reach.current()
        remembered = found.digest, [each() for each in found.memos]
        if remembered != self._remembered:
            self._add_common(files if self._processes == watching.processes else None)
            self._remembered = remembered
        if trace.seeded_afresh() or (self._inputs.counts_entropy and trace.read_entropy()):
            return _DRAWS_ENTROPY
        if self._refusal:
            return self._refusal
        if trace.has_gaps():
            return "a sample loaded a library or started a process, whose reads cannot be seen"
        if files is None or self._common is None:
            return _FILES_NOT_KNOWN
        if any(self._common.get(path, stamp) != stamp for path, stamp in files.items()):
            return "a file has changed since the worker first read it"
        if watching.shared_values != self.values.digest():
            return "a value in the dataset's shared memory changed as they were made"
        files |= self._common
        listing = b"".join(b"\0" + path for path in files)
        stamps = _native.key_by_stamps(listing, list(files.values()))
        return Sources(listing, stamps, watching.shared_values, self.as_spawned)

    def news(self) -> Files | None:
        """The files that have come to count for all since the last call. None if some are lost."""
        told, self._told = self._told, self._common
        if told is self._common or told is None:
            return {}
        return self._common and {path: n for path, n in self._common.items() if path not in told}

    def _note_start(self) -> None:
        assert self._start is not None
        files = files_read(self._start.finish_with_gaps(), {})
        self._add_common(None if self._processes else files)

    def _pause(self) -> None:
        self._note_start()
        self._start = None

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        """A function may load a library or start a process, and at once read a file with that."""
        if event not in _EVENTS or self._start is None:
            return
        if event in _START_PROCESS:
            self._processes += not _library_is_importing()
        elif event == "mmap.__new__":
            if _is_named_memory(arguments[0]):
                self._refusal = _MAPS_MEMORY
        elif event == "exec":
            if _is_users_module(arguments[0]) and not _library_is_importing():
                self._refusal = _IMPORTS_LATE
        elif event == "ctypes.dlsym":
            _native.FileTrace().finish()
        elif extension := arguments[1]:
            trace_extension(extension)

    def _add_common(self, files: Files | None) -> None:
        if files is None or self._common is None:
            self._common = None
        else:
            common = files | self._common
            self._common = common if len(common) <= _MOST_FILES else None


def _is_named_memory(descriptor: int) -> bool:
    """Memory with no name came with the dataset, and is among its SharedValues."""
    try:
        status = os.fstat(descriptor)
    except OSError:
        return False
    return status.st_nlink > 0 and may_change_unseen(status)


def _is_users_module(code: object) -> bool:
    file = getattr(code, "co_filename", "")
    return file.endswith(".py") and is_users_file(file)


def _library_is_importing() -> bool:
    """Libraries start processes to find their own parts. The search ends at ringfeed's frame, as a
    forked worker's stack goes on into the trainer's."""
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        if frame.f_code.co_name == "<module>":
            return not is_users_file(frame.f_code.co_filename)
        if frame.f_code.co_filename.startswith(OURS):
            break
    return False

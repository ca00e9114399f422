"""What each batch was made from, beside the job's identity: files, and values in shared memory."""

import mmap
import pickle
from collections.abc import Callable
from typing import IO, Any, NamedTuple, cast

from ... import _native
from ..._fingerprint import Scope
from ..._fingerprint.effects import Files, files_read
from ..._fingerprint.generators import trace_fresh_seeds
from ..source import Source
from .identity import Inputs, NotShared, SharedValues

_MOST_FILES = 4096
DRAWS_ENTROPY = "a sample makes a random generator with no seed, or reads the system's entropy"


class Sources(NamedTuple):
    files: bytes
    """Their paths, with a null before each."""
    stamps: bytes
    """A hash of what those files were like."""
    shared_values: bytes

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

    _start: _native.FileTrace

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._common: Files | None = {}
        self.values = SharedValues()
        self._remembered: object = None

    def unpickle(self, data: mmap.mmap) -> Any:
        """A `__setstate__` may read files that the trainer never has."""
        self.begin_start()
        job = _Unpickler(data, self._note_start, self.begin_start).load()
        self._note_start()
        return job

    def begin_start(self) -> None:
        trace_fresh_seeds()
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
        return Watching(trace, self.values.digest())

    def end_batch(self, watching: Watching, source: Source) -> Sources | str:
        """Or the reason why no other job may have the batch."""
        trace = watching.trace
        files = files_read(trace.finish_with_gaps(), {})
        found = source.reach.current()
        remembered = found.digest, [each() for each in found.memos]
        if remembered != self._remembered:
            self._add_common(files)
            self._remembered = remembered
        if trace.seeded_afresh() or (self._inputs.counts_entropy and trace.read_entropy()):
            return DRAWS_ENTROPY
        if trace.has_gaps():
            return "a sample loaded a library or started a process, whose reads cannot be seen"
        if files is None or self._common is None:
            return f"their files were being written, or number over {_MOST_FILES:,}"
        if any(self._common.get(path, stamp) != stamp for path, stamp in files.items()):
            return "a file has changed since the worker first read it"
        if watching.shared_values != self.values.digest():
            return "a value in the dataset's shared memory changed as they were made"
        files |= self._common
        listing = b"".join(b"\0" + path for path in files)
        stamps = _native.key_by_stamps(listing, list(files.values()))
        return Sources(listing, stamps, watching.shared_values)

    def _note_start(self) -> None:
        self._add_common(files_read(self._start.finish_with_gaps(), {}))

    def _add_common(self, files: Files | None) -> None:
        common = None if files is None or self._common is None else files | self._common
        self._common = common if common is not None and len(common) <= _MOST_FILES else None

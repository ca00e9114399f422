"""All that a job's batches depend on, beside their seeds and indices."""

import multiprocessing
import os
from typing import NamedTuple

from ... import _native
from ..._errors import Error
from ..._fingerprint import BY_INDEX, CALLED, Fingerprint, Scope, fingerprint_of, spell
from ..._fingerprint.effects import Files, files_read, reads_entropy
from ..._fingerprint.generators import trace_fresh_seeds
from ..job import Job
from ..options import Options
from ..resume.handover import place_of_process
from ..resume.reach import Reach

_TELL_RANKS_APART = "get_rank", "get_local_rank", "get_world_size", "get_node_local_rank"
_MOST_PARTS = 2000
_MOST_FILES = 4096
DRAWS_ENTROPY = "a sample makes a random generator with no seed, or reads the system's entropy"


class NotShared(Error):
    """The text is the reason, and follows "as"."""


class Identity(NamedTuple):
    digest: bytes
    parts: dict[str, str]
    """Short digests by place, to say what differs between two jobs."""
    files: tuple[bytes, ...]
    """Those that the dataset has open."""
    counts_entropy: bool


def identity_of(job: Job, options: Options, batching: object) -> Identity:
    """Of the job as its workers are about to get it. Raises NotShared."""
    roots = {
        "dataset": (job.dataset, BY_INDEX),
        "collate_fn": (job.collate_fn, CALLED),
        "worker_init_fn": (job.worker_init_fn, CALLED),
    }
    found = fingerprint_of(roots, Scope.FULL)
    _require_known(found)
    if job.has_own_array_reducer():
        raise NotShared("the program has its own way to pickle arrays between processes")
    asks_rank = not found.code.names.isdisjoint(_TELL_RANKS_APART)
    traits = {
        "the kind of loader": (options.title, _native.version),
        "batch_size": batching,
        "the start method": (options.context or multiprocessing).get_start_method(),
        # Files in two containers' images can have the same path, size and times.
        "the mounted file systems": os.readlink("/proc/self/ns/mnt"),
        "the process's rank": place_of_process() if asks_rank else None,
    }
    parts = {name: repr(each).encode() for name, each in traits.items()}
    digest = _native.hash_of(b"\0".join([found.digest, *parts.values()]))
    parts |= {
        spell(place): found.parts[place] for place in sorted(found.parts, key=len)[:_MOST_PARTS]
    }
    short = {name: _native.hash_of(each)[:6].hex() for name, each in parts.items()}
    _native.FileTrace().finish()  # Hooks the libraries, which each worker would do otherwise.
    return Identity(digest, short, tuple(found.files), reads_entropy(found))


def _require_known(found: Fingerprint) -> None:
    for places, what in (
        (found.unknown, "cannot be looked into"),
        (found.clients, "talks to a server, by settings that cannot be compared"),
        (found.shared_memory, "can be changed by another process at any time"),
    ):
        if places:
            raise NotShared(f"{spell(min(places))[:200]} {what}")


class FileWatch:
    """In a worker, notes the files that each batch was made from.

    A file that was read once may have gone into every later batch. So those that were read as the
    worker started, or while it opened a handle or filled a memo, count for all its batches.
    """

    def __init__(self, open_files: tuple[bytes, ...], counts_entropy: bool) -> None:
        trace_fresh_seeds()
        self._start = _native.FileTrace()
        self._open_files = open_files
        self._counts_entropy = counts_entropy
        self._common: Files | None = {}
        self._remembered: object = None

    def end_start(self) -> None:
        self._add_common(files_read(self._start.finish_with_gaps(), {}))

    def begin_batch(self) -> _native.FileTrace:
        trace = _native.FileTrace()
        for each in self._open_files:
            _native.stamp_of(each)
        return trace

    def end_batch(self, trace: _native.FileTrace, reach: Reach) -> Files | str:
        """The files, or the reason why another job must not have the batch."""
        files = files_read(trace.finish_with_gaps(), {})
        found = reach.current()
        remembered = found.digest, [each() for each in found.memos]
        if remembered != self._remembered:
            self._add_common(files)
            self._remembered = remembered
        if trace.seeded_afresh() or (self._counts_entropy and trace.read_entropy()):
            return DRAWS_ENTROPY
        if trace.has_gaps():
            return "a sample loaded a library or started a process, whose reads cannot be seen"
        if files is None or self._common is None:
            return f"its files were being written, or number over {_MOST_FILES:,}"
        if any(self._common.get(path, stamp) != stamp for path, stamp in files.items()):
            return "a file has changed since the worker first read it"
        return self._common | files

    def _add_common(self, files: Files | None) -> None:
        common = None if files is None or self._common is None else files | self._common
        self._common = common if common is not None and len(common) <= _MOST_FILES else None

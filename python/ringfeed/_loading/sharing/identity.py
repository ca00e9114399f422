"""All that a job's batches depend on, beside their seeds and indices."""

import contextlib
import fcntl
import multiprocessing
import operator
import os
from pathlib import Path
from typing import NamedTuple

from ... import _native
from ..._descriptors import path_of
from ..._fingerprint import (
    BY_INDEX,
    CALLED,
    WHOLE,
    Fingerprint,
    Reads,
    Scope,
    fingerprint_of,
    spell,
)
from ..._fingerprint.effects import reads_entropy
from ..job import Job
from ..options import Options
from ..resume.handover import place_of_process

_TELL_RANKS_APART = "get_rank", "get_local_rank", "get_world_size", "get_node_local_rank"
_READ_DESCRIPTORS = {"pread", "preadv", "lseek", "fdopen", "sendfile", "posix:read", "os:read"}
_VERSION_OF_FILE = operator.attrgetter("st_dev", "st_ino", "st_size", "st_ctime_ns")
_MOST_PARTS = 2000
_MOST_SHARED_VALUES = 64


class NotShared(Exception):
    """The text is the reason, and follows "as"."""


class Inputs(NamedTuple):
    """What may change after the fingerprint was taken."""

    open_files: tuple[bytes, ...]
    counts_entropy: bool
    has_shared_memory: bool
    """Spawning a worker moves the dataset's tensors there."""


class Identity(NamedTuple):
    digest: bytes
    parts: dict[str, str]
    """Short digests by place, to say what differs between two jobs."""
    inputs: Inputs


def identity_of(job: Job, options: Options, batching: object) -> Identity:
    """Of the job as its workers are about to get it. Raises NotShared."""
    method = (options.context or multiprocessing).get_start_method()
    is_forked = method == "fork"
    found, of_memos = _walk_all(job, is_forked)
    for places, what in (
        (found.unknown + of_memos.unknown, "cannot be looked into"),
        (found.clients, "talks to a server, by settings that cannot be compared"),
    ):
        if places:
            raise NotShared(f"{spell(min(places))[:200]} {what}")
    _require_small(found)
    descriptors = _open_files() if is_forked and found.code.names & _READ_DESCRIPTORS else {}
    if job.has_own_array_reducer():
        raise NotShared("the program has its own way to pickle arrays between processes")
    asks_rank = not found.code.names.isdisjoint(_TELL_RANKS_APART)
    traits = {
        "the kind of loader": (options.title, _native.version),
        "batch_size": batching,
        "the start method": method,
        # Files in two containers' images can have the same path, size and times.
        "the mounted file systems": os.readlink("/proc/self/ns/mnt"),
        "the results in an lru_cache": of_memos.digest,
        "its open files": [(each, _VERSION_OF_FILE(os.fstat(each))) for each in descriptors],
        "PYTHONHASHSEED": hash("any text") if "hash" in found.code.names else None,
        "the process's rank": place_of_process() if asks_rank else None,
    }
    parts = {name: repr(each).encode() for name, each in traits.items()}
    digest = _native.hash_of(b"\0".join([found.digest, *parts.values()]))
    parts |= {
        spell(place): found.parts[place] for place in sorted(found.parts, key=len)[:_MOST_PARTS]
    }
    short = {name: _native.hash_of(each)[:6].hex() for name, each in parts.items()}
    _native.FileTrace().finish()  # Hooks the libraries, which each worker would do otherwise.
    files = *found.files, *descriptors.values()
    inputs = Inputs(files, reads_entropy(found), bool(found.shared_memory) or not is_forked)
    return Identity(digest, short, inputs)


def digest_as_spawned(job: Job) -> bytes:
    """A spawned worker imports the user's modules again, and their globals may come out otherwise
    than the trainer's."""
    return _native.hash_of(b"".join(each.digest for each in _walk_all(job, is_forked=False)))


def _walk_all(job: Job, is_forked: bool) -> tuple[Fingerprint, Fingerprint]:
    """The job's fingerprint, and that of the memos which that leaves out."""
    found = _walk(job, Scope.FULL)
    if not is_forked and "__setstate__" in found.code.names:  # It may read any attribute.
        found = _walk(job, Scope.FULL, WHOLE)
    memos = {
        f"{spell(place)} (memo {nth})": (entries(), WHOLE)
        for nth, (place, entries) in enumerate(found.large_memos)
    }
    return found, fingerprint_of(memos, Scope.NO_SETTINGS)


def _walk(job: Job, scope: Scope, reads: Reads = BY_INDEX) -> Fingerprint:
    roots = {
        "dataset": (job.dataset, reads),
        "collate_fn": (job.collate_fn, CALLED),
        "worker_init_fn": (job.worker_init_fn, CALLED),
    }
    found = fingerprint_of(roots, scope, ("torch.initial_seed()",))  # A worker has another.
    # Code that gets the dataset from its worker, as a worker_init_fn does, may read any attribute.
    is_partial = reads != WHOLE and found.code.names >= {"get_worker_info", "dataset"}
    return _walk(job, scope, WHOLE) if is_partial else found


def _require_small(found: Fingerprint) -> None:
    for nth, (place, digest) in enumerate(found.shared_memory):
        if digest is None or nth == _MOST_SHARED_VALUES:
            raise NotShared(
                f"{spell(place)[:200]} is in shared memory, where it can change at any time, "
                "and is too large to check for each batch"
            )


def _open_files() -> dict[int, bytes]:
    """Those that can be read, by descriptor. A fingerprint sees only the number of such a file."""
    paths, maps = {}, Path("/proc/self/maps").read_bytes()
    for number in sorted(map(int, os.listdir("/proc/self/fd"))):
        with contextlib.suppress(OSError):
            path = os.readlink(link := os.fsencode(path_of(number)))
            access = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE
            # A file that is mapped, and has no name, is some library's shared memory.
            is_data = os.path.isfile(path if access == os.O_RDWR and path in maps else link)
            if is_data and access != os.O_WRONLY and number > 2 and not _is_ours(path):
                paths[number] = path
    return paths


def _is_ours(path: bytes) -> bool:
    return os.path.basename(path).startswith((b"memfd:", b"ringfeed.", b"ringfeed-"))


class SharedValues:
    """What the dataset has in shared memory, like an epoch's number for persistent workers."""

    def __init__(self, job: Job | None = None, scope: Scope = Scope.FULL) -> None:
        """Raises NotShared."""
        found = Fingerprint() if job is None else _walk(job, scope)
        _require_small(found)
        self._digests = [digest for _, digest in found.shared_memory if digest]

    def digest(self) -> bytes:
        return b"".join(each() for each in self._digests)

"""What a call does beside giving its value: its draws, and the files that it reads."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Iterable

from .. import _native
from .._foreign import in_cpython, in_numpy
from . import generators, libraries
from .fingerprint import Fingerprint, Place
from .generators import Generator

Files = dict[bytes, int]  # The stamp that each file had before it was read, by path.
_States = list[tuple[Place, object]]

_NO_DATA = tuple(map(os.fsencode, ("/proc/", "/sys/", "/dev/fd/", *libraries.FOLDERS)))
_LONGEST_PATH = 1000
_IDLE_SECONDS = 0.1
# Libraries read entropy for much else, such as TLS, so a read counts only if the code names these.
_READ_ENTROPY = {"SystemRandom", "urandom", "uuid4", "secrets"}
OPENCV_DRAWS = {"cv2:randn", "cv2:randu", "cv2:randShuffle"}
OPENCV_SEED = "cv2:setRNGSeed"
_SEEDERS = ":seed", ":manual_seed", ":manual_seed_all", ":seed_everything", ":set_seed"
_HIDE_DRAWS = {
    "torch:fork_rng": "torch",
    "torch:set_rng_state": "torch",
    "numpy:set_state": "numpy.random",
    "random:setstate": "random",
}


class DrawDetector:
    """Detects random draws, for all the calls that are made under one fingerprint."""

    def __init__(self, fingerprint: Fingerprint, ignored: tuple[str, ...]) -> None:
        self.sees_files = "files" not in ignored
        self.memos = fingerprint.memos
        self._ignored = ignored
        self._own = fingerprint.generators
        names = fingerprint.code.names
        self.counts_entropy = reads_entropy(fingerprint)
        self._seeds = any(each.endswith(_SEEDERS) for each in names)
        self._left: dict[Place, object] = {}  # Each generator's state after the last draw.
        unseen = {"cv2"} if names & {*OPENCV_DRAWS, OPENCV_SEED} else set()
        if not self._seeds:  # Code that restores a state without seeding hides its draws.
            unseen |= {_HIDE_DRAWS[each] for each in names & _HIDE_DRAWS.keys()}
        if (self.counts_entropy or "Random" in names) and not _is_entropy_traced():
            unseen.add("entropy")
        self._unseen = fingerprint.cursors + [(each,) for each in sorted(unseen - set(ignored))]

    def renewed(self, fingerprint: Fingerprint) -> "DrawDetector":
        detector = DrawDetector(fingerprint, self._ignored)
        detector._left = self._left
        return detector

    def generators(self) -> list[tuple[Place, Generator]]:
        every: list[tuple[Place, Generator]] = [(("random",), in_cpython.global_generator())]
        every.append((("numpy.random",), in_numpy.global_generator()))
        if torch := sys.modules.get("torch"):
            every.append((("torch",), torch.default_generator))
            if torch.cuda.is_initialized():
                every += [(("torch",), each) for each in torch.cuda.default_generators]
        return [each for each in every if each[0][0] not in self._ignored] + self._own

    def state_mark(self) -> _States:
        mark = generators.marker.get()
        return [(place, mark(each)) for place, each in self.generators()]

    def draws_since(self, before: _States, is_fresh: bool = False) -> list[Place]:
        drawn = self._unseen + [("entropy",)] * (is_fresh and "entropy" not in self._ignored)
        now = self.state_mark()
        if len(now) != len(before):  # The call has imported torch, or started CUDA.
            return [*drawn, ("torch",)]
        for (place, then), (_, state) in zip(before, now, strict=True):
            # A call that seeds a generator may leave it just as the last such call did.
            if state != then or (self._seeds and state == self._left.get(place)):
                self._left[place] = state
                drawn.append(place)
        return drawn

    def does_another_thread_draw(self) -> bool:
        if threading.active_count() == 1:
            return False
        before = self.state_mark()
        time.sleep(_IDLE_SECONDS)
        return self.state_mark() != before


class CallTrace:
    """Records the effects of one call, from now until finish()."""

    def __init__(self, detector: DrawDetector, arguments: Iterable[object]) -> None:
        self.draws: list[Place] = []
        self.files: Files | None = {}  # None if the files are not known, or were changing.
        self.has_filled_a_memo = False  # Later calls then depend on these files without a read.
        self._detector = detector
        self._given = _files_among(arguments) if detector.sees_files else {}
        self._memos = [each() for each in detector.memos]
        generators.trace_fresh_seeds()
        self._generators = detector.state_mark()
        self._trace = _native.FileTrace()

    def finish(self) -> None:
        detector, records = self._detector, self._trace.finish()
        is_fresh = self._trace.seeded_afresh() or (
            detector.counts_entropy and self._trace.read_entropy()
        )
        self.draws = detector.draws_since(self._generators, is_fresh)
        self.has_filled_a_memo = [each() for each in detector.memos] != self._memos
        if detector.sees_files:
            self.files = files_read(records, self._given)


def _files_among(arguments: Iterable[object]) -> Files:
    """Arguments that name files. Code that bypasses the C library may open those unseen."""
    files = {}
    for each in arguments:
        if isinstance(each, str | os.PathLike) and len(text := os.fspath(each)) < _LONGEST_PATH:
            path = text.encode(errors="surrogatepass") if isinstance(text, str) else text
            if b"\0" not in path and (stamp := _native.stamp_of(path)) > _native.NOT_A_FILE:
                files[path] = stamp
    return files


def reads_entropy(fingerprint: Fingerprint) -> bool:
    return bool(fingerprint.code.names & _READ_ENTROPY)


@functools.cache
def _is_entropy_traced() -> bool:
    """False where Python reads /dev/urandom, as it does if getrandom() is forbidden."""
    trace = _native.FileTrace()
    os.urandom(1)
    trace.finish()
    return trace.read_entropy()


def trace_extension(path: str) -> None:
    """Loads a module that is about to be imported, so that open traces see its first reads."""
    with contextlib.suppress(OSError):
        ctypes.CDLL(path, sys.getdlopenflags())
    _native.FileTrace().finish()


def files_read(records: list[tuple[bytes, int, bool]] | None, given: Files) -> Files | None:
    """From a FileTrace's records. None if the files are not known, or were changing."""
    if records is None:
        return None
    written = {path for path, _, is_written in records if is_written}
    files = {path: stamp for path, stamp in given.items() if path not in written}
    for path, stamp, is_written in records:
        if is_written or _is_code(path):
            continue
        if path in written:
            if os.path.isfile(path):  # A file that is gone was temporary.
                return None
        elif files.setdefault(path, stamp) != stamp:
            return None
    return None if _native.TOO_FRESH in files.values() else files


def _is_code(path: bytes) -> bool:
    return path.startswith(_NO_DATA) or path.endswith((b".pyc", b".so", b"__pycache__/"))

"""What a tray holds. python/native/tray.cpp has its memory.

The first value under a name stays, so of two workers that put a claim, just one has it. A claim is
never taken back: if its worker dies or stalls, the jobs try for the claim of the next number. The
label comes last, and names the claim whose batch is whole.
"""

import itertools
import math
import os
import resource
import time
import weakref
from typing import NamedTuple

from ... import _native
from ..._values import exact, pickling, tagged
from .directory import Holder
from .sources import Sources

_POLICY = pickling.Policy(passes_descriptors=False)
_RESTORER = tagged.Restorer(allow_pickle=True)
_MISSING = object()
_MOST_IDLE_SECONDS = 30.0
_MOST_TRIED = 16


class _Reducer(tagged.Reducer):
    """A batch comes out of a tray just as it would out of a lane."""

    def reduce_whole(self, value: object) -> tagged.Reduced:
        return _native.Tag.EXACT, exact.reduce(value, None, _POLICY)


_REDUCER = _Reducer()


class Claim(NamedTuple):
    job: str
    ticket: int
    pid: int


class Label(NamedTuple):
    claim: int
    job: str
    seconds: float
    sources: Sources


class Tray(_native.Tray):
    def __init__(self, handle: str = "") -> None:
        super().__init__(handle)
        self.last_used = 0.0
        _open.add(weakref.ref(self, _open.discard))  # A WeakSet's Python would swallow a Ctrl-C.

    @property
    def handle(self) -> str:
        return f"{Holder(os.getpid(), self.fileno()).path}@{self.inode()}"

    def begin(self, key: bytes) -> bool:
        """Takes a lease on an empty tray. False if another job was quicker."""
        return self.lease() and self.put(b"key", key, _REDUCER)

    def lease_for(self, key: bytes) -> bool:
        """False if the tray has gone to another batch."""
        if self.lease() and self.get(b"key", _RESTORER, None) == key:
            return True
        self.end_lease()
        return False

    def try_to_claim(self, number: int, claim: Claim) -> bool:
        return self.label() is None and self.put(b"claim %d" % number, tuple(claim), _REDUCER)

    def claim(self, number: int) -> Claim | None:
        fields = self.get(b"claim %d" % number, _RESTORER, None)
        return fields and Claim(*fields)

    def give_up(self, number: int, reason: str) -> None:
        self.put(b"given up %d" % number, reason, _REDUCER)

    def why_given_up(self, number: int) -> str | None:
        reason: str | None = self.get(b"given up %d" % number, _RESTORER, None)
        return reason

    def fill(self, label: Label, batch: object) -> bool:
        is_stored = self.put(b"batch %d" % label.claim, batch, _REDUCER)
        return is_stored and self.put(b"label", (*label[:-1], *label.sources), _REDUCER)

    def label(self) -> Label | None:
        fields = self.get(b"label", _RESTORER, None)
        return fields and Label(fields[0], fields[1], fields[2], Sources(*fields[3:]))

    def batch(self, label: Label) -> object:
        batch = self.get(b"batch %d" % label.claim, _RESTORER, _MISSING)
        if batch is _MISSING:
            raise LookupError("its tray has been emptied")
        return batch

    def try_to_note_reads(self, number: int, pickled: bytes) -> bool:
        return self.put(b"reads %d" % number, pickled, _REDUCER)

    def reads(self, number: int) -> bytes | None:
        pickled: bytes | None = self.get(b"reads %d" % number, _RESTORER, None)
        return pickled

    def note_comparison(self, job: str, is_equal: bool) -> None:
        self.put(f"compared by {job}".encode(), is_equal, _REDUCER)

    def comparison(self, job: str) -> bool | None:
        is_equal: bool | None = self.get(f"compared by {job}".encode(), _RESTORER, None)
        return is_equal


def room_for_trays() -> float:
    """The part of this process's allowance that is free. A tray takes up to two descriptors, and
    the program has other uses for those."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1 - len(_open) / (descriptors / 6 if descriptors > 0 else math.inf)


def handle_at(holder: Holder) -> str | None:
    if not holder.has_memory_file("ringfeed"):
        return None
    return f"{holder.path}@{os.stat(holder.path).st_ino}"


class Rack:
    """Idle trays, whoever made them. They stay mapped, as the same ones come round again."""

    def __init__(self) -> None:
        self._trays: dict[int, Tray] = {}  # By inode. The longest idle is first.

    def take(self, handle: str) -> Tray:
        return self._trays.pop(int(handle.rpartition("@")[2]), None) or Tray(handle)

    def take_for(self, key: bytes) -> Tray:
        """A leased tray that has only its key."""
        for inode in list(itertools.islice(self._trays, _MOST_TRIED)):
            tray = self._trays.pop(inode)
            if tray.try_to_empty(frees_pages=False) and tray.begin(key):
                return tray
            tray.end_lease()
            self._trays[inode] = tray
        tray = Tray()
        tray.begin(key)
        return tray

    def put(self, tray: Tray) -> None:
        tray.end_lease()
        tray.last_used = time.monotonic()
        self._trays[tray.inode()] = tray

    def trim(self, most: int) -> None:
        too_old = time.monotonic() - _MOST_IDLE_SECONDS
        for inode, each in list(self._trays.items()):
            if len(self._trays) > most or each.last_used < too_old:
                each.try_to_empty(frees_pages=True)  # Other jobs may have it in their racks.
                del self._trays[inode]


_open: set[weakref.ref[Tray]] = set()


def _close_in_child() -> None:
    """Or a worker would hold its trainer's trays for all its life."""
    for each in list(_open):
        if tray := each():
            tray.close()
    _open.clear()


os.register_at_fork(after_in_child=_close_in_child)

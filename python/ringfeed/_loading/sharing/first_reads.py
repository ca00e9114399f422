"""The files that a job's workers have read once, and go by from then on. If one of those has
changed since, another job's batch may be of newer data than this job's own would be."""

import pickle

from ... import _native
from ..._fingerprint.effects import Files
from .sources import Sources
from .trays import Tray

_READ_IN_TWO_VERSIONS = -1


class FirstReads:
    """A list in a tray of its own, which the workers add to and their trainer reads."""

    def __init__(self, handle: str = "") -> None:
        self.tray = Tray(handle)
        self.tray.lease()
        self._next = 0
        self._stamps: Files = {}

    def add(self, files: Files | None) -> None:
        """None stands for files that are not known."""
        pickled, tray = pickle.dumps(files), self.tray
        while not tray.try_to_note_reads(self._next, pickled) and tray.reads(self._next):
            self._next += 1

    def agree_with(self, sources: Sources) -> bool:
        """For a batch whose files are still as its maker found them."""
        stamps = self._stamps
        while pickled := self.tray.reads(self._next):
            if (files := pickle.loads(pickled)) is None:
                return False
            for path, stamp in files.items():
                if stamps.setdefault(path, stamp) != stamp:
                    stamps[path] = _READ_IN_TWO_VERSIONS
            self._next += 1
        both = stamps.keys() & sources.files.split(b"\0")
        return all(_native.stamp_of(path) == stamps[path] for path in both)

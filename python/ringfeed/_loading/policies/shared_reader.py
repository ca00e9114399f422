"""A worker's end of a shared board: it claims a batch, makes it, and leaves it in the tray."""

import contextlib
import os
import pickle
import time
from typing import NamedTuple

from ..._caching.value_table import are_equal
from ..._errors import Error
from ..accounts.stages import Row
from ..resume.position import StateNote
from ..sharing.first_reads import FirstReads
from ..sharing.sources import Sources, SourceWatch, Watching
from ..sharing.trays import Claim, Label, Tray
from ..source import Source
from ..workers.protocol import Request
from .board import BoardReader

COMPARE = -1
"""In place of a claim's number: make the batch, and see whether it equals the one in the tray."""


class Order(NamedTuple):
    handle: str
    key: bytes
    claim: int
    was_trusted: bool
    """Whether the batch to compare with is from a job that has passed a comparison."""


_NO_ORDER = Order("", b"", 0, False)


class _Work(NamedTuple):
    tray: Tray | None
    order: Order
    watching: Watching
    start: float


class SharedReader(BoardReader):
    """The worker's end."""

    def __init__(
        self, job: str, watch: SourceWatch, first_reads: str, board: int, row: Row
    ) -> None:
        super().__init__(board, row)
        self._job = job
        self._watch = watch
        self._first_reads: FirstReads | None = None
        with contextlib.suppress(Error):  # Then it cannot open other trays either.
            self._first_reads = FirstReads(first_reads)
        watch.begin_start()
        self._works: list[tuple[Request, _Work]] = []

    def begin(self, source: Source, request: Request) -> StateNote:
        try:
            return super().begin(source, request)
        finally:
            self._watch.end_start(source)
            self._tell_first_reads()

    def fetch(self, source: Source, request: Request) -> object:
        while self._works[0][0] is not request:  # Its epoch could not begin, so it failed unseen.
            del self._works[0]
        tray, (_, _, claim, was_trusted), watching, start = self._works.pop(0)[1]
        try:
            try:
                batch = super().fetch(source, request)
            finally:
                sources = self._watch.end_batch(watching, source)
                self._tell_first_reads()
            if tray is not None and claim == COMPARE:
                self._compare(tray, batch, watching, was_trusted)
            elif tray is not None:
                self._fill(tray, claim, batch, sources, time.monotonic() - start)
            return batch
        finally:
            if tray is not None:
                self._put_away(tray, claim)

    def _tell_first_reads(self) -> None:
        if self._first_reads and (files := self._watch.news()) != {}:
            self._first_reads.add(files)

    def _open(self, ticket: int, packed: bytes) -> Request | None:
        inner, fields = pickle.loads(packed)
        tray, order = None, fields and Order(*fields)
        if order:
            with contextlib.suppress(Error):  # Then the batch is simply made.
                leased = Tray(order.handle)
                if not leased.lease_for(order.key):
                    return None  # The trainer's lease has ended, so it has the batch.
                claim = Claim(self._job, ticket, os.getpid())
                if order.claim != COMPARE and not leased.try_to_claim(order.claim, claim):
                    return None
                tray = leased
        request = super()._open(ticket, inner)
        assert request is not None
        work = _Work(tray, order or _NO_ORDER, self._watch.begin_batch(), time.monotonic())
        self._works.append((request, work))
        return request

    def _fill(
        self, tray: Tray, claim: int, batch: object, sources: Sources | str, took: float
    ) -> None:
        try:
            if isinstance(sources, str):
                return tray.give_up(claim, sources)
            tray.fill(Label(claim, self._job, took, sources), batch)
        except Exception as error:
            with contextlib.suppress(Error):
                tray.give_up(claim, f"they cannot be stored ({str(error)[:200]})")

    def _compare(self, tray: Tray, batch: object, watching: Watching, was_trusted: bool) -> None:
        """Batches that cannot be compared count as different."""
        is_equal = False
        with contextlib.suppress(Exception):
            label = tray.label()
            assert label is not None
            sources = label.sources
            if watching.shared_values != sources.shared_values or sources.what_changed(
                self._watch.values
            ):
                return  # Since the trainer looked, so the two batches may rightly differ.
            # A worker that is added later sees newer shared values, which is no cause to raise.
            is_alike = was_trusted or sources.as_spawned == self._watch.as_spawned
            is_equal = is_alike and bool(are_equal(tray.batch(label), batch))
        with contextlib.suppress(Error):
            tray.note_comparison(self._job, is_equal)

    def _put_away(self, tray: Tray, claim: int) -> None:
        with contextlib.suppress(Error):
            if claim != COMPARE and tray.label() is None:
                tray.give_up(claim, "making them raised an error")
        tray.close()

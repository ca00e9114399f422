"""The board of a loader that shares. A task that has a tray is posted with an Order.

Every job that wants a batch posts it, and the first worker to take it up claims it. The others drop
it and go on to the next, so the jobs that are in step divide the work between them. The trainer
watches the tray, and takes whichever comes: its own worker's reply, or another job's batch.
"""

import itertools
import pickle
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..._errors import BadValue, is_interruption
from ..._processes.machine import text_of
from ..accounts.ledger import Ledger
from ..sharing.first_reads import FirstReads
from ..sharing.identity import SharedValues
from ..sharing.member import Lease, Member
from ..sharing.membership import Membership
from ..sharing.sources import LASTING_REASONS, Sources
from ..sharing.trays import Claim, Label
from ..workers.protocol import BATCH, Task
from .board import Board, pack
from .shared_reader import COMPARE, Order

_MAKE_ALONE = -2  # As an order: the worker is not told of the tray.
_SWEEP_SECONDS = 0.1
_SHORTEST_PAUSE = 0.0002
# A live worker of another job gets max(least, factor * the usual time of a batch), and twice as
# long with each further claim.
_LEAST_PATIENCE, _PATIENCE_FACTOR, _FIRST_PATIENCE = 0.5, 3, 2.0
_ENDED, _STOPPED = ("", "Z", "X"), ("T", "t")  # States of a process.
_MOST_GIVEN_UP = 2
_BETWEEN_COMPARISONS = 256
_READ_EARLIER = "their files may have changed since this job's workers read them"
_DIFFERS = (
    "a batch of another job's differs from this job's own, or may, though the two have the same "
    "fingerprint; the samples depend on something else, like the time, a library's settings or "
    "what a spawned worker reads as it imports"
)


@dataclass
class _Parcel:
    lease: Lease
    order: int = 0
    """The number of the claim that a worker is to try for, or COMPARE or _MAKE_ALONE."""
    latest: int = -1
    """The number of the last claim that has been seen."""
    seen_at: float = 0
    """When that claim was first seen."""
    worker_state: str = "R"
    """Of the worker that has that claim, as of the last sweep."""
    is_with_own_worker: bool = False
    label: Label | None = None
    """Once the batch is there, and its files are as they were."""
    was_trusted: bool = False

    def latest_claim(self) -> Claim | None:
        while self.lease.tray.claim(self.latest + 1):
            self.seen_at, self.worker_state = time.monotonic(), "R"
            self.latest += 1
        return self.lease.tray.claim(self.latest)


class SharedBoard(Board):
    def __init__(
        self,
        ledger: Ledger,
        sizes: Callable[[], tuple[int, int]],
        membership: Membership,
        member: Member,
        timeout: float,
    ) -> None:
        super().__init__(ledger, sizes)
        self._membership = membership
        self._member = member
        self._job = member.job
        self._most_patience = timeout / 2 if timeout else float("inf")
        self._parcels: dict[int, _Parcel] = {}  # By ticket.
        self._seconds: dict[str, float] = {}  # That a batch takes each job.
        self._sweep_due = 0.0
        self.shared_values = SharedValues()
        self.first_reads = FirstReads()

    def pause_for(self, task: Task) -> float:
        """Nothing wakes a trainer for a tray, so it looks a few times in the making of a batch.
        To be late costs nothing while the workers have other tasks."""
        parcel = self._parcels.get(task.ticket)
        if parcel is None or parcel.order < 0 or parcel.is_with_own_worker:
            return _SWEEP_SECONDS
        looks = 4 if len(self.unanswered) > 3 else 16
        return max(min(self._seconds.values(), default=_SWEEP_SECONDS) / looks, _SHORTEST_PAUSE)

    def send(self, task: Task) -> None:
        super().send(task)
        self._member.note_asked(task.key)

    def attend(self, due: Sequence[Task]) -> bool:
        """Answers those of `due` whose batches are in trays, and orders what no one is making.
        Returns whether the first of them is with another job."""
        self._member.keep_up()
        for ticket in self._parcels.keys() - self.unanswered.keys():
            self._finish(self._parcels.pop(ticket))
        if (now := time.monotonic()) >= self._sweep_due:
            self._sweep_due = now + _SWEEP_SECONDS
            self._membership.note_companions()
            for ticket, parcel in list(self._parcels.items()):
                if (claim := parcel.latest_claim()) and not parcel.label:
                    parcel.worker_state = _state_of(claim.pid)
                self._look_at(ticket, parcel, is_awaited=False)
        are_elsewhere = [self._try_to_take(task, task is due[0]) for task in due]
        self.flush()
        return are_elsewhere[0]

    def close(self) -> None:
        super().close()
        self.first_reads.tray.close()
        while self._parcels:
            self._member.end_lease(self._parcels.popitem()[1].lease)

    def _request_for(self, task: Task) -> bytes:
        parcel = self._parcels.get(task.ticket)
        if parcel is None or parcel.order == _MAKE_ALONE:
            return pickle.dumps((pack(task), None))
        if parcel.order != COMPARE and (parcel.label or parcel.latest >= parcel.order):
            return b""
        order = Order(parcel.lease.tray.handle, parcel.lease.key, parcel.order, parcel.was_trusted)
        return pickle.dumps((pack(task), tuple(order)))

    def _post(self, task: Task, request: bytes) -> None:
        member = self._member
        self.unanswered[task.ticket] = task
        if task.ticket not in self._parcels and (lease := member.lease(request, task.key)):
            parcel = self._parcels[task.ticket] = _Parcel(lease)
            parcel.latest_claim()
        super()._post(task, self._request_for(task))

    def _try_to_take(self, task: Task, is_awaited: bool) -> bool:
        parcel = self._parcels.get(task.ticket)
        if parcel is None or task.outcome is not None:
            return False
        is_elsewhere = self._look_at(task.ticket, parcel, is_awaited)
        label, member = parcel.label, self._member
        if label is None or parcel.order < 0 or label.job not in member.circle:
            return is_elsewhere
        is_others = label.job != member.job
        if is_others and member.status.taken >= member.compared_at + _BETWEEN_COMPARISONS - 1:
            parcel.was_trusted = True
            self._order(parcel, COMPARE)
            member.compared_at = member.status.taken
            return False
        try:
            task.answer(BATCH, None, parcel.lease.tray.batch(label))
        except Exception as error:
            if is_interruption(error):
                raise
            self._make_alone(parcel, f"another job's could not be read ({type(error).__name__})")
            return False
        del self.unanswered[task.ticket]
        self._ledger.shared_batches += is_others
        self._membership.taken += is_others
        member.status = member.status._replace(taken=member.status.taken + is_others)
        return False

    def _look_at(self, ticket: int, parcel: _Parcel, is_awaited: bool) -> bool:
        """Returns whether a worker of another job is making the batch."""
        tray, member = parcel.lease.tray, self._member
        if parcel.order < 0:
            return False
        if not member.is_open or member.job != self._job:  # The loader has newer workers.
            self._order(parcel, _MAKE_ALONE)
            return False
        claim = parcel.latest_claim()
        is_own = claim is not None and (claim.job, claim.ticket) == (member.job, ticket)
        parcel.is_with_own_worker = is_own and parcel.worker_state not in _ENDED
        if claim is None or parcel.is_with_own_worker:
            return False  # A worker of this job's will take it up, or will reply.
        if label := parcel.label or tray.label():
            self._judge(parcel, label)
        elif parcel.order > parcel.latest:
            pass
        elif tray.why_given_up(parcel.latest) is not None:
            reasons = list(filter(None, map(tray.why_given_up, range(parcel.latest + 1))))
            if len(reasons) >= _MOST_GIVEN_UP:
                self._make_alone(parcel, reasons[-1])
            else:
                self._order(parcel, parcel.latest + 1)
        elif parcel.worker_state in _ENDED + _STOPPED or (is_awaited and self._is_late(parcel)):
            self._order(parcel, parcel.latest + 1)
        else:
            return True
        return False

    def _judge(self, parcel: _Parcel, label: Label) -> None:
        """A job takes batches only from those in its circle. A comparison brings one into that."""
        member = self._member
        if parcel.label is None and (change := self._what_changed(label.sources)):
            return self._make_alone(parcel, change)
        parcel.label = label
        if label.job in member.strangers:
            self._make_alone(parcel, "they are a job's whose batches differ from this one's")
        elif label.job not in member.circle and not self._is_comparing():
            self._order(parcel, COMPARE)

    def _what_changed(self, sources: Sources) -> str | None:
        if change := sources.what_changed(self.shared_values):
            return change
        return None if self.first_reads.agree_with(sources) else _READ_EARLIER

    def _is_comparing(self) -> bool:
        return any(each.order == COMPARE for each in self._parcels.values())

    def _is_late(self, parcel: _Parcel) -> bool:
        usual = min(self._seconds.values(), default=_FIRST_PATIENCE / _PATIENCE_FACTOR)
        patience = max(_LEAST_PATIENCE, _PATIENCE_FACTOR * usual) * 2**parcel.latest
        return bool(time.monotonic() - parcel.seen_at > min(patience, self._most_patience))

    def _make_alone(self, parcel: _Parcel, reason: str) -> None:
        self._membership.misses[reason] += 1
        self._order(parcel, _MAKE_ALONE)

    def _order(self, parcel: _Parcel, order: int) -> None:
        """All the tasks are posted again, so that this one goes ahead of those that follow it."""
        self._must_repost = True
        parcel.order = order

    def _finish(self, parcel: _Parcel) -> None:
        tray, member = parcel.lease.tray, self._member
        label, is_equal = tray.label(), tray.comparison(member.job)
        reasons = list(itertools.takewhile(bool, map(tray.why_given_up, itertools.count())))
        member.end_lease(parcel.lease)
        if reasons and member.kin and label is None and parcel.order != _MAKE_ALONE:
            self._membership.misses[str(reasons[-1])] += 1
        if member.is_open and (lasting := LASTING_REASONS.intersection(reasons)):
            self._membership.refuse(min(lasting))
        if label is None or not member.is_open:
            return
        before = self._seconds.get(label.job, label.seconds)
        self._seconds[label.job] = 0.8 * before + 0.2 * label.seconds
        if is_equal and parcel.order == COMPARE:
            member.circle.add(label.job)
            member.keep_up(is_forced=True)
            self._membership.note_companions()
        elif is_equal is False and parcel.was_trusted:
            self._membership.refuse(_DIFFERS)
            raise BadValue(
                f"{_DIFFERS}. Earlier batches may have differed too; leave shared=True out"
            )
        elif is_equal is False and (len(member.circle) > 1 or member.has_kin_besides(label.job)):
            member.strangers.add(label.job)
        elif is_equal is False:
            self._membership.refuse(_DIFFERS)


def _state_of(pid: int) -> str:
    """The letter that `ps` shows, or "" if the process has gone."""
    return text_of(Path(f"/proc/{pid}/stat")).rpartition(") ")[2][:1]

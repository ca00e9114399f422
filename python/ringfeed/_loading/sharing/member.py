"""One job among those that share: which batches go in trays, and how long the trays are kept.

A job's *course* is the batches of all its epochs, end to end, and a *place* is a number along that.
A *follower* is a job with the same identity whose epoch is on this job's course.
"""

import contextlib
import math
import os
import secrets
import time
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from ... import _native
from ..._errors import Error
from ..._processes import machine
from ..workers.protocol import Key
from .directory import Directory, entry_for, open_directory
from .identity import Identity
from .roster import Peer, Profile, Roster, Status
from .trays import Rack, Tray, handle_at, room_for_trays

_MEMORY_SHARE = 1 / 8  # Of the memory: what all the jobs together keep for those that lag.
_LEAST_SHARE = 1 / 64  # Of that: what one job may keep, whatever the others have.
# A job keeps its first batches even when it is alone, since jobs never start quite together.
_OPENING_BATCHES, _OPENING_BYTES = 64, 64 << 20
_MOST_TRAYS = 256
_MOST_EPOCHS = 1024
_MOST_IN_CIRCLE = 32
_SECONDS_FOR_EACH_JOB = 0.01  # Between readings of the roster.
_AWAY_SECONDS = 2.0


class Lease(NamedTuple):
    """A tray, while this job needs it for one of its own tasks."""

    tray: Tray
    key: bytes
    place: int
    is_own: bool
    """Whether the directory leads to this job for it. Then the job keeps it for its followers."""


class _Kept(NamedTuple):
    lease: Lease
    size: int


class Member:
    def __init__(self, identity: Identity) -> None:
        self.identity = identity
        self.rename()
        self.strangers: set[str] = set()
        """Those whose batches are known not to."""
        self.status = Status()
        self.compared_at = 0
        """How many batches the job had taken when it last compared one."""
        self.window = 1
        """How many batches the job asks for ahead."""
        self.is_open = True
        self.pid = os.getpid()
        self._directory: Directory | None = open_directory()
        cpus = sorted(os.sched_getaffinity(0))
        profile = Profile(self.pid, identity.digest.hex(), identity.parts, cpus)
        self.roster = Roster(self._directory, profile)
        self.kin: list[Peer] = []
        """The other jobs with this identity."""
        self._course: dict[tuple[int, ...], range] = {}  # The places of each epoch.
        self._first = self._place = self._end = 0
        self._followers: list[int] = []
        self._offered: dict[int, Tray] = {}  # By entry.
        self._kept: list[_Kept] = []
        self._rack = Rack()
        self.tray_bytes = 0
        self._most_kept, self._opening_bytes = _MOST_TRAYS, _OPENING_BYTES
        self._room = self._budget = self._spare = 0.0
        self._reading_due = self._memory_due = 0.0
        self._leave = weakref.finalize(self, _leave, self.roster, self._directory, self._offered)

    def rename(self) -> None:
        """For new workers. They inherit settings that no fingerprint shows, and those may have
        changed. Under a new name the job trusts no one, and no one trusts the job."""
        self.job = secrets.token_hex(8)
        self.circle = {self.job}
        """The jobs whose batches are known to equal this job's: directly, or through others."""

    def begin_epoch(self, epoch: tuple[int, int, int], first: int, batches: int) -> None:
        """`first` is the number of the batch that the job starts or resumes with."""
        start = self._end
        if not self._course:
            self._first = first
        self._course.pop(epoch, None)
        self._course[epoch] = range(start, start + batches)
        if len(self._course) > _MOST_EPOCHS:
            del self._course[next(iter(self._course))]
        self._place, self._end = start + first, start + max(batches, first)
        self.status = self.status._replace(epoch=epoch, asked=first, batches=batches)
        self.keep_up(is_forced=True)

    def note_asked(self, key: Key) -> None:
        if key[:3] == self.status.epoch and key[3] >= self.status.asked:
            self.status = self.status._replace(asked=key[3] + 1)
            self._place = self._course[key[:3]].start + key[3] + 1
            self._end = max(self._end, self._place)

    def lease(self, request: bytes, key: Key) -> Lease | None:
        """The tray for a batch. None if no job has one, and no other job would want one."""
        if not self.is_open or self._directory is None:
            return None
        epoch = self._course.get(key[:3])
        place = (self._end if epoch is None else epoch.start) + key[3]
        is_wanted = self._is_wanted(place)
        if not (is_wanted or self.kin) or room_for_trays() <= 0:
            return None
        name = _native.hash_of(self.identity.digest + request)
        with contextlib.suppress(Error, OSError):  # The tray has gone, or there is no descriptor.
            if tray := self._find(self._directory, name):
                return Lease(tray, name, place, is_own=False)
            if is_wanted and (tray := self._offer(self._directory, name)):
                return Lease(tray, name, place, is_own=True)
            if is_wanted and (tray := self._find(self._directory, name)):  # Another was quicker.
                return Lease(tray, name, place, is_own=False)
        return None

    def end_lease(self, lease: Lease) -> None:
        if not self.is_open:
            return
        size = lease.tray.size()
        self.tray_bytes = max(self.tray_bytes, size)
        if lease.is_own:
            self._kept.append(_Kept(lease, size))
        else:
            self._rack.put(lease.tray)

    def keep_up(self, is_forced: bool = False) -> None:
        """Posts this job's status and reads the others', if that is due."""
        now = time.monotonic()
        if not self.is_open or not (is_forced or now >= self._reading_due):
            return
        roster = self.roster
        roster.read()
        self._reading_due = now + _SECONDS_FOR_EACH_JOB * max(len(roster.peers) + 1, 3)
        self.kin = [
            each
            for each in roster.peers
            if each.profile.digest == roster.profile.digest and each.job not in self.strangers
        ]
        statuses = [each.status for each in self.kin]
        for each in statuses:
            if not self.circle.isdisjoint(each.circle):
                self.circle.update(each.circle)
        self._followers = [place for place, _ in self._on_course()]
        if now >= self._memory_due:
            limit, available = machine.memory(1)
            self._memory_due, self._budget = now + 1, _MEMORY_SHARE * limit
            self._spare = self.status.kept_bytes + (available - _MEMORY_SHARE * limit) / 4
        kept_bytes = self._trim()
        circle = (self.job, *sorted(self.circle)[:_MOST_IN_CIRCLE])
        self.status = self.status._replace(time=now, kept_bytes=kept_bytes, circle=circle)
        roster.post(self.status)

    def cpus(self, ranks: int, whole: float, of_rank: float) -> float:
        """What this job's workers may use: an even share, or whatever the others leave idle."""
        own, since = set(self.roster.profile.cpus), time.monotonic() - _AWAY_SECONDS
        rivals = [
            each
            for each in self.roster.peers
            if each.status.time > since and not own.isdisjoint(each.profile.cpus)
        ]
        jobs = len({self.pid, *(each.profile.pid for each in rivals)})
        idle = whole * min(jobs / ranks, 1) - sum(each.status.busy_cpus for each in rivals)
        return max(min(whole / jobs, of_rank), idle)

    def has_kin_besides(self, job: str) -> bool:
        return any(each.job not in {job, *self.strangers} for each in self.kin)

    def helpers(self) -> int:
        """The workers of the jobs that are in step with this one."""
        near = 2 * self.window
        return sum(x.workers for place, x in self._on_course() if abs(place - self._place) <= near)

    def close(self) -> None:
        self.is_open = False
        self._leave()
        self._kept, self.kin, self._directory = [], [], None
        self._rack = Rack()

    def _on_course(self) -> Iterator[tuple[int, Status]]:
        """The followers, with their places. An epoch of another length, beyond what `drop_last`
        explains, has other indices, as a validation set's does."""
        for status in (each.status for each in self.kin):
            epoch = self._course.get(status.epoch)
            if epoch is not None and abs(len(epoch) - status.batches) <= 1:
                yield epoch.start + status.asked, status

    def _find(self, directory: Directory, name: bytes) -> Tray | None:
        holder = directory.find(entry_for(name))
        handle = holder and handle_at(holder)
        tray = self._rack.take(handle) if handle else None
        return tray if tray and tray.lease_for(name) else None

    def _offer(self, directory: Directory, name: bytes) -> Tray | None:
        tray, entry = self._rack.take_for(name), entry_for(name)
        if self._offered.setdefault(entry, tray) is tray:
            if directory.offer(entry, tray.fileno()):
                return tray
            del self._offered[entry]
        if tray.last_used:  # A new one has no pages, and would only make the rack's turn longer.
            self._rack.put(tray)
        return None

    def _is_wanted(self, place: int) -> bool:
        near = 2 * self.window
        has_room = self._room >= self.tray_bytes and len(self._kept) < self._most_kept
        if any(
            each <= place + near and (has_room or place - each <= near) for each in self._followers
        ):
            return True
        return self._is_in_opening(place) and room_for_trays() > 1 / 2

    def _is_in_opening(self, place: int) -> bool:
        count = place - self._first + 1
        return count <= _OPENING_BATCHES and count * self.tray_bytes <= self._opening_bytes

    def _trim(self) -> int:
        """Withdraws the trays that no follower needs, and gives the bytes of the rest. Where there
        is no room for all, the oldest stay: a job that lags gains by reaching those."""
        of_others = sum(each.status.kept_bytes for each in self.roster.peers)
        room = max(min(self._budget - of_others, self._spare), _LEAST_SHARE * self._budget)
        here = (x.status.kept_bytes for x in self.roster.peers if x.profile.pid == self.pid)
        self._opening_bytes = min(_OPENING_BYTES, 2 * _OPENING_BYTES - sum(here))
        self._most_kept = _MOST_TRAYS if room_for_trays() > 1 / 4 else len(self._kept)
        near = 3 * self.window
        last = min(self._followers, default=math.inf)
        stay: list[_Kept] = []
        go: list[Lease] = []
        for each in self._kept:
            place = each.lease.place
            is_next = any(0 <= place - follower <= near for follower in self._followers)
            if last <= place and each.size <= room and len(stay) < _MOST_TRAYS:
                room -= each.size
            elif not (self._is_in_opening(place) or (is_next and place >= self._place - near)):
                go.append(each.lease)
                continue
            stay.append(each)
        self._kept, self._room = stay, room
        for lease in go:
            self._withdraw(lease)
        self._rack.trim(3 * self.window if self.kin and room_for_trays() > 1 / 2 else 0)
        return sum(each.size for each in stay)

    def _withdraw(self, lease: Lease) -> None:
        assert self._directory is not None
        self._directory.withdraw(entry_for(lease.key), lease.tray.fileno())
        self._offered.pop(entry_for(lease.key), None)
        self._rack.put(lease.tray)


def _leave(roster: Roster, directory: Directory, offered: dict[int, Tray]) -> None:
    if os.getpid() == roster.profile.pid:
        for entry, tray in offered.items():
            directory.withdraw(entry, tray.fileno())
    offered.clear()
    roster.close()

"""A loader's `shared=True`, through all its epochs."""

import collections
import os
import warnings
from collections.abc import Iterable

from ..._errors import Error
from ..job import Job
from ..options import Options
from .identity import NotShared, identity_of
from .member import Member
from .roster import Peer, differences

_MOST_NAMED = 4
Sharing = tuple["Membership", Member]


class Membership:
    """It makes a new Member whenever the loader's identity changes. A copy starts afresh."""

    def __init__(self) -> None:
        self.asked = self.taken = 0
        """Batches in all, and those that other jobs made."""
        self.misses: collections.Counter[str] = collections.Counter()
        """By their reasons, the batches that could not be shared."""
        self._member: Member | None = None
        self._refusal: str | None = None
        self._warned: set[str] = set()
        self._companions: dict[int, int] = {}  # By pid, the batches that each has taken.
        self._what_differs: tuple[object, str] = None, ""

    def join(self, job: Job, options: Options, batching: object) -> Sharing | None:
        """For a new set of free workers. None if they cannot share."""
        try:
            identity = identity_of(job, options, batching)
            member = self._member
            if member is None or member.pid != os.getpid() or member.identity != identity:
                self._member, self._refusal = Member(identity), None
            else:
                member.rename()
        except (NotShared, Error, OSError) as error:
            self._member = None
            self.refuse(str(error))
        return None if self._refusal or self._member is None else (self, self._member)

    def refuse_fixed(self, reason: str | None) -> None:
        """`reason` is why "auto" has fixed the number of workers, if it was asked for."""
        cause = f"({reason})" if reason else '(give num_workers="auto")'
        self.refuse(f"the number of workers is fixed {cause}")

    def refuse(self, reason: str) -> None:
        """Stops sharing, until the loader's identity changes."""
        if self._member is not None:
            self._member.close()
        self._refusal = reason
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"shared=True has no effect, as {reason}", RuntimeWarning, stacklevel=2)

    def close(self) -> None:
        if self._member is not None:
            self._member.close()
        self._member = None

    def note_companions(self) -> None:
        """So that the report can still name a job that has ended, or one that differed."""
        if (member := self._member) is None or not member.roster.peers:
            return
        for each in member.kin:
            if each.job in member.circle or each.profile.pid in self._companions:
                self._companions[each.profile.pid] = each.status.taken
        peers = member.roster.peers
        others = [each for each in peers if each.profile.pid != member.pid] or member.kin
        subject = [(x.job, x.status.epoch) for x in others], member.status.epoch
        if others and not self._companions and subject != self._what_differs[0]:
            self._what_differs = subject, min(_compare(member, x) for x in others)[1]

    def describe(self) -> str:
        """Any thread may ask, so this changes nothing."""
        text = f"Not shared, as {self._refusal}." if self._refusal else self._describe_sharing()
        for reason, count in self.misses.copy().most_common(1):
            text += f" Batches that could not be shared: {count:,}, as {reason}."
        return text

    def _describe_sharing(self) -> str:
        if not (companions := self._companions.copy()):
            return f"Nothing is shared: {self._what_differs[1] or 'no other job was found'}."
        kept = self._member.status.kept_bytes if self._member else 0
        return (
            f"Shared with {_some(map(str, companions), 'process', 16)}. This loader took "
            f"{self.taken:,} of its {self.asked:,} batches from other jobs, and they took "
            f"{sum(companions.values()):,} between them. It keeps {kept / 2**20:,.0f} MiB "
            "for those that are behind."
        )

    def __reduce__(self) -> tuple[object, ...]:
        return Membership, ()


def _compare(member: Member, peer: Peer) -> tuple[int, str]:
    """How far another job is from sharing with this one, and what differs."""
    own, pid = member.roster.profile, peer.profile.pid
    if own.digest != peer.profile.digest:
        places = differences(own, peer.profile)
        named = _some((each[:100] for each in places), "", _MOST_NAMED) or "its code or data"
        return 3 + len(places), f"process {pid} differs in {named}"
    ours, theirs = member.status.epoch, peer.status.epoch
    if ours[2:] != theirs[2:]:
        return 2, f"process {pid} has the same dataset, and another rank"
    if ours != theirs:
        remedy = "give each loader a generator with the same seed"
        return 1, f"process {pid} has the same dataset, and another seed or epoch; {remedy}"
    return (
        0,
        f"process {pid} has the same dataset and seed, but not the same indices, files or pace",
    )


def _some(names: Iterable[str], noun: str, most: int) -> str:
    every = list(names)
    rest = f" and {len(every) - most} more" if len(every) > most else ""
    title = noun and f"{noun}{'es' * (len(every) > 1)} "
    return title + ", ".join(every[:most]) + rest

"""What sharing jobs tell each other. Each has a seat in the directory, which leads to its card: a
file with a Status that it rewrites, and then a Profile. A card may be old, or caught half written.
"""

import contextlib
import json
import math
import os
from dataclasses import dataclass
from typing import NamedTuple

from ..._descriptors import memory_file
from .directory import SEATS, Directory, Holder
from .identity import NotShared

_CARD = "shared-loader"
_STATUS_BYTES = 2048


class Profile(NamedTuple):
    pid: int
    digest: str
    parts: dict[str, str]
    cpus: list[int]
    """Those that it may run on."""


class Status(NamedTuple):
    time: float = 0
    epoch: tuple[int, ...] = ()
    """The seed, the epoch's number and the rank."""
    asked: int = 0
    """How many of the epoch's batches it has looked for."""
    batches: int = 0
    """How many the epoch has, or 0 if that is not known."""
    workers: int = 0
    busy_cpus: float = math.inf
    """That its workers use. Until that is known, the others keep to an even share."""
    kept_bytes: int = 0
    taken: int = 0
    """Batches that it has had from other jobs."""
    circle: tuple[str, ...] = ()
    """Its own name, and those of the jobs whose batches are known to equal its own."""


@dataclass
class Peer:
    profile: Profile
    status: Status

    @property
    def job(self) -> str:
        return self.status.circle[0] if self.status.circle else ""


def _read_card(holder: Holder, known: Peer | None) -> Peer:
    """The descriptor may be a pipe's by now. To open that for update does not block, and to seek
    in it fails. An opener that added O_NONBLOCK would leak the descriptor at a Ctrl-C."""
    with open(holder.path, "r+b", 0) as card:
        card.seek(0)
        text = card.read(_STATUS_BYTES)
        peer = known or Peer(Profile(*json.loads(card.readall())), Status())
    with contextlib.suppress(ValueError, TypeError):
        status = Status(*json.loads(text))
        peer.status = status._replace(epoch=tuple(status.epoch))
    return peer


class Roster:
    """One job's card, and what it has last read of the others'."""

    def __init__(self, directory: Directory, profile: Profile) -> None:
        self.profile = profile
        self.peers: list[Peer] = []
        self._directory: Directory | None = directory
        self._known: dict[int, Peer] = {}  # By the card's inode.
        self._card = memory_file(_CARD)
        self._card.write(b" " * _STATUS_BYTES + json.dumps(profile).encode())
        self._seat = next((n for n in range(SEATS) if directory.offer(n, self._card.fileno())), -1)
        if self._seat < 0:
            self._card.close()
            raise NotShared(f"{SEATS} loaders of this user are sharing already")

    def post(self, status: Status) -> None:
        os.pwrite(self._card.fileno(), json.dumps(status).encode().ljust(_STATUS_BYTES), 0)

    def read(self) -> None:
        known = {}
        for holder in self._directory.seats() if self._directory else ():
            if holder == (os.getpid(), self._card.fileno()) or holder.pid <= 0:
                continue
            with contextlib.suppress(OSError, ValueError, TypeError):  # The job has just left.
                inode = os.stat(holder.path).st_ino
                if inode in self._known or holder.has_memory_file(_CARD):
                    known[inode] = _read_card(holder, self._known.get(inode))
        self._known, self.peers = known, list(known.values())

    def close(self) -> None:
        if self._directory is not None:
            self._directory.withdraw(self._seat, self._card.fileno())
        self._directory, self._known, self.peers = None, {}, []
        self._card.close()


def differences(own: Profile, other: Profile) -> list[str]:
    """The places where two jobs differ, without those that lie within another such place."""
    places = [
        each for each in own.parts | other.parts if own.parts.get(each) != other.parts.get(each)
    ]
    outermost: list[str] = []
    for place in sorted(places):
        if not (outermost and place.startswith((f"{outermost[-1]}.", f"{outermost[-1]}["))):
            outermost.append(place)
    return outermost

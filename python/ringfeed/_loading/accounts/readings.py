"""The figures of one epoch."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._passes import Cache
from . import stages
from .stages import CPU, DEVICE, MODEL, SAMPLER, UNPICKLING, WAITING, WALL, Counts, Slowest, Times


class Reading(NamedTuple):
    trainer: Times
    workers: Times
    """Of all the workers together."""
    taken: float
    made: float
    fused: float = 0
    overlapped: Counts = stages.no_counts()
    shared: float = 0
    """Batches that other jobs made."""

    def trainers_own(self) -> Times:
        """The trainer's seconds that no number of workers would spare."""
        busy: Times = self.trainer[[SAMPLER, UNPICKLING, DEVICE, MODEL]].sum(0)
        busy[[WALL, CPU]] += self.trainer[WAITING, CPU]
        return busy

    def plus(self, other: "Reading", weight: float) -> "Reading":
        """self + weight * other"""
        return Reading(
            self.trainer + weight * other.trainer,
            self.workers + weight * other.workers,
            self.taken + weight * other.taken,
            self.made + weight * other.made,
            self.fused + weight * other.fused,
            self.overlapped + weight * other.overlapped,
            self.shared + weight * other.shared,
        )

    def since(self, earlier: "Reading") -> "Reading":
        return self.plus(earlier, -1)


NOTHING = Reading(stages.no_times(), stages.no_times(), 0, 0)


@dataclass(frozen=True)
class Setting:
    """What advice depends on, beside the times."""

    dataset: str = ""
    is_auto: bool = False
    may_be_auto: bool = False
    may_be_cached: bool = False
    is_persistent: bool = False
    ranks: int = 1
    caches: tuple[weakref.ref[Cache], ...] = ()
    """The caches that the dataset uses."""
    sharing: Callable[[], str] | None = None
    """With `shared=True`, says who shares and how much, or why no one does."""


@dataclass
class Account:
    setting: Setting
    reading: Reading = NOTHING
    slowest: Slowest = field(default_factory=list)
    private_bytes: list[int] = field(default_factory=list)
    """Of each worker."""
    pickled_bytes: int = 0
    """Of the dataset, if the workers got it as a pickle."""
    first_wait: float = 0
    """Seconds for the first batch, if `prefetch_epochs` would have had that batch ready."""

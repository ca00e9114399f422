"""What a suite is: a module whose `cases(plan)` yields what to compare."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

Reading = dict[str, float]
"""The figures of one trial, by name. `rate` is always in messages or batches a second."""


class TrialError(Exception):
    """A contender crashed, hung or delivered the wrong bytes."""


@dataclass(frozen=True)
class Plan:
    rounds: int
    seconds: float
    """For which a trial is timed, after it has warmed up."""
    quick: bool
    """Whether to keep to the cases that have a target, and to the peers that start at once."""


@dataclass(frozen=True)
class Case:
    """Contenders that do the same work. A round runs each of them once."""

    table: str
    row: str
    contenders: Mapping[str, Callable[[], Reading]]
    most_rounds: int | None = None
    """For a case that takes long."""


def size_name(size: int) -> str:
    for unit, name in ((1 << 20, "MiB"), (1 << 10, "KiB")):
        if size >= unit:
            return f"{size / unit:g} {name}"
    return f"{size} B"


def size_of(name: str) -> int:
    count, unit = name.split()
    return int(float(count) * {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20}[unit])

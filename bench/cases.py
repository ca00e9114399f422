"""What a suite is: a module whose `cases(plan)` yields what to compare, or what came of that."""

import math
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Reading = dict[str, float]
"""The figures of one trial, by name. `rate` is always in messages or batches a second."""


class TrialError(Exception):
    """A contender crashed, hung or delivered the wrong bytes."""


class UnavailableError(Exception):
    """This machine cannot run a suite, which is then skipped."""


@dataclass(frozen=True)
class Plan:
    rounds: int
    seconds: float
    """For which a trial is timed, after it has warmed up."""
    quick: bool
    """Whether to keep to the cases that have a target, and to the peers that start at once."""
    deadline: float = math.inf
    """By time.monotonic(). Only the GPU's suites heed it."""
    rows: str = ""
    """A regular expression. Only the cases whose names have a match are run."""
    has_pilots: bool = True
    """Otherwise the real jobs' peers keep the settings of their published figures."""

    def wants(self, row: str) -> bool:
        return re.search(self.rows, row) is not None


@dataclass(frozen=True)
class Case:
    """Contenders that do the same work. A round runs each of them once."""

    table: str
    row: str
    contenders: Mapping[str, Callable[[], Reading]]
    most_rounds: int | None = None
    """For a case that takes long."""


@dataclass
class Outcome:
    """What came of a case: a reading for each round."""

    table: str
    row: str
    readings: dict[str, list[Reading]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    cache_line_ns: list[float] = field(default_factory=list)

    @classmethod
    def begin(cls, table: str, row: str) -> "Outcome":
        print(f"{table}: {row}", file=sys.stderr, flush=True)
        return cls(table, row)

    def fail(self, contender: str, why: str) -> None:
        """It then has no figures at all, as its good rounds would flatter it."""
        print(f"  {contender} failed: {why}", file=sys.stderr, flush=True)
        self.failures[contender] = why
        self.readings.pop(contender, None)

    def as_recorded(self) -> dict[str, Any]:
        figures = {
            name: {key: [float(f"{each[key]:.4g}") for each in rounds] for key in rounds[0]}
            for name, rounds in self.readings.items()
        }
        return {
            "table": self.table,
            "row": self.row,
            "cache_line_ns": [round(each) for each in self.cache_line_ns],
            "figures": figures,
            "failures": self.failures,
        }


def size_name(size: int) -> str:
    for unit, name in ((1 << 20, "MiB"), (1 << 10, "KiB")):
        if size >= unit:
            return f"{size / unit:g} {name}"
    return f"{size} B"


def size_of(name: str) -> int:
    count, unit = name.split()
    return int(float(count) * {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20}[unit])

"""What was measured, and arithmetic that stays within a round."""

import json
import re
import statistics
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from bench.jobs.setting import Setting

FIGURES = Path(__file__).parents[2] / "docs" / "performance" / "results.json"


def number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}" if value < 1e5 else f"{float(f'{value:.3g}'):,.0f}"


@dataclass(frozen=True)
class Figure:
    """One value for each round."""

    rounds: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    def __truediv__(self, other: "Figure | float") -> "Figure":
        divisors = other.rounds if isinstance(other, Figure) else (other,) * len(self.rounds)
        return Figure(tuple(a / b for a, b in zip(self.rounds, divisors, strict=True)))

    def __mul__(self, factor: float) -> "Figure":
        return Figure(tuple(each * factor for each in self.rounds))

    def __str__(self) -> str:
        if len(self.rounds) == 1:
            return number(self.median)
        return f"{number(self.median)} ({number(min(self.rounds))}–{number(max(self.rounds))})"


@dataclass(frozen=True)
class Row:
    """One case's figures. Asking for what was not measured raises KeyError."""

    name: str
    figures: dict[str, dict[str, list[float]]]
    failures: dict[str, str]

    def of(self, contender: str, key: str = "rate") -> Figure:
        return Figure(tuple(self.figures[contender][key]))

    def setting(self, peer: str) -> Setting:
        """What its pilots chose."""
        return Setting(*(each.type(self.of(peer, each.name).median) for each in fields(Setting)))

    def best(self, contenders: tuple[str, ...], key: str = "rate") -> Figure:
        """The highest rate, or the least of anything else, in each round. It is not known if
        one of them failed."""
        figures = [self.of(name, key).rounds for name in contenders if name in self.figures]
        if not figures or any(name in self.failures for name in contenders):
            raise KeyError(contenders)
        choose = max if key.endswith("rate") else min
        return Figure(tuple(choose(each) for each in zip(*figures, strict=True)))


@dataclass
class Results:
    suites: dict[str, Any]

    @classmethod
    def load(cls, path: Path) -> "Results":
        return cls(json.loads(path.read_text()))

    def save(self, path: Path) -> None:
        text = json.dumps(self.suites, indent=1, ensure_ascii=False)
        # A contender to a line.
        text = re.sub(r"(?<=[{,\[])\n {6,}|\n {5,}(?=[}\]])|\n {4}(?=\])|\n {5}(?=\d)", " ", text)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")

    def update(self, fresh: "Results") -> None:
        """A run of some rows replaces only those, and the other rows keep their machine."""
        for name, suite in fresh.suites.items():
            if "rows" not in suite or name not in self.suites:
                self.suites[name] = suite
                continue
            kept = self.suites[name]
            cases = {(each["table"], each["row"]): each for each in kept["cases"]}
            for each in suite["cases"]:
                cases[each["table"], each["row"]] = each | {"machine": suite["machine"]}
            kept["cases"] = list(cases.values())
            kept["versions"] |= suite["versions"]

    def table(self, name: str) -> dict[str, Row]:
        return {
            case["row"]: Row(case["row"], case["figures"], case["failures"])
            for case in self._cases()
            if case["table"] == name
        }

    def cache_line(self) -> Figure:
        return Figure(tuple(each for case in self._cases() for each in case["cache_line_ns"]))

    def failures(self) -> list[str]:
        return [
            f"{name} in {case['table']}, {case['row']}: {why}"
            for case in self._cases()
            for name, why in case["failures"].items()
        ] + [
            f"{name}: {test}"
            for name, suite in self.suites.items()
            for test in suite.get("tests", {}).get("failed", ())
        ]

    def _cases(self) -> list[Any]:
        return [case for suite in self.suites.values() for case in suite["cases"]]

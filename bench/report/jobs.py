"""The tables and the targets of the real jobs."""

from collections.abc import Iterator
from dataclasses import fields

from bench.jobs.setting import Setting
from bench.report.results import Results, Row
from bench.report.tables import by_case, by_contender, figure_of, median_of
from bench.report.targets import Target, over

JOBS = ("JPEG training", "JPEG validation", "text", "records", "I/O", "spawn")
PEERS = ("stock", "SPDL", "Grain", "nodes")


def _setting(row: Row, name: str) -> Setting:
    return Setting(*(int(row.of(name, each.name).median) for each in fields(Setting)))


def tables(results: Results) -> dict[str, str]:
    rows = results.table("jobs")
    ratios = {
        f"{ours} ÷ {whose}": over(ours, *others)
        for ours in ("import alone", "with options")
        for whose, others in (("stock", ("stock",)), ("the best peer", PEERS))
    }
    return {
        "jobs": by_case(rows, "whole run", ratios),
        "jobs, rates": by_contender(rows, "samples a second", figure_of("rate")),
        "jobs, later epochs": by_contender(rows, "after the first epoch", median_of("later_rate")),
        "jobs, memory": by_contender(rows, "peak MiB added", median_of("whole_mib")),
        "jobs, settings": by_contender(
            rows, "the pilot chose", _setting, without=("with options", "import alone", "stock")
        ),
    }


def targets() -> Iterator[Target]:
    def target(row: str, ours: str, least: float) -> Target:
        return Target("jobs", row, f"{row}, {ours} ÷ the best peer", over(ours, *PEERS), least)

    yield target("JPEG training", "import alone", 1)
    aims = {"JPEG training": 1.15, "JPEG validation": 5}
    for row in JOBS:
        yield target(row, "with options", aims.get(row, 1))

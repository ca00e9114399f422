"""Runs the benchmarks, prints their tables, and can put them in the docs."""

import argparse
import dataclasses
import re
import sys
from pathlib import Path

from bench.cases import Plan, UnavailableError
from bench.report import page, tables
from bench.report.results import Results
from bench.rounds import SUITES, run_suite

FULL = Plan(rounds=7, seconds=0.25, quick=False)
QUICK = Plan(rounds=3, seconds=0.05, quick=True)
LONG_SUITES = (
    "jobs",
    "recipes",
    "overlap",
    "shared",
    "auto",
    "start",
    "cache",
    "disk",
    "share",
    "ray",
    "busy",
    "quota",
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; all of them")
    parser.add_argument("--rounds", type=int, help="of each case, at most")
    parser.add_argument("--rows", default="", help="only the cases that match this regex")
    parser.add_argument(
        "--no-pilots", action="store_true", help="in `jobs`, peers keep their published settings"
    )
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"), help="%(default)s")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--quick", action="store_true", help="fewer cases, peers and rounds")
    kind.add_argument("--publish", action="store_true", help="put these suites' figures in docs/")
    kind.add_argument(
        "--redraw", action="store_true", help="run nothing; remake docs/ from its JSON"
    )
    kind.add_argument("--show", action="store_true", help="run nothing; print every stored table")
    kind.add_argument(
        "--adopt", type=Path, help="run nothing; put this JSON of an earlier run in docs/"
    )
    options = parser.parse_args()
    if options.adopt and not options.adopt.is_file():
        parser.error(f"--adopt must name a file that an earlier run wrote, not {options.adopt}")
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    try:
        re.compile(options.rows)
    except re.error as error:
        parser.error(f"--rows must be a regular expression: {error}")
    try:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.open("a").close()
    except OSError as error:
        parser.error(f"--json must name a file that can be written: {error}")
    return options


def measure(options: argparse.Namespace) -> Results:
    plan = QUICK if options.quick else FULL
    rounds, has_pilots = options.rounds or plan.rounds, not options.no_pilots
    plan = dataclasses.replace(plan, rounds=rounds, rows=options.rows, has_pilots=has_pilots)
    results = Results({})
    usual = [each for each in SUITES if each not in LONG_SUITES or not plan.quick]
    for name in options.suites or usual:
        try:
            results.suites[name] = run_suite(name, plan)
        except UnavailableError as error:
            print(f"{name} is skipped: {error}", file=sys.stderr)
        results.save(options.json)
    return results


def main() -> int:
    options = parse_arguments()
    if options.redraw:
        page.publish(Results({}))
        return 0
    if options.show:
        tables.print_all(Results.load(page.FIGURES))
        return 0
    results = Results.load(options.adopt) if options.adopt else measure(options)
    tables.print_all(results)
    if results.failures():
        print("\nNothing is published, as these failed:", *results.failures(), sep="\n  ")
        return 1
    if options.publish or options.adopt:
        page.publish(results)
    return 0


if __name__ == "__main__":
    sys.exit(main())

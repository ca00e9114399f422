"""Puts figures in the docs. The prose is written by hand; what lies between two marks is not."""

import re
from pathlib import Path

from bench.report.headline import gains_table
from bench.report.results import FIGURES, Results
from bench.report.tables import all_tables

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGE = ROOT / "docs" / "performance.md"
_MARKED = re.compile(r"(<!-- table: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
_OF_ALL_SUITES = {"setting", "commits", "GPU setting", "targets", "missed targets"}


def filled_in(text: str, results: Results) -> str:
    tables = all_tables(results) | {"gains": gains_table(results)}
    return _MARKED.sub(lambda found: found[1] + tables[found[2]] + found[3], text)


def with_every_suite(text: str, results: Results) -> str:
    """Appends marks for the tables of each suite that has none on the page."""
    for name, suite in results.suites.items():
        shown = {found[2] for found in _MARKED.finditer(text)}
        titles = list(all_tables(Results({name: suite})))
        if shown.isdisjoint(set(titles) - _OF_ALL_SUITES):
            text += f"\n## {name}\n" + "".join(
                f"\n<!-- table: {title} -->\n<!-- end -->\n"
                for title in titles
                if title not in shown and title != "targets"
            )
    return text


def publish(fresh: Results) -> None:
    """Suites and rows that `fresh` lacks keep the figures that they had."""
    from bench.report.charts import draw_all  # Only this needs matplotlib.

    results = Results.load(FIGURES)
    results.update(fresh)
    results.save(FIGURES)
    PAGE.write_text(filled_in(with_every_suite(PAGE.read_text(), results), results))
    README.write_text(filled_in(README.read_text(), results))
    draw_all(results, FIGURES.parent)

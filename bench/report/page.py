"""Puts figures in the docs. The prose is written by hand; what lies between two marks is not."""

import re
from pathlib import Path

from bench.report.results import Results
from bench.report.tables import all_tables

DOCS = Path(__file__).parents[2] / "docs"
PAGE = DOCS / "performance.md"
FIGURES = DOCS / "performance" / "results.json"


def filled_in(text: str, results: Results) -> str:
    tables = all_tables(results)
    marked = re.compile(r"(<!-- table: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
    return marked.sub(lambda found: found[1] + tables[found[2]] + found[3], text)


def publish(fresh: Results) -> None:
    """Suites that `fresh` lacks keep the figures that they had."""
    from bench.report.charts import draw_all  # Only this needs matplotlib.

    results = Results.load(FIGURES)
    results.suites |= fresh.suites
    results.save(FIGURES)
    PAGE.write_text(filled_in(PAGE.read_text(), results))
    draw_all(results, FIGURES.parent)

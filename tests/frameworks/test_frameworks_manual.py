"""docs/frameworks.md shows only lines that the examples run."""

import re
from pathlib import Path

from frameworks_rig import run_python

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs" / "frameworks.md").read_text()
EXAMPLES = sorted((ROOT / "examples" / "frameworks").glob("train_*.py"))


def test_each_snippet_is_from_one_example():
    examples = [{line.strip() for line in path.read_text().splitlines()} for path in EXAMPLES]
    snippets = re.findall(r"^```py\n(.*?)^```", MANUAL, re.DOTALL | re.MULTILINE)
    assert snippets
    for snippet in snippets:
        lines = {line.strip() for line in snippet.splitlines()}
        assert any(lines <= example for example in examples), snippet


def test_each_example_is_linked_and_each_link_leads_somewhere():
    links = {(ROOT / "docs" / link).resolve() for link in re.findall(r"\]\(([^)#]+)", MANUAL)}
    assert {path.resolve() for path in EXAMPLES} <= links
    assert [link for link in links if not link.exists()] == []


def test_importing_ringfeed_imports_no_framework():
    loaded = run_python("-c", "import sys, ringfeed; print(*sys.modules)").split()
    assert "ringfeed" in loaded
    assert {"accelerate", "jax", "lightning", "ray", "timm", "torch"}.isdisjoint(loaded)

"""Generated programs give the same batches with cache, share and "auto": see programs/."""

import os
import runpy
from pathlib import Path

import pytest
from programs.checks import check, missing_module
from programs.plan import TOPICS, plan_of


def is_in_sample(plan):
    """A fork of a process that has torch is most of the cost, so few of these have many."""
    if plan.is_auto:
        return plan.seed < 52 and plan.is_persistent
    return plan.seed < 10 or (plan.workers, plan.jobs) == (0, 1) or plan.start_method != "fork"


def plans():
    if count := os.environ.get("RINGFEED_TEST_SEEDS"):
        return [plan_of(seed) for seed in range(int(count))]
    return filter(is_in_sample, map(plan_of, range(len(TOPICS))))


def case(plan):
    marks = [pytest.mark.slow] if plan.is_slow else []
    return pytest.param(plan, id=f"{plan.seed}-{plan.topic}", marks=marks)


@pytest.mark.parametrize("plan", [case(each) for each in plans()])
def test_a_program_gives_the_same_batches_or_a_clear_error(plan, tmp_path):
    if module := missing_module(plan):
        pytest.skip(f"{module} is not installed")
    check(plan, tmp_path)


def test_each_planted_fault_has_its_one_place_in_the_source():
    """`make verify` would tell only after an hour."""
    planted = runpy.run_path(str(Path(__file__).parents[1] / "verify/planted_faults.py"))
    counts = {
        each.what: (planted["ROOT"] / each.file).read_text().count(each.right)
        for each in planted["FAULTS"]
    }
    assert set(counts.values()) == {1}, counts

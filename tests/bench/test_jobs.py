"""Every contender of the real jobs runs, and a wrong epoch is caught. No test judges a speed."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
from functools import partial
from bench.cases import TrialError
from bench.jobs import contenders, measure
from bench.jobs.job import Job
from bench.jobs.setting import Setting

def job_of(numbers):
    make = partial(list, [(1.0, each) for each in numbers])
    return Job(dataset=make, dataset_with_options=make, samples=16, batch_size=4, epochs=3)

loaders = [contenders.with_options, contenders.import_alone, contenders.stock]
for setting in (Setting(1), Setting(2), Setting(2, by_sample=True), Setting(2, in_processes=True)):
    loaders += [partial(peer, setting=setting) for peer in contenders.PEERS.values()]
for loader in loaders:
    assert measure.time_job(loader, job_of(range(16)))["rate"] > 0
assert measure.estimate_seconds(contenders.stock, job_of(range(16))) > 0
try:
    measure.time_job(contenders.stock, job_of([0, *range(15)]))
except TrialError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("spdl"), reason="it needs the peers")
def test_each_contender_gives_each_sample_once():
    # In a process of its own, as its trials fork, and torch's threads may be running in this one.
    root = Path(__file__).parents[2]
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=root, text=True)
    assert printed == "an epoch did not have each sample once\n"

"""The example runs in a process of its own, as JAX's threads would make later forks unsafe."""

import importlib.util
import json

import pytest
import train_jax as example
from frameworks_rig import run_python

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="JAX is not installed")

# Runs the example where importing torch fails.
WITHOUT_TORCH = (
    "import runpy, sys; sys.modules['torch'] = None; "
    "runpy.run_module('train_jax', run_name='__main__', alter_sys=True)"
)


def run(*arguments):
    return json.loads(run_python("-c", WITHOUT_TORCH, *arguments))


def test_it_learns_from_batches_that_pass_through_a_drain():
    report = run()
    assert len(report["losses"]) == 12
    assert report["losses"][-1] < report["losses"][0] / 2
    assert min(report["ring_bytes"], report["device_bytes"]) >= 12 * 16 * example.FEATURES * 4


@pytest.mark.slow
def test_it_resumes_in_mid_epoch_as_an_unbroken_run(tmp_path):
    checkpoint = tmp_path / "checkpoint"
    assert len(run("--stop", 6, "--checkpoint", checkpoint)["losses"]) == 6
    resumed = run("--checkpoint", checkpoint)
    assert resumed["batches"] == 6
    assert resumed["losses"] == run()["losses"]

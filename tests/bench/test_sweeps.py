"""The benchmark of jobs that share runs, and catches wrong batches. No test judges a speed."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

PRELUDE = """
import os, time, pytest, torch
from bench.cases import TrialError
from bench.jobs.job import Job
from bench.sweeps import loaders, suite, tensor_socket
from bench.sweeps.measure import Sweep, time_sweep

class Noise:
    def __len__(self): return 16
    def __getitem__(self, index): return torch.rand(3), index

def job_of(dataset):
    return Job(dataset=dataset, dataset_with_options=dataset, samples=16, batch_size=4, epochs=2)

torch.set_num_threads(1)
"""


def run_apart(code):
    """Trials fork, and torch's threads may be running in this process."""
    command = [sys.executable, "-c", f"{PRELUDE}if True:{code}"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)


def test_the_sweeps_run_and_wrong_ones_fail():
    run_apart("""
        trials = suite.trials_of(job_of(Noise))
        assert trials["one job"]()["rate"] > 0
        assert 0 <= trials["three jobs and a slow one, shared"]()["slow_pace"] <= 5 / 8

        class Costly(Noise):
            def __getitem__(self, index):
                end = time.process_time() + 0.005
                while time.process_time() < end:
                    pass
                return super().__getitem__(index)

        # The workers take 0.32 s, and each of the four may lose two ticks to rounding.
        assert time_sweep(Sweep(loaders.stock, 2), job_of(Costly)).reading["cpu_seconds"] > 0.23
        for why, dataset in {
            "each sample once": lambda: [(1.0, 0)] * 16,
            "the same batches": lambda: [(os.getpid(), index) for index in range(16)],
            "crashed": lambda: os._exit(1),
        }.items():
            with pytest.raises(TrialError, match=why):
                time_sweep(Sweep(loaders.stock, 2), job_of(dataset))
    """)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("tensorsocket"), reason="it needs the peers")
def test_tensorsocket_gives_each_sample_once_in_a_network_of_its_own():
    if subprocess.run(["unshare", "--user", "--net", "true"]).returncode:
        pytest.skip("no network namespace can be made here")
    run_apart("""
        import dataclasses
        sweep, outside = tensor_socket.sweep(2), os.readlink("/proc/self/ns/net")

        def serve(*arguments):
            assert os.readlink("/proc/self/ns/net") != outside
            sweep.server(*arguments)

        assert time_sweep(dataclasses.replace(sweep, server=serve), job_of(Noise)).digests
    """)

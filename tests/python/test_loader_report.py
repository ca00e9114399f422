"""report(), on pipelines that are made slow in each stage."""

import contextlib
import json
import os
import subprocess
import time

import pytest
from helpers import BUILD, eventually
from torch.utils import data
from torch_helpers import Samples

import ringfeed
from ringfeed._loading.accounts import stages
from ringfeed._loading.accounts.readings import Account, Reading, Setting
from ringfeed._loading.accounts.verdict import judge
from ringfeed._processes import machine
from ringfeed.torch import DataLoader

SLOW = 0.04


@pytest.fixture
def workers_memory():
    """Here the workers give their true figures, and not the estimate of conftest.py."""


def wait(value=0):
    time.sleep(SLOW)
    return value


def compute(value):
    end = time.process_time() + SLOW
    while time.process_time() < end:
        pass
    return value


class SlowState(Samples):
    def state_dict(self):
        return wait({})

    def load_state_dict(self, state):
        pass


class SlowToPickle:
    def __init__(self, _):
        pass

    def __reduce__(self):
        return wait(int), ()


class SlowToUnpickle(SlowToPickle):
    def __reduce__(self):
        return wait, ()


def kept(dataset=range(10), **options):
    return DataLoader(dataset, **{"num_workers": 1, "persistent_workers": True} | options)


CASES = {
    "sampler": (lambda: kept(sampler=map(wait, range(10))), "sampler", None),
    "disk": (lambda: kept(Samples(10, wait)), "samples", "overlap"),
    "transform": (lambda: kept(Samples(10, compute)), "samples", "cache"),
    "collate": (lambda: kept(collate_fn=compute), "collate", None),
    "snapshot": (lambda: kept(SlowState(10, int), snapshot_every_n_steps=1), "snapshot", None),
    "carrying": (lambda: kept(collate_fn=SlowToPickle), "carrying", None),
    "unpickling": (lambda: kept(collate_fn=SlowToUnpickle), "unpickling", None),
    "start": (
        lambda: DataLoader(range(2), num_workers=1, worker_init_fn=lambda _: time.sleep(0.4)),
        "start",
        "persistent_workers",
    ),
    "large dataset": (
        lambda: ringfeed.Loader(
            [b"%4000d" % n for n in range(3000)],
            3000,
            collate_fn=len,
            multiprocessing_context="spawn",
        ),
        "start",
        "share",
    ),
    "no workers, disk": (lambda: DataLoader(Samples(10, wait)), "samples", "overlap"),
    "no workers, collate": (
        lambda: ringfeed.Loader(range(10), collate_fn=compute, num_workers=0),
        "collate",
        None,
    ),
    "auto, transform": (lambda: kept(Samples(10, compute), num_workers="auto"), "samples", "cache"),
}


def report_of(loader, step=lambda: None):
    with contextlib.closing(loader):
        for _ in loader:
            step()
        return loader.report()


@pytest.fixture
def one_cpu(monkeypatch):
    """So that more workers help only those that wait."""
    monkeypatch.setattr(machine, "cpus", lambda _: 1)


@pytest.mark.usefixtures("one_cpu")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.usefixtures("spawns_without_torch")
def test_it_names_the_slow_stage_and_the_change(case):
    make, stage, change = CASES[case]
    report = report_of(make())
    assert (report["stage"], report["change"]) == (stage, change), report
    assert report["gain"] > 1.3
    headline, advice = str(report).splitlines()[-2:]
    assert f"slow stage is {stage}" in headline and "x as fast" in advice
    assert json.loads(json.dumps(report)) == report


@pytest.mark.parametrize(
    ("queued", "may_be_auto", "change", "advice"),
    [
        (0, True, "auto", "About 4.0x"),
        (0, False, None, "Raise num_workers"),
        (5, True, "cache", ""),
    ],
    ids=["spare", "iterable", "taken by other programs"],
)
def test_more_workers_are_advised_only_if_there_are_cpus(
    monkeypatch, queued, may_be_auto, change, advice
):
    monkeypatch.setattr(machine, "cpus", lambda _: 4)
    trainer, worker = stages.no_times(), stages.no_times()
    trainer[stages.WAITING] = 10, 0, 0
    worker[stages.SAMPLES] = 10, 10 - queued, queued
    reading = Reading(trainer, worker, 100, 100)
    setting = Setting(may_be_auto=may_be_auto, may_be_cached=True)
    verdict = judge(Account(setting, reading, private_bytes=[1]))
    assert verdict.change == change and advice in verdict.advice


def test_a_slow_copy_to_the_device_is_named(monkeypatch):
    bring = ringfeed._loading.delivery.moving.Mover.run
    monkeypatch.setattr("ringfeed._loading.delivery.moving.Mover.run", lambda *a: wait(bring(*a)))
    assert report_of(kept(device="host"))["stage"] == "device"


def test_a_slow_model_calls_for_nothing_unless_the_workers_fill_the_memory(monkeypatch):
    loader = kept(range(40))
    report = report_of(loader, wait)
    assert (report["stage"], report["change"], report["gain"]) == ("model", None, 1)
    (private,) = report["epochs"][0]["private_bytes"]
    monkeypatch.setattr(machine, "memory", lambda _: machine.Memory(2 * private, 0))
    assert loader.report()["change"] == "share"


@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_each_epoch_has_its_cpu_its_waits_and_its_slowest_samples(workers):
    def sample(index):
        if index in (3, 7):
            (wait if index == 3 else compute)(0)
        return index

    loader = DataLoader(data.Subset(Samples(8, sample), range(8)), 2, num_workers=workers)
    assert "No batch" in str(loader.report())
    for _ in range(2):
        list(loader)
        time.sleep(0.3)  # A validation, which is not the model's step.
    for number, epoch in enumerate(loader.report()["epochs"]):
        samples = epoch["stages"]["samples"]
        assert (epoch["epoch"], epoch["batches"]) == (number, 4)
        assert SLOW * 0.9 < samples["cpu_seconds"] < 1.9 * SLOW
        assert samples["waiting_seconds"] > SLOW / 2
        assert epoch["stages"]["model"]["waiting_seconds"] < 0.3
        assert {each["index"] for each in epoch["slowest"][:3]} >= {3, 7}
    assert number == 1
    assert loader.stats()["batches"] == 8 and loader.stats()["trainer_wait_seconds"] > SLOW


class Batched(Samples):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.parametrize("workers", [0, 1, "auto"])
@pytest.mark.parametrize("kind", [DataLoader, ringfeed.Loader])
@pytest.mark.parametrize(("dataset", "words"), [(Samples, "index 5."), (Batched, "at [4, 5].")])
def test_an_exception_names_the_sample(kind, workers, dataset, words):
    with pytest.raises(ZeroDivisionError) as caught:
        list(kind(dataset(8, lambda index: 1 / (index - 5)), 2, num_workers=workers))
    assert words in str(caught.value) + "".join(getattr(caught.value, "__notes__", ()))


@pytest.mark.usefixtures("one_cpu")
@pytest.mark.parametrize("workers", [0, 1])
def test_inspect_ring_gives_the_same_verdict(monkeypatch, workers):
    monkeypatch.setattr("ringfeed._loading.accounts.ledger._POSTING_SECONDS", 0.2)

    def inspect(*options):
        command = [BUILD / "tools/inspect-ring", "--pid", str(os.getpid()), "--interval", "0.01"]
        return subprocess.run(
            [*command, *options], capture_output=True, text=True, check=True
        ).stdout

    def posted():
        return [
            each
            for each in json.loads(inspect("--json"))["loaders"]
            if each["dataset"] == "Watched"
        ]

    loader = DataLoader(type("Watched", (Samples,), {})(12, wait), num_workers=workers)
    report = report_of(loader)
    (outside,) = posted()
    assert (outside["pid"], outside["stage"], outside["change"]) == (
        os.getpid(),
        "samples",
        "overlap",
    )
    assert report["stage"] == "samples" and report["change"] == "overlap"
    assert "Put ringfeed.overlap around" in inspect()
    del loader
    eventually(lambda: not posted())

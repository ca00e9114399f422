import gc
import itertools
import multiprocessing
import os
import signal
import sys

import cheap_forks
import pytest

# torch's threads spin between operations, and would take the CPUs from the workers.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell starts a background job with SIGINT ignored, and then Python leaves it so.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Many tests give a worker a closure. Those of the other start methods name them.
if sys.version_info >= (3, 14):
    multiprocessing.set_start_method("fork")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the imports make lives to the end, so no garbage collection need visit it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session")
def heap():
    cheap_forks.seed_without_stack_traces()
    return cheap_forks.Heap()


@pytest.fixture(autouse=True)
def forks_are_cheap(heap):
    heap.merge_if_due()


@pytest.fixture(autouse=True)
def workers_memory(monkeypatch):
    """A test file that looks at the workers' memory overrides this fixture."""
    monkeypatch.setattr("ringfeed._processes.machine.private_bytes", cheap_forks.faulted_bytes)


@pytest.fixture
def spawns_without_torch(monkeypatch):
    """Spawned workers would get torch only because other tests have imported it here."""
    monkeypatch.setattr("ringfeed._processes.fork_servers._SAFE_TO_FORK", ("numpy.random",))


@pytest.fixture(autouse=True)
def no_process_is_left():
    yield
    if multiprocessing.active_children():
        gc.collect()  # A caught exception can hold an iterator in a cycle.
    left = multiprocessing.active_children()
    for child in left:
        child.kill()
    assert not left


@pytest.fixture
def steer(monkeypatch):
    """Makes an "auto" pool take these sizes, one at each review."""

    def steer(*sizes):
        turns = itertools.cycle(sizes)

        def review(self, *_):
            self.workers = next(turns)

        monkeypatch.setattr("ringfeed._loading.policies.governor.Governor.review", review)
        monkeypatch.setattr("ringfeed._loading.policies.governor.usual_number", lambda _: sizes[0])
        monkeypatch.setattr("ringfeed._loading.policies.free._REVIEW_SECONDS", 0)

    return steer

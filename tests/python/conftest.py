import gc
import multiprocessing
import os

import pytest

# torch's threads spin between operations, and would take the CPUs from the workers.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def no_process_is_left():
    yield
    if multiprocessing.active_children():
        gc.collect()  # A caught exception can hold an iterator in a cycle.
    left = multiprocessing.active_children()
    for child in left:
        child.kill()
    assert not left

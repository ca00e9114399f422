import collections
import itertools
import os
import pickle
import random

import numpy as np
import pytest
from helpers import FORK, run_python
from torch_helpers import assert_same

import ringfeed

Point = collections.namedtuple("Point", "x y")


class Noisy:
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return {"index": index, "image": np.random.rand(64, 64), "draw": random.random()}


class Shuffling:
    def __iter__(self):
        return iter(random.sample(range(23), 23))


class Sharded:
    share = (0, 1)

    def for_worker(self, *share):
        self.share = share
        return self

    def __iter__(self):
        return iter(range(self.share[0], 23, self.share[1]))


def indices(loader):
    return [
        int(n) for batch in loader for n in (batch["index"] if isinstance(batch, dict) else batch)
    ]


def test_collate():
    samples = [
        {"a": np.full(2, n), "p": Point(n, 0.5), "t": (str(n), None), "l": [True]} for n in (1, 2)
    ]
    expected = {
        "a": np.array([[1, 1], [2, 2]]),
        "p": Point(np.array([1, 2]), np.array([0.5, 0.5])),
        "t": (["1", "2"], [None, None]),
        "l": [np.array([True, True])],
    }
    assert_same(list(ringfeed.Loader(samples, 2)), [expected])
    with pytest.raises(ValueError, match=r"different shapes, \(1,\) and \(2,\)"):
        ringfeed.collate([np.ones(1), np.ones(2)])


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("source", [Noisy, Shuffling, Sharded])
def test_the_shards_together_give_each_sample_once(source, workers):
    got = []
    for rank in (0, 1):
        random.seed(0)
        got += indices(
            ringfeed.Loader(
                source(), 2, shuffle=source is Noisy, num_workers=workers, shard=(rank, 2)
            )
        )
    assert sorted(got) == list(range(23))


def test_a_generator_keeps_its_order():
    loader = ringfeed.Loader((n for n in range(11)), 2, num_workers=3, drop_last=True)
    assert indices(loader) == list(range(10))


def test_epochs_differ_and_the_seed_decides_them():
    loader = ringfeed.Loader(Noisy(), 4, shuffle=True, seed=1, num_workers=2)
    first, second = list(loader), list(loader)
    assert len(loader) == len(first) == 6
    assert indices(first) != indices(second)
    assert len({batch["draw"][0] for batch in first + second}) == 12
    assert loader.stats()["worker_copied_bytes"] == 2 * 23 * 16  # The images were stacked in place.
    with ringfeed.Loader(
        Noisy(), 4, shuffle=True, seed=1, num_workers=2, persistent_workers=True
    ) as again:
        again.set_epoch(1)
        assert_same(list(again), second)


@pytest.mark.parametrize(
    "options", [{"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
@pytest.mark.parametrize("source", [Noisy, Shuffling])
def test_resuming(source, options):
    def make():
        return ringfeed.Loader(source(), 3, shuffle=source is Noisy, **options)

    loader = make()
    batches, states = [], []
    for batch in loader:
        batches.append(batch)
        states.append(pickle.dumps(loader.state_dict()))
    states.append(pickle.dumps(loader.state_dict()))
    second = list(loader)
    for nth in (0, 4, 7, 8):
        loader = make()
        loader.load_state_dict(pickle.loads(states[nth]))
        assert_same(list(loader), batches[nth + 1 :] if nth < 8 else second)
        if nth < 8:
            assert_same(list(loader), second)
    with pytest.raises(ValueError, match="batch_size"):
        ringfeed.Loader(source(), 4, **options).load_state_dict(pickle.loads(states[0]))


@pytest.mark.parametrize("workers", [0, 2])
def test_device_arrays(workers):
    batches = list(
        ringfeed.Loader(np.arange(12).reshape(6, 2), 3, num_workers=workers, device="host")
    )
    assert all(type(batch) is ringfeed.DeviceTensor for batch in batches)
    assert np.concatenate([np.from_dlpack(batch) for batch in batches]).ravel().tolist() == list(
        range(12)
    )


def test_a_dead_worker_is_replaced_on_request():
    pending = FORK.RawValue("b", True)

    def collate(samples):
        if 5 in samples and pending.value:
            pending.value = False
            os._exit(1)
        return np.array(samples)

    with pytest.warns(RuntimeWarning, match="Loader worker"):
        assert indices(ringfeed.Loader(range(9), 2, collate_fn=collate, restart_workers=1)) == list(
            range(9)
        )


def test_a_stray_stop_iteration_is_no_clean_end():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(ringfeed.Loader(range(4), collate_fn=lambda _: next(iter(()))))


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (5, {}),
        (itertools.count(), {"shuffle": True}),
        ([], {"batch_size": 0}),
        ([], {"shard": (2, 2)}),
        ([], {"num_workers": -1}),
    ],
)
def test_bad_arguments(source, options):
    with pytest.raises(ringfeed.Error):
        ringfeed.Loader(source, **options)


def test_it_needs_no_torch_even_under_spawn():
    code = """
        import sys, ringfeed
        loader = ringfeed.Loader(range(5), 2, num_workers=2, multiprocessing_context="spawn")
        print([batch.tolist() for batch in loader], "torch" in sys.modules)
    """
    assert run_python(code) == "[[0, 1], [2, 3], [4]] False\n"


def test_it_can_be_copied_in_the_middle_of_an_epoch():
    with ringfeed.Loader(range(6), 2, persistent_workers=True) as loader:
        batches = iter(loader)
        next(batches)
        with pickle.loads(pickle.dumps(loader)) as twin:
            assert [batch.tolist() for batch in twin] == [[0, 1], [2, 3], [4, 5]]
        assert len(list(batches)) == 2

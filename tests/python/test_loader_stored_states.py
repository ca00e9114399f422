"""Loaders resume from the states that earlier releases saved.

Each file in stored_states/ is a compressed Python literal: for each case, a state and the batches
that an unbroken run gave after it. Never change one, nor its cases. Running this module writes the
files that are missing.
"""

import ast
import functools
import itertools
import lzma
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler
from torch_helpers import Samples, seed_all

import ringfeed
from ringfeed._loading.resume.state import VERSION
from ringfeed.torch import DataLoader

TAKEN = 3


def draws(index):
    return np.array([index, random.getrandbits(30), np.random.randint(2**30)])


def torch_draws(index):
    # What torch.randint() gives for a large bound differs between releases.
    return np.append(draws(index), int(torch.rand(()) * 2**24))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(draws, range(12))


class StatefulStream(torch.utils.data.IterableDataset):
    place = 0

    def __iter__(self):
        while self.place < 12:
            self.place += 1
            yield draws(self.place)
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class CachesItsMethod(torch.utils.data.Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.load = ringfeed.cache(self.load)

    def __len__(self):
        return 20

    def load(self, index):
        return self.rng.integers(2**30) if index % 4 == 0 else index

    def __getitem__(self, index):
        return self.load(index)


CASES = {
    "torch, shuffled": lambda: DataLoader(Samples(20, torch_draws), 2, True, num_workers=2),
    "torch, no workers": lambda: DataLoader(Samples(20, torch_draws), 2, True),
    "torch, stream": lambda: DataLoader(Stream(), 2, num_workers=2),
    "torch, stateful stream": lambda: DataLoader(
        StatefulStream(), 2, num_workers=2, snapshot_every_n_steps=2
    ),
    "numpy, shuffled": lambda: ringfeed.Loader(Samples(20, draws), 2, shuffle=True, num_workers=2),
    "numpy, no workers": lambda: ringfeed.Loader(range(20), 2, shuffle=True, num_workers=0),
    "numpy, stream": lambda: ringfeed.Loader(Stream(), 2, num_workers=2),
    "numpy, stateful stream": lambda: ringfeed.Loader(StatefulStream(), 2, num_workers=2),
}


AUTO_CASES = {
    "torch": lambda: DataLoader(Samples(20, torch_draws), 2, True, num_workers="auto"),
    "numpy": lambda: ringfeed.Loader(Samples(20, draws), 2, shuffle=True, num_workers="auto"),
}
FILES = {"1": CASES, "2": CASES, "2-auto": AUTO_CASES, "3": CASES, "3-auto": AUTO_CASES}
FILES["3-cached"] = {
    "no workers": lambda: DataLoader(CachesItsMethod(), 2),
    "one worker": lambda: DataLoader(CachesItsMethod(), 2, num_workers=1),
}


def of_rank(rank, ranks):
    return DataLoader(range(40), 2, sampler=DistributedSampler(range(40), ranks, rank))


def path_of(version):
    return Path(__file__).with_name("stored_states") / f"version-{version}.txt.xz"


@functools.cache
def pickled(version):
    """Parsing a file takes longer than a test, and each test needs a copy of its own."""
    return pickle.dumps(ast.literal_eval(lzma.decompress(path_of(version).read_bytes()).decode()))


def read(version):
    return pickle.loads(pickled(version))


def rest_and_next_epoch(rest, loader):
    return [[batch.tolist() for batch in epoch] for epoch in (rest, loader)]


@pytest.mark.parametrize(("version", "case"), [(v, case) for v in FILES for case in FILES[v]])
def test_a_stored_state_resumes_at_the_right_batch(version, case):
    stored = read(version)
    seed_all(99)
    loader = FILES[version][case]()
    loader.load_state_dict(stored[case]["state"])
    assert rest_and_next_epoch(loader, loader) == stored[case]["batches"]


def test_an_old_auto_run_keeps_its_batches_when_it_is_saved_and_resumed_again():
    stored = read("2-auto")["torch"]
    first, second = (AUTO_CASES["torch"]() for _ in "12")
    first.load_state_dict(stored["state"])
    next(iter(first))
    second.load_state_dict(first.state_dict())
    rest, next_epoch = stored["batches"]
    assert rest_and_next_epoch(second, second) == [rest[1:], next_epoch]


def test_old_states_of_several_ranks_go_each_to_its_own_and_to_no_other_number(monkeypatch):
    stored = read("2")["torch, shuffled"]
    states = [read("2")["torch, no workers"]["state"], stored["state"]]
    loader = CASES["torch, shuffled"]()
    with pytest.raises(ValueError, match="of 2 ranks, and this job has 1"):
        loader.load_state_dict(states)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader.load_state_dict(states)
    assert rest_and_next_epoch(loader, loader) == stored["batches"]


def test_a_stored_state_of_two_ranks_goes_on_with_three():
    loader = of_rank(2, 3)
    loader.load_state_dict(read("3-ranks")["state"])
    assert torch.cat(list(loader)).tolist() == read("3-ranks")["samples"]


def test_every_format_version_has_a_file():
    assert FILES.keys() >= set(map(str, range(1, VERSION + 1)))


def record(make):
    seed_all(0)
    loader = make()
    batches = iter(loader)
    list(itertools.islice(batches, TAKEN))
    return {"state": loader.state_dict(), "batches": rest_and_next_epoch(batches, loader)}


def record_ranks():
    """The two had themselves taken over from a lone rank."""
    alone, one_of_two = of_rank(0, 1), of_rank(1, 2)
    order = list(alone.sampler)
    list(itertools.islice(alone, TAKEN))
    one_of_two.load_state_dict(alone.state_dict())
    next(iter(one_of_two))
    return {"state": one_of_two.state_dict(), "samples": order[2 * TAKEN + 4 :][2::3]}


if __name__ == "__main__":
    if not path_of("3-ranks").exists():
        path_of("3-ranks").write_bytes(lzma.compress(repr(record_ranks()).encode()))
    for version, cases in FILES.items():
        if not path_of(version).exists():
            text = repr({case: record(make) for case, make in cases.items()})
            path_of(version).write_bytes(lzma.compress(text.encode()))

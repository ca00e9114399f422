"""A dataset with generators or a memory of its own, under "auto" and across a resume."""

import collections
import contextlib
import copy
import functools
import itertools
import json
import os
import random
import weakref

import numpy as np
import pytest
import torch
from torch.utils import data
from torch_helpers import Samples, Stream, reseed, seed_all

import ringfeed
import ringfeed.torch
from ringfeed._loading.policies import dependence
from ringfeed.torch import DataLoader

AUTO = {"num_workers": "auto"}
MODULES = np.random.default_rng(0)


class Chance:
    rng = np.random.RandomState(0)


class Augment:
    def __init__(self):
        self.steps = [{"chance": random.Random(0)}]
        self.torchs = torch.Generator().manual_seed(0)
        self.other = np.random.RandomState(np.random.Philox(0))

    def __call__(self, index):
        own = self.steps[0]["chance"].random(), float(torch.rand((), generator=self.torchs))
        return np.array([*own, self.other.rand(), MODULES.random(), Chance.rng.rand()])


def seeds_them_all(_):
    random.seed(torch.initial_seed()), np.random.seed(torch.initial_seed() % 2**32)


def gives_a_generator(worker):
    data.get_worker_info().dataset.make.torchs = torch.Generator().manual_seed(worker)


def epochs_of(loader, count=2):
    with contextlib.closing(loader):
        return [[each.tolist() for each in loader] for _ in range(count)]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("init", [None, reseed, seeds_them_all, gives_a_generator])
def test_its_own_generators_are_seeded_for_each_batch(steer, init):
    def run(*sizes):
        steer(*sizes)
        seed_all(0)
        return epochs_of(DataLoader(Samples(16, Augment()), 2, worker_init_fn=init, **AUTO))

    expected = run(1)
    assert run(3, 2) == expected and len(np.unique(expected)) == 2 * 16 * 5


class Stateful(Samples):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Remembers(data.Dataset):
    def __init__(self, method):
        self.make = getattr(self, method)
        self.count, self.last, self.rng, self.rare = 0, None, None, []
        self.rows = [{"seen": 0} for _ in range(2000)]
        self.stream, self.parent = itertools.count(), np.random.SeedSequence(0)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.make(index)

    def counts(self, _):
        self.count += 1
        return self.count

    def mixes(self, index):
        last, self.last = self.last, index
        return last

    def rarely(self, index):
        if index == 3:
            self.rare.append(index)
        return len(self.rare)

    def by_alias(self, index):
        row = self.rows[index % 2]
        row["seen"] += 1
        return row["seen"]

    def makes_a_generator(self, _):
        if self.rng is None:
            self.rng = np.random.default_rng(0)
        return self.rng.random()

    def reads_on(self, _):
        return next(self.stream)

    def spawns(self, _):
        return self.parent.spawn(1)[0].generate_state(1)[0]

    @functools.cached_property
    def shift(self):
        return random.random()

    def draws_once(self, _):
        return self.shift

    def by_a_helper(self, index):
        return count_in(self.rare, index != 3)

    def rarely_by_a_helper(self, index):
        return count_in(self.rare, index == 3)

    def rarely_in_bulk(self, index):
        row = self.rows[0]
        if index == 3:
            row["seen"] += 1
        return row["seen"]

    def in_bulk_by_a_helper(self, index):
        return add_to(self.rows[0], index == 3)


def add_to(row, count):
    row["seen"] += count
    return row["seen"]


def count_in(seen, is_counted):
    if is_counted:
        seen.append(None)
    return len(seen)


def shards(worker):
    info = data.get_worker_info()
    info.dataset.make = functools.partial(max, worker * info.num_workers)


def sets_a_variable(worker):
    os.environ["DEVICE"] = str(worker)


@pytest.mark.parametrize(
    ("dataset", "init", "reason"),
    [
        (Stream(4), None, "is iterable"),
        (Stateful(4), None, "has a state_dict"),
        (Samples(4), None, "asks which worker"),
        (Remembers("counts"), None, "changes dataset.make.count"),
        (Remembers("mixes"), None, "changes dataset.make.last"),
        (Remembers("rarely"), None, "changes dataset.make.rare"),
        (Remembers("by_alias"), None, "changes dataset.make.rows"),
        (Remembers("makes_a_generator"), None, "changes dataset.make.rng"),
        (Remembers("by_a_helper"), None, "changes dataset.make.rare"),
        (Remembers("draws_once"), None, "changes dataset.make.shift"),
        (Remembers("spawns"), None, "parent is read on"),
        (Samples(4, lambda _: getattr(data.get_worker_info(), "id", 0)), None, "which worker"),
        (Remembers("reads_on"), None, "stream is read on"),
        (Samples(4, abs), shards, "gives each worker its own dataset.make"),
        (Samples(4, abs), sets_a_variable, "its own CPUs or environment"),
        (Samples(4, abs), ([0] * 32).__getitem__, "fails for worker 63"),
    ],
)
def test_where_a_batch_depends_on_its_worker_the_number_is_fixed(dataset, init, reason):
    seed_all(0)
    loader = DataLoader(dataset, 2, worker_init_fn=init, collate_fn=repr, **AUTO)
    with pytest.warns(UserWarning, match=f"fixed at {loader.num_workers}.*{reason}"):
        got = list(loader)
    state = loader.state_dict()
    assert reason in state["fixed_because"] and type(state["num_workers"]) is int
    seed_all(0)
    options = {"num_workers": state["num_workers"], "worker_init_fn": init, "collate_fn": repr}
    assert got == list(data.DataLoader(dataset, 2, **options))


@pytest.mark.parametrize("method", ["rarely_by_a_helper", "rarely_in_bulk"])
def test_a_change_that_shows_only_as_it_runs_is_an_error(method, steer):
    steer(1)
    with pytest.raises(ValueError, match=r"changes dataset\.make\.r.*give num_workers a number"):
        epochs_of(DataLoader(Remembers(method), 2, persistent_workers=True, **AUTO))


@pytest.mark.parametrize("method", ["rarely_in_bulk", "in_bulk_by_a_helper"])
def test_a_write_to_a_large_container_is_found_within_an_epoch(method, steer, monkeypatch):
    steer(1)
    monkeypatch.setattr(dependence, "_COSTS_BETWEEN_WALKS", 0)
    monkeypatch.setattr(dependence, "_SECONDS_BEFORE_DOUBT", 0)
    with pytest.raises(ValueError, match=r"changes dataset\.make\.rows"):
        list(DataLoader(Remembers(method), 2, **AUTO))


def test_a_dataset_that_comes_to_depend_on_its_worker_is_fixed_from_then_on():
    dataset = Samples(8, abs)
    loader = DataLoader(dataset, 2, **AUTO)
    list(loader)
    dataset.make = Remembers("counts").make
    with pytest.warns(UserWarning, match="is fixed at"):
        list(loader)


class Opens(data.Dataset):
    def __init__(self, path):
        self.path, self.file, self.epoch = path, None, 0
        self.model, self.rows = torch.nn.Linear(1, 1), ringfeed.share([{"a": 1}])
        self.files, self.boxes = [None], collections.defaultdict(list)
        self.load = ringfeed.cache(self.load)

    @functools.cached_property
    def size(self):
        return os.path.getsize(self.path)

    def __len__(self):
        return 4

    def set_epoch(self, epoch):
        self.epoch = epoch

    def load(self, index):
        if self.file is None:
            self.file = open(self.path, "rb")  # noqa: SIM115
        return os.pread(self.file.fileno(), 1, index)[0]

    def __getitem__(self, index):
        row = dict(self.rows[0])
        if self.files[0] is None:
            self.files[0] = open(self.path, "rb")  # noqa: SIM115
        row["a"] = self.load(index % self.size) + self.epoch + len(self.boxes[index])
        return row["a"]


def opens_its_own(_):
    dataset = data.get_worker_info().dataset
    dataset.file = open(dataset.path, "rb")  # noqa: SIM115


@pytest.mark.parametrize("init", [None, abs, opens_its_own])
def test_what_only_looks_like_dependence_leaves_it_free(tmp_path, init):
    (tmp_path / "bytes").write_bytes(bytes(range(4)))
    loader = DataLoader(Opens(tmp_path / "bytes"), 4, worker_init_fn=init, **AUTO)
    assert next(iter(loader)).tolist() == [0, 1, 2, 3]
    assert loader.state_dict()["num_workers"] == "auto"


def test_a_file_that_is_open_for_reading_does_not_fix_the_number(tmp_path):
    class Labelled(Opens):
        def __getitem__(self, index):
            sample = self.base[index]
            sample["label"] = self.load(index) + os.pread(self.labels.fileno(), 1, index)[0]
            return sample

    (tmp_path / "bytes").write_bytes(bytes(range(4)))
    dataset = Labelled(tmp_path / "bytes")
    dataset.base = Samples(4, lambda _: {})
    with open(dataset.path, "rb") as dataset.labels:
        loader = DataLoader(dataset, 4, **AUTO)
        assert next(iter(loader))["label"].tolist() == [0, 2, 4, 6]
    assert loader.state_dict()["num_workers"] == "auto"


class SeldomDraws(data.Dataset):
    def __init__(self, wrap):
        self.rng = np.random.default_rng(0)
        self.noise = functools.partial(np.random.Generator.random, self.rng)
        self.dice = random.Random(0)
        if wrap is not None:
            self.load = wrap(self.load)

    def __len__(self):
        return 8

    def load(self, index):
        return self.dice.random() + self.noise() if index == 5 else 0.0

    def __getitem__(self, index):
        return self.load(index) + self.rng.random()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("is_copied", [False, True])
def test_a_cached_method_changes_no_draw_and_fixes_no_number(steer, is_copied):
    def run(wrap):
        steer(1)
        seed_all(0)
        dataset = copy.copy(SeldomDraws(wrap)) if is_copied else SeldomDraws(wrap)
        return epochs_of(DataLoader(dataset, 2, persistent_workers=True, **AUTO))

    assert run(ringfeed.cache) == run(None)
    assert is_copied or run(lambda method: method) == run(None)


class Unseeded(data.Dataset):
    def __init__(self, is_lazy):
        self.rng = None if is_lazy else np.random.default_rng()
        self.torchs = torch.Generator()
        self.torchs.seed()

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if self.rng is None:
            self.rng = np.random.default_rng(0)
        return np.array([self.rng.random(), float(torch.rand((), generator=self.torchs))])


class UnseededStream(Unseeded, data.IterableDataset):
    def __iter__(self):
        return (self[each] for each in range(24))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", [DataLoader, ringfeed.Loader])
@pytest.mark.parametrize(
    ("make", "workers", "persistent"),
    [
        (functools.partial(Unseeded, False), 0, False),
        (functools.partial(Unseeded, False), 2, False),
        (functools.partial(Unseeded, False), 2, True),
        (functools.partial(Unseeded, True), 0, False),
        (functools.partial(Unseeded, True), 2, True),
        (functools.partial(UnseededStream, False), 0, False),
        (functools.partial(UnseededStream, False), 1, True),
    ],
)
def test_a_resume_restores_the_datasets_own_generators(kind, make, workers, persistent):
    old, new = (kind(make(), 2, num_workers=workers, persistent_workers=persistent) for _ in "12")
    list(old)
    batches = iter(old)
    list(itertools.islice(batches, 5))
    new.load_state_dict(json.loads(json.dumps(old.state_dict())))
    assert [[each.tolist() for each in batches], *epochs_of(old, 1)] == epochs_of(new)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_generator_that_is_seeded_between_the_load_and_the_next_epoch_stays_so(workers):
    old, new = (DataLoader(Unseeded(False), 12, num_workers=workers) for _ in "12")
    list(old)
    new.load_state_dict(old.state_dict())
    for each in (old, new):
        each.dataset.rng = np.random.default_rng(1)
    assert epochs_of(new, 1) == epochs_of(old, 1)


def test_on_another_number_of_ranks_its_draws_are_new():
    old, new = (
        ringfeed.Loader(Samples(8, Augment()), 1, num_workers=0, shard=(0, n)) for n in (2, 1)
    )
    first = next(iter(old))
    new.load_state_dict(old.state_dict())
    assert not np.any(next(iter(new)) == first)


@pytest.mark.parametrize("workers", [0, 1, "auto"])
def test_the_loader_holds_nothing_that_the_dataset_has_dropped(workers):
    dataset = Samples(4, functools.partial(np.take, np.zeros(8)))
    loader, array = DataLoader(dataset, num_workers=workers), weakref.ref(dataset.make.args[0])
    list(loader), loader.state_dict()
    dataset.make = None
    assert array() is None


def test_a_generator_that_the_new_dataset_lacks_is_warned_of():
    old, new = DataLoader(Unseeded(False), 2), DataLoader(Samples(24, abs), 2)
    next(iter(old))
    new.load_state_dict(old.state_dict())
    with pytest.warns(RuntimeWarning, match=r"generator at dataset\.rng"):
        assert len(list(new)) == 11


@pytest.mark.parametrize("workers", [0, 1, "auto"])
def test_numpys_global_generator_may_have_any_bits(workers):
    if not hasattr(np.random, "set_bit_generator"):
        pytest.skip("this NumPy has only one")
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(1))
    try:
        dataset = Samples(8, lambda _: np.random.rand())
        old, new = (DataLoader(dataset, 2, num_workers=workers) for _ in "12")
        batches = iter(old)
        next(batches)
        state = json.loads(json.dumps(old.state_dict()))
        expected = [each.tolist() for each in batches]
        new.load_state_dict(state)
        assert [each.tolist() for each in new] == expected
    finally:
        np.random.set_bit_generator(usual)


def opencv_noise(_):
    import cv2

    return cv2.randu(np.zeros(4), 0, 1)


def seeded_opencv_noise(index):
    import cv2

    cv2.setRNGSeed(random.getrandbits(31))
    return opencv_noise(index)


@pytest.mark.parametrize(("workers", "taken"), [(0, 1), (0, 4), (1, 1), (1, 4), ("auto", 1)])
@pytest.mark.parametrize("make", [opencv_noise, seeded_opencv_noise])
def test_opencvs_draws_resume_exactly_or_not_at_all(make, workers, taken):
    pytest.importorskip("cv2", reason="OpenCV is not installed")
    options = {"num_workers": workers, "persistent_workers": workers != 0}
    old, new = (DataLoader(Samples(6, make), 2, **options) for _ in "12")
    batches = iter(old)
    list(itertools.islice(batches, taken))
    state = old.state_dict()
    expected = [each.tolist() for each in batches] or epochs_of(old, 1)[0]
    new.load_state_dict(state)
    if make is opencv_noise and workers != "auto":
        with pytest.raises(ValueError, match=r"cv2\.randu draws from.*setRNGSeed"):
            list(new)
    else:
        assert epochs_of(new, 1) == [expected]

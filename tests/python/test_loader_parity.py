"""The stock loader is the specification."""

import collections
import copy
import dataclasses
import inspect
import itertools
import os
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
import torch.utils.data as stock
from helpers import run_python
from torch_helpers import (
    BatchedSamples,
    Samples,
    Stream,
    assert_same,
    image,
    mix_up,
    reseed,
    seed_all,
)

import ringfeed.torch
from ringfeed.torch import DataLoader


class CountingSampler:
    def __init__(self, length):
        self.length, self.passes = length, 0

    def __iter__(self):
        self.passes += 1
        return iter(torch.randperm(self.length).roll(self.passes).tolist())

    def __len__(self):
        return self.length


def random_arguments(seed):
    chance = random.Random(seed)
    length = chance.choice([0, 1, 7, 23, 23, 40])
    kind = chance.choice([Samples, Samples, BatchedSamples, Stream])
    options = {"dataset": kind(length), "num_workers": chance.choice([0, 1, 2, 2, 3])}
    options["batch_size"] = chance.choice([None, 1, 4, 4, 5])
    if options["batch_size"]:
        options["drop_last"] = chance.random() < 0.4
        options["collate_fn"] = chance.choice([None, None, mix_up])
    if chance.random() < 0.4:
        options["generator"] = torch.Generator().manual_seed(seed)
    if kind is not Stream and length:
        match chance.randrange(4):
            case 0:
                options["shuffle"] = True
            case 1:
                options["sampler"] = CountingSampler(length)
            case 2:
                batches = stock.BatchSampler(CountingSampler(length), 3, False)
                options |= {"batch_sampler": batches, "batch_size": 1, "drop_last": False}
    if options["num_workers"]:
        options["persistent_workers"] = chance.random() < 0.5
        options["prefetch_factor"] = chance.choice([None, 1, 3])
        options["worker_init_fn"] = chance.choice([None, reseed])
        options["timeout"] = chance.choice([0, 60])
    # With a stream that ends early in one worker, how much torch prefetches depends on timing.
    limits = [None if kind is Stream else chance.choice([None, None, 2]) for _ in range(3)]
    return options, limits


def epochs(loader_class, options, limits):
    seed_all(1)
    loader = loader_class(**options)
    batches = [list(itertools.islice(loader, limit)) for limit in limits]
    length = None if isinstance(loader.dataset, Stream) else len(loader)
    return batches, length, torch.rand(1), loader.generator and loader.generator.get_state()


@pytest.mark.parametrize("seed", range(int(os.environ.get("RINGFEED_TEST_SEEDS", "25"))))
def test_any_arguments_give_the_same_batches(seed):
    expected = epochs(stock.DataLoader, *random_arguments(seed))
    assert_same(epochs(DataLoader, *random_arguments(seed)), expected)


class SecondWorkersStream(Stream):
    def __iter__(self):
        return (torch.rand(1) for _ in range(self.length * stock.get_worker_info().id))


@pytest.mark.parametrize("prefetch", [1, 2, 3])
def test_a_worker_with_nothing_to_give_leaves_the_other_as_far_ahead_after_a_break(prefetch):
    options = {"dataset": SecondWorkersStream(20), "num_workers": 2, "prefetch_factor": prefetch}
    options["persistent_workers"] = True
    expected = epochs(stock.DataLoader, options, [10, 3])[0]
    assert_same(epochs(DataLoader, options, [10, 3])[0], expected)

    seed_all(1)
    stopped, resumed = DataLoader(**options), DataLoader(**options)
    batches = iter(stopped)
    taken = list(itertools.islice(batches, 8))
    resumed.load_state_dict(stopped.state_dict())
    taken += itertools.islice(resumed, 2)
    assert_same([taken, list(itertools.islice(resumed, 3))], expected)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_start_methods(method):
    options = {"dataset": Samples(9), "batch_size": 4, "shuffle": True, "num_workers": 1}
    options["persistent_workers"] = True
    expected = epochs(stock.DataLoader, options, [None, None])
    assert_same(
        epochs(DataLoader, options | {"multiprocessing_context": method}, [None, None]), expected
    )


def test_out_of_order_lets_batches_pass_a_slow_one():
    release = torch.multiprocessing.Event()

    def sample(index):
        assert index != 0 or release.wait(60)
        return index

    batches = iter(DataLoader(Samples(20, sample), None, num_workers=2, in_order=False))
    first = [next(batches) for _ in range(10)]
    release.set()
    assert 0 not in first
    assert sorted(first + list(batches)) == list(range(20))


def test_datapipes_are_sharded_and_shuffled_alike():
    pipe = stock.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter()
    for extra in (
        {"num_workers": 0},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
    ):
        options = {"dataset": pipe, "batch_size": 3} | extra
        assert_same(
            epochs(DataLoader, options, [None] * 2), epochs(stock.DataLoader, options, [None] * 2)
        )


def test_it_has_the_arguments_and_attributes_of_the_stock_loader():
    ours, theirs = (inspect.signature(each).parameters for each in (DataLoader, stock.DataLoader))
    assert list(ours)[: len(theirs)] == list(theirs)
    assert all(ours[name].default == each.default for name, each in theirs.items())

    loader = DataLoader(Samples(4, image), 2, num_workers=1, warn_after=5)
    assert isinstance(loader, stock.DataLoader)
    assert set(vars(loader)) >= set(vars(stock.DataLoader(Samples(4), 2, num_workers=1)))
    assert all(hasattr(loader, name) for name in list(ours)[len(theirs) : -1])
    batches = iter(loader)
    assert len(batches) == 2
    assert isinstance(batches, stock.dataloader._MultiProcessingDataLoaderIter)
    (worker,) = batches._workers
    batches._shutdown_workers()
    assert not worker.is_alive()
    for twin in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert (twin.warn_after, len(list(twin))) == (5, 2)


def test_a_subclass_may_swap_its_batch_sampler_and_iterate_for_ever():
    class Endless(DataLoader):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            object.__setattr__(self, "batch_sampler", itertools.cycle([[3, 1], [2]]))

    batches = itertools.islice(Endless(Samples(4, int), num_workers=2), 5)
    assert [batch.tolist() for batch in batches] == [[3, 1], [2], [3, 1], [2], [3, 1]]


def test_the_profiler_and_the_length_warning_still_work():
    class Liar(Stream):
        def __len__(self):
            return 1

    loader = DataLoader(Liar(2), num_workers=1)
    len(loader)
    with pytest.warns(UserWarning, match="was reported to be 1"):
        list(loader)
    with torch.autograd.profiler.profile() as profile:
        list(DataLoader(Samples(1, int), num_workers=1))
    assert any("enumerate(DataLoader)" in event.name for event in profile.function_events)


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    tensor: torch.Tensor
    note: str


class Tagged(torch.Tensor):
    pass


def tagged():
    tensor = torch.arange(20_000.0)[5:9].as_subclass(Tagged)
    tensor.label = "cat"
    return tensor


def every_type(_):
    big = torch.arange(2 * 3 * 40 * 40.0).reshape(2, 3, 40, 40)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {
            "ordered": collections.OrderedDict(b=big, a=1),
            "default": collections.defaultdict(list, a=[big]),
            "user": collections.UserDict(a=big),
            "pair": Pair(big, None),
            "record": Record(big + 1, "é"),
            "plain": ("text", None, b"bytes", {1, 2}, 3j, range(2), bytearray(b"a"), 2**80),
            "numpy": [
                big.numpy(),
                np.float32(1),
                np.array(["a"]),
                np.array([None]),
            ],
            "fortran": np.asfortranarray(big.numpy()),
            "subclass": tagged(),
            "parameter": torch.nn.Parameter(torch.ones(2)),
            "sparse": [torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()],
            "nested": torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
            "quantized": torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8),
            "narrow": [
                big.bfloat16(),
                big.to(torch.float8_e4m3fn),
                torch.ones(2).to(torch.float8_e5m2),
            ],
            "tiny": [torch.empty(0, 3), torch.tensor(5), torch.empty(0, dtype=torch.bfloat16)],
            "channels_last": big.contiguous(memory_format=torch.channels_last),
            "strided": [big[:, :, ::2], big.permute(2, 0, 3, 1)[1:], torch.ones(1).expand(3, 2)],
            "grad": torch.ones(2, requires_grad=True),
            "twice": [big, big],
        }


@pytest.mark.filterwarnings("ignore")
def test_types_survive():
    (got,) = DataLoader(
        Samples(1, every_type), None, collate_fn=lambda sample: sample, num_workers=1
    )
    expected = every_type(0)
    assert_same(got, expected)
    assert got["channels_last"].stride() == expected["channels_last"].stride()
    assert got["fortran"].flags.f_contiguous
    assert got["default"].default_factory is list
    assert got["subclass"].label == "cat"
    assert got["grad"].is_leaf
    assert got["twice"][0] is got["twice"][1]
    got["record"].tensor.add_(1)
    got["numpy"][0][0] = 1


@pytest.mark.parametrize(
    "sample",
    [
        lambda index: torch.ones(9000, dtype=torch.float32 if index else torch.float64),
        lambda index: torch.ones(9000).as_subclass(Tagged),
        lambda index: torch.ones(9000, dtype=torch.bfloat16),
        lambda index: torch.ones(90, 100).T * index,
        lambda index: [index, index / 2, index > 0, 0.5 if index else 1, np.float32(index), b"b"],
        lambda index: {
            "a": ("s", {"b": "t"}, []),
            5: Pair(np.ones(2, ">f4").astype("f2"), torch.ones(1) * 1j),
        },
        lambda index: (torch.tensor([1j]), np.zeros(2, bool), np.array(index)),
        lambda index: "text",
        lambda index: (torch.tensor(index), torch.empty(0), np.ones((100, 100)) * index),
    ],
)
def test_default_collate_gives_what_it_does_in_a_stock_worker(sample):
    options = {"dataset": Samples(3, sample), "batch_size": 3, "num_workers": 1}
    assert_same(list(DataLoader(**options)), list(stock.DataLoader(**options)))


@pytest.mark.parametrize(
    "sample",
    [
        lambda index: torch.ones(index + 1),
        lambda index: [0] * index,
        lambda index: {index: 0},
        lambda index: 2**63 * index,
        lambda index: None,
        lambda index: torch.ones(1, requires_grad=True),
    ],
)
def test_default_collate_fails_as_it_does_in_a_stock_worker(sample):
    def failure(loader_class):
        batches = iter(loader_class(Samples(2, sample), 2, num_workers=1))
        with pytest.raises(Exception, match="worker process 0") as caught:
            next(batches)
        batches._shutdown_workers()
        return caught.type, str(caught.value).splitlines()[-1]

    assert failure(DataLoader) == failure(stock.DataLoader)


def test_a_rule_added_to_default_collate_is_followed(monkeypatch):
    rules = stock._utils.collate.default_collate_fn_map
    monkeypatch.setitem(rules, int, lambda batch, collate_fn_map: sum(batch))
    assert list(DataLoader(range(4), 2, num_workers=1)) == [1, 5]


def test_a_cycle_or_a_deep_nest_survives():
    def cyclic(_):
        batch = {"x": torch.ones(2)}
        batch["self"] = batch
        return batch

    (got,) = DataLoader(Samples(1, cyclic), None, collate_fn=lambda sample: sample, num_workers=1)
    assert got["self"] is got
    assert got["x"].tolist() == [1, 1]


@pytest.mark.parametrize("kind", [ValueError, KeyError, FileNotFoundError])
def test_an_exception_has_its_type_and_traceback_and_the_epoch_goes_on(kind):
    def faulty(index):
        if index == 1:
            raise kind("bad sample")
        return index

    batches = iter(DataLoader(Samples(4, faulty), None, num_workers=2))
    assert next(batches) == 0
    with pytest.raises(
        kind,
        match=rf"(?s)^Caught {kind.__name__} in DataLoader worker process 1\.\n"
        "Original Traceback.*in faulty.*bad sample",
    ):
        next(batches)
    assert list(batches) == [2, 3]


def test_install_switches_stock_loaders_until_it_is_undone():
    options = {"dataset": Samples(9), "batch_size": 4, "shuffle": True, "num_workers": 2}
    expected = epochs(stock.DataLoader, options, [None])
    before = ringfeed.torch.stats()["batches"]
    with ringfeed.torch.install():
        assert_same(epochs(stock.DataLoader, options, [None]), expected)
        assert len(list(stock.DataLoader(Samples(2)))) == 2
    ringfeed.torch.install()
    ringfeed.torch.uninstall()
    list(stock.DataLoader(**options))
    assert ringfeed.torch.stats()["batches"] == before + 3


def test_a_script_can_be_run_with_ringfeed_installed(tmp_path):
    (tmp_path / "sibling.py").write_text("SIZE = 3")
    (tmp_path / "train.py").write_text(
        "import os, sys, torch, sibling, ringfeed.torch\n"
        "torch.multiprocessing.set_start_method('fork')\n"
        "cpus = os.sched_getaffinity(0)\n"
        "list(torch.utils.data.DataLoader(torch.ones(sibling.SIZE), num_workers=1))\n"
        "assert cpus == os.sched_getaffinity(0) and not torch.cuda.is_initialized()\n"
        "print(__name__, sys.argv[1:], ringfeed.torch.stats()['ring_bytes'])\n"
    )
    code = f"""
        import os, sys
        script = "{tmp_path}/train.py"
        os.execv(sys.executable, [sys.executable, "-m", "ringfeed.torch", script, "-x"])
    """
    assert run_python(code) == "__main__ ['-x'] 12\n"


def test_a_subclass_keeps_its_own_attributes_and_may_be_unhashable():
    class Own(DataLoader):
        capacity = property(lambda self: "mine")
        __hash__ = None

        def __init__(self, *arguments, **options):
            self.warn_after = self.close = "before"
            super().__init__(*arguments, **options)
            self.device = self.restart_workers = self.snapshot_every_n_steps = "after"

    loader = Own(range(4), 2, num_workers=1)
    loader.load_state_dict(loader.state_dict())
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
    assert (loader.capacity, loader.warn_after, loader.device) == ("mine", "before", "after")
    assert loader.stats()["batches"] == 2


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("missing", [lambda name: {}[name], lambda name: None])
def test_a_datasets_getattr_may_raise_or_give_anything(missing, workers):
    class Odd(list):
        def __getattr__(self, name):
            return missing(name)

    for kind in (DataLoader, ringfeed.Loader):
        more = {"sampler": Odd([0, 1])} if kind is DataLoader else {}
        assert list(kind(Odd([7, 8]), None, num_workers=workers, **more)) == [7, 8]

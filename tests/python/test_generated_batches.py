"""Random batches, compared with the stock loader's in all that a program can see."""

import collections
import dataclasses
import os
import random
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch_helpers import Samples

from ringfeed.torch import DataLoader

BATCHES = 5000 if "RINGFEED_TEST_FULL" in os.environ else 250
QUANTIZED = {torch.qint8, torch.qint32, torch.quint8, torch.quint4x2, torch.quint2x4}
DTYPES = sorted(
    {v for v in vars(torch).values() if isinstance(v, torch.dtype)} - QUANTIZED, key=str
)
NUMPY_DTYPES = ["f4", "i8", "u1", "?", ">i2", ">f8", "c8", "M8[s]", "U2", "i2,>f4"]
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    first: object
    second: object


class Tagged(torch.Tensor):
    pass


class Maker:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.made = []
        # Half are plain enough for the path that takes no pickle, but for one thing.
        self.oddness = self.chance.choice([0.1, 0.1, 0.6, 1])

    def is_odd(self):
        return self.chance.random() < self.oddness

    def shape(self):
        sizes = [0, 1, 1, 2, 3, 5, 40, 90] if self.is_odd() else [1, 2, 3, 40]
        return [self.chance.choice(sizes) for _ in range(self.chance.randrange(4))]

    def noise(self, size):
        return np.frombuffer(self.chance.randbytes(size), np.uint8) & 1

    def tensor(self):
        dtype = self.chance.choice(DTYPES if self.is_odd() else [torch.float32, torch.uint8])
        tensor = torch.empty(self.shape(), dtype=dtype)
        bytes_of(tensor).copy_(torch.from_numpy(self.noise(tensor.untyped_storage().nbytes())))
        return tensor

    def view(self, tensor):
        if tensor.ndim == 0 or tensor.numel() == 0:
            return tensor[None]
        axis = self.chance.randrange(tensor.ndim)
        size = tensor.shape[axis]
        start = self.chance.randrange(size)
        return self.chance.choice(
            [
                lambda: tensor.permute(self.chance.sample(range(tensor.ndim), tensor.ndim)),
                lambda: tensor.narrow(axis, start, self.chance.randint(1, size - start)),
                lambda: tensor.select(axis, start),
                lambda: tensor[..., ::2],
                lambda: tensor.unsqueeze(axis).transpose(0, -1),
                lambda: tensor.expand(3, *tensor.shape),
                lambda: tensor.unfold(axis, min(size, 2), 1),
                lambda: tensor.detach(),
                lambda: bytes_of(tensor)[start:],
            ]
        )()

    def array(self):
        dtype, shape = (
            np.dtype(self.chance.choice(NUMPY_DTYPES if self.is_odd() else "fB")),
            self.shape(),
        )
        array = np.zeros(shape, dtype)
        array[...] = self.noise(array.size).reshape(shape)
        odd = [array.T, array[..., None], np.broadcast_to(array, (2, *shape))]
        return (
            self.chance.choice([*odd, array[::-1] if shape else array]) if self.is_odd() else array
        )

    def leaf(self):
        tensors = [each for each in self.made if type(each) is torch.Tensor]
        if self.made and self.is_odd() and self.chance.random() < 0.3:
            return self.chance.choice(self.made)
        if self.chance.random() < 0.25:
            return self.array()
        if self.is_odd():
            tensor = self.view(self.chance.choice([*tensors, self.tensor()]))
            return self.view(tensor) if self.is_odd() else tensor
        plain = [lambda: 2**70, lambda: np.float32(2), lambda: {1, 2}] if self.is_odd() else []
        return self.chance.choice([self.tensor] * 4 + [lambda: "text", *plain])()

    def value(self, depth):
        if depth == 0 or self.chance.random() < 0.2:
            value = self.leaf()
        else:
            first, second = self.value(depth - 1), self.value(depth - 1)
            kinds = [[first, second], (first, second), {"a": first, 2: second}]
            if self.is_odd():
                kinds += [Pair(first, second), Record(first, second)]
                kinds += [collections.OrderedDict(b=first, a=second)]
                kinds += [[first, torch.ones(2, 3).T.as_subclass(Tagged), second]]
                kinds += [[first, torch.nn.Parameter(torch.ones(2)), second]]
            value = self.chance.choice(kinds)
        self.made.append(value)
        return value


def bytes_of(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def elements_of(tensor):
    """A view of each element's bytes, which works for every dtype."""
    size = tensor.element_size()
    strides = [step * size for step in tensor.stride()]
    offset = tensor.storage_offset() * size if tensor.numel() else 0
    return bytes_of(tensor).as_strided([*tensor.shape, size], [*strides, 1], offset)


def look_at(value, met, arrays):
    """All that can be seen of it without writing. `arrays` gets each array and tensor once."""
    if isinstance(value, str | int | set | np.generic):
        return type(value), value
    if not isinstance(value, tuple):
        if id(value) in met:
            return "the same as", met[id(value)]
        met[id(value)] = len(met)
    if isinstance(value, torch.Tensor):
        arrays.append(elements_of(value).numpy())
        layout = value.dtype, value.shape, value.stride(), value.requires_grad
        return type(value), layout, arrays[-1].tobytes()
    if isinstance(value, np.ndarray):
        arrays.append(value)
        strides = value.strides if value.size else None
        return value.dtype.descr, value.shape, strides, value.tobytes()
    members = vars(value) if isinstance(value, Record) else value
    pairs = members.items() if isinstance(members, dict) else enumerate(members)
    return type(value), [(key, look_at(each, met, arrays)) for key, each in pairs]


def behaviour_of(batch, writes):
    """Also what a write to each array does to the others."""
    arrays = []
    seen = [look_at(batch, {}, arrays)]
    for number, array in enumerate(arrays if writes else ()):
        array[...] = number + 2
        seen.append([hash(each.tobytes()) for each in arrays])
    return seen


def batches_of(kind, dataset, **options):
    return kind(dataset, None, collate_fn=lambda sample: sample, num_workers=1, **options)


@pytest.mark.timeout(1800)
@pytest.mark.filterwarnings("ignore")
def test_generated_batches_arrive_as_from_the_stock_loader():
    dataset = Samples(BATCHES, lambda seed: Maker(seed).value(seed % 4))
    ours = batches_of(DataLoader, dataset)
    pairs = zip(ours, batches_of(torch.utils.data.DataLoader, dataset), strict=True)
    for seed, (got, expected) in enumerate(pairs):
        # From Python 3.14 the stock loader keeps an array read-only. Ours are always writable.
        look_at(expected, {}, arrays := [])
        writes = all(each.flags.writeable for each in arrays)
        assert behaviour_of(got, writes) == behaviour_of(expected, writes), f"seed {seed}"


@pytest.mark.filterwarnings("ignore")
def test_every_dtype_arrives_alone_too():
    dataset = Samples(len(DTYPES), lambda index: torch.empty(4, dtype=DTYPES[index]))
    assert [each.dtype for each in batches_of(DataLoader, dataset)] == DTYPES


@pytest.mark.parametrize(
    ("view", "elements"),
    [
        (lambda: torch.rand(256, 256).expand(64, 1, 256, 256), 256 * 256),
        (lambda: torch.rand(100_000).unfold(0, 500, 1), 100_000),
        (lambda: torch.rand(1000, 1000)[:, 7], 1000),
        (lambda: torch.rand(1000, 1000)[7], 1000),
        (lambda: torch.rand(4, 3, 64, 64).to(memory_format=torch.channels_last), 4 * 3 * 64 * 64),
    ],
    ids=["expand", "unfold", "column", "row", "channels last"],
)
def test_a_view_keeps_its_strides_and_only_its_own_memory_is_sent(view, elements):
    tensor = view()
    loader = batches_of(DataLoader, [tensor])
    (got,) = loader
    assert (got.stride(), loader.stats()["ring_bytes"]) == (tensor.stride(), 4 * elements)
    assert torch.equal(got, tensor)


def test_lazy_signs_keep_their_values():
    numbers = torch.tensor([1 + 2j, 3j])
    (got,) = batches_of(DataLoader, [(numbers, numbers.conj(), numbers.conj().imag)])
    assert [each.tolist() for each in got] == [[1 + 2j, 3j], [1 - 2j, -3j], [-2, -3]]


class Locked:
    def __init__(self, ids):
        self.ids, self.lock = ids, threading.Lock()


def test_reducers_registered_with_multiprocessing_are_used(monkeypatch):
    reducers = ForkingPickler._extra_reducers
    monkeypatch.setitem(reducers, Locked, lambda each: (Locked, (each.ids,)))
    loader = DataLoader(range(4), 2, num_workers=1, collate_fn=Locked)
    assert [batch.ids for batch in loader] == [[0, 1], [2, 3]]
    monkeypatch.setitem(reducers, torch.Tensor, lambda each: (list, (each.tolist(),)))
    assert list(DataLoader(range(4), 2, num_workers=1)) == [[0, 1], [2, 3]]


def test_a_descriptor_from_a_worker_arrives_working():
    def sample(_):
        ours, theirs = torch.multiprocessing.Pipe()
        ours.send("hello")
        return theirs

    (connection,) = batches_of(DataLoader, Samples(1, sample))
    assert connection.recv() == "hello"

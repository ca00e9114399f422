"""Datasets that a spawned worker can import, and an exact comparison of batches."""

import dataclasses
import random
from collections.abc import Mapping

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(got, torch.Tensor):
        assert (got.dtype, got.layout) == (expected.dtype, expected.layout)
        assert (got.requires_grad, got.is_nested) == (expected.requires_grad, expected.is_nested)
        if got.is_nested:
            assert_same(list(got.unbind()), list(expected.unbind()))
        else:
            assert got.shape == expected.shape
            assert torch.equal(_bits(got), _bits(expected))
    elif isinstance(got, np.ndarray):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert np.array_equal(got, expected)
    elif isinstance(got, Mapping):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(got, list | tuple):
        assert len(got) == len(expected)
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif dataclasses.is_dataclass(got):
        assert_same(vars(got), vars(expected))
    else:
        assert got == expected


def _bits(tensor):
    tensor = tensor.detach().as_subclass(torch.Tensor) if tensor.layout is torch.strided else tensor
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    return dense.reshape(-1).view(torch.uint8) if dense.numel() else torch.empty(0)


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def random_sample(index):
    """It shows every generator's state, and which worker made it."""
    info = get_worker_info()
    return {
        "index": index,
        "image": torch.rand(3, 64, 64),
        "draws": (random.random(), np.random.rand(2)),
        "worker": [-1] * 3 if info is None else [info.id, info.num_workers, info.seed],
        "path": f"{index}.jpg",
    }


@dataclasses.dataclass
class Samples(Dataset):
    length: int
    make: object = random_sample

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


class BatchedSamples(Samples):
    def __getitems__(self, indices):
        return [self.make(-index) for index in indices]


@dataclasses.dataclass
class Stream(IterableDataset):
    """Each worker has a stream of another length."""

    length: int

    def __iter__(self):
        info = get_worker_info()
        for index in range(self.length // (1 if info is None else 1 + 2 * info.id)):
            yield random_sample(index)


def image(index):
    return torch.full((3, 64, 64), float(index)), index


def reseed(worker):
    np.random.seed(np.random.randint(1000) + worker)


def mix_up(samples):
    batch = torch.utils.data.default_collate(samples)
    batch["image"] = 0.3 * batch["image"] + 0.7 * batch["image"].roll(1, 0)
    return batch

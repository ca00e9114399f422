"""What the loaders are asked to load. Samples are in memory."""

import gzip
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import default_collate

FASHION = "/usr/share/datasets/fashion-mnist/train-{}-ubyte.gz"


class Samples(Protocol):
    def __getitem__(self, index: int) -> Any: ...

    def indices_of(self, arrays: list[np.ndarray]) -> list[int]:
        """Which samples a batch was made of, with -1 for one that is unknown."""


@dataclass
class Workload:
    samples: Samples
    batch_size: int
    batches: int
    """In one measurement: about a second's worth for the stock loader."""
    collate: Callable[[Any], Any] = default_collate
    length: int = 60_000

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.samples[index]

    def load(self, indices: list[int]) -> Any:
        return self.collate([self.samples[index] for index in indices])


class Images:
    def __init__(self, dtype: torch.dtype) -> None:
        self.images = [torch.randint(0, 256, (3, 224, 224)).to(dtype) for _ in range(64)]

    def __getitem__(self, index: int) -> Any:
        return self.images[index % 64], index

    def indices_of(self, arrays: list[np.ndarray]) -> list[int]:
        return arrays[1].tolist()


class Tokens:
    def __init__(self) -> None:
        self.rows = [[torch.randint(0, 50_000, (1024,)) for _ in range(256)] for _ in range(3)]

    def __getitem__(self, index: int) -> Any:
        ids, mask, labels = (rows[index % 256] for rows in self.rows)
        return {"input_ids": ids, "attention_mask": mask, "labels": labels}

    def indices_of(self, arrays: list[np.ndarray]) -> list[int]:
        return _find(arrays[1], (ids.numpy() for ids in self.rows[0]))


class Fashion:
    def __init__(self) -> None:
        with gzip.open(FASHION.format("images-idx3")) as file:
            pixels = np.frombuffer(file.read(), np.uint8, offset=16)
        with gzip.open(FASHION.format("labels-idx1")) as file:
            self.labels = list(file.read()[8:])
        self.images = torch.from_numpy(pixels.reshape(-1, 1, 28, 28) / np.float32(255))

    def __getitem__(self, index: int) -> Any:
        return self.images[index], self.labels[index]

    def indices_of(self, arrays: list[np.ndarray]) -> list[int]:
        return _find(arrays[0], self.images.numpy())


def _find(rows: np.ndarray, known: Iterable[np.ndarray]) -> list[int]:
    indices = {hash(row.tobytes()): index for index, row in enumerate(known)}
    return [indices.get(hash(row.tobytes()), -1) for row in rows]


def mix_up(samples: list[Any]) -> Any:
    images, labels = default_collate(samples)
    # As torchvision's MixUp does it.
    return images.roll(1, 0).mul_(0.3).add_(images.mul(0.7)), labels


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "float32": lambda: Workload(Images(torch.float32), 64, 24),
    "uint8": lambda: Workload(Images(torch.uint8), 64, 80),
    "tokens": lambda: Workload(Tokens(), 8, 600),
    "fashion": lambda: Workload(Fashion(), 64, 600),
    "mixup": lambda: Workload(Images(torch.float32), 64, 12, mix_up),
}

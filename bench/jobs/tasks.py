"""What the peers' workers call. It is apart, so that a spawned one imports no other loader."""

from collections.abc import Callable
from typing import Any

import torch

Collate = Callable[[list[Any]], Any]


def load_batch(dataset: Any, collate: Collate, indices: list[int]) -> Any:
    return collate([dataset[index] for index in indices])


def collate_to_numpy(collate: Collate, samples: list[Any]) -> Any:
    """Grain puts NumPy arrays in shared memory, and would pickle tensors."""
    return [each.numpy() for each in collate(samples)]


def use_one_thread(*_: int) -> None:
    torch.set_num_threads(1)

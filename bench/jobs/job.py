"""What a job is. Each kind has a module, so that a spawned worker imports only what it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import default_collate

PAGE = 4096
"""A trainer reads a word in every so many bytes."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """A batch is a sequence of arrays. The last has the samples' numbers, in place of labels."""

    dataset: Callable[[], Any]
    dataset_with_options: Callable[[], Any]
    """With `cache` or `share`, where ringfeed's docs advise one."""
    samples: int
    """A multiple of the batch size."""
    batch_size: int
    epochs: int
    collate: Callable[[list[Any]], Any] = default_collate
    shuffle: bool = True
    start_method: str = "fork"
    width: int = 2
    """How many threads or processes it calls for."""
    has_slow_samples: bool = False
    """Whether a sample takes long enough to be a task of its own."""
    waits: bool = False

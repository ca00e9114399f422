"""What a worker does for a ringfeed.Loader."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _arrays
from .._errors import BadValue
from . import worker
from .position import get_plain_random, set_plain_random
from .protocol import Fetcher


def collate(samples: Sequence[Any]) -> Any:
    """Makes a batch: stacks arrays and numbers, in the samples' own dicts, lists and tuples.

    In a worker, large arrays are stacked straight into shared memory. Other values make a list.
    """
    first = samples[0]
    if isinstance(first, str | bytes):
        return list(samples)
    if isinstance(first, int | float | complex | np.generic):
        return np.array(samples)
    if isinstance(first, Mapping):
        _require_alike(samples, "keys", lambda sample: sample.keys())
        return {key: collate([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple | list):
        _require_alike(samples, "lengths", len)
        columns = [collate(column) for column in zip(*samples, strict=True)]
        return getattr(first, "_make", tuple if isinstance(first, tuple) else list)(columns)
    if not hasattr(first, "__array__"):
        return list(samples)

    arrays = [np.asarray(sample) for sample in samples]
    _require_alike(arrays, "shapes", lambda array: array.shape)
    dtype = np.result_type(*{array.dtype for array in arrays})
    allocate = worker.allocate if _arrays.wire_name(dtype) else None
    return np.stack(arrays, out=_arrays.empty((len(arrays), *arrays[0].shape), dtype, allocate))


def _require_alike(samples: Sequence[Any], what: str, measure: Callable[[Any], Any]) -> None:
    expected = measure(samples[0])
    for sample in samples:
        if measure(sample) != expected:
            raise BadValue(
                f"the samples of a batch have different {what}, {expected} and {measure(sample)}; "
                "make them alike, or give a collate_fn that pads them"
            )


@dataclass
class NumpyJob:
    dataset: Any
    iterable: bool
    batch_size: int | None
    drop_last: bool
    collate_fn: Callable[[Any], Any] | None
    seed: int
    num_workers: int
    shard: tuple[int, int]
    worker_init_fn: Callable[[int], None] | None
    _share: tuple[int, int] = (0, 1)
    _strided: bool = False

    def start(self, number: int) -> None:
        index, count = self.shard
        workers = max(self.num_workers, 1)
        self._share = number * count + index, workers * count
        if self.iterable and hasattr(self.dataset, "for_worker"):
            self.dataset = self.dataset.for_worker(*self._share)
            self._strided = False
        else:
            self._strided = self.iterable
        if self.worker_init_fn is not None and self.num_workers:
            self.worker_init_fn(number)

    def make_fetcher(self, epoch: int) -> Fetcher:
        if self.num_workers:
            # Those that take turns at one stream must all see the same one.
            entropy = [self.seed, epoch, 0 if self._strided else self._share[0]]
            words = np.random.SeedSequence(entropy).generate_state(4)
            np.random.seed(words)
            random.seed(words.tobytes())
        if self.iterable:
            return _StreamFetcher(self, self._share if self._strided else (0, 1))
        return _IndexFetcher(self)

    def make_batch(self, samples: list[Any]) -> Any:
        if self.batch_size is None:
            return samples[0] if self.collate_fn is None else self.collate_fn(samples[0])
        return (self.collate_fn or collate)(samples)

    def get_random(self) -> Any:
        return get_plain_random()

    def set_random(self, state: Any) -> None:
        set_plain_random(state)


@dataclass
class _IndexFetcher:
    job: NumpyJob

    def fetch(self, indices: list[int]) -> Any:
        source = self.job.dataset
        try:
            if hasattr(source, "__getitems__"):
                return self.job.make_batch(source.__getitems__(indices))
            return self.job.make_batch([source[index] for index in indices])
        except StopIteration as error:
            raise RuntimeError("the source or collate_fn raised StopIteration") from error


class _StreamFetcher:
    """Keeps batch `index` of every `count`, and reads past the others."""

    def __init__(self, job: NumpyJob, share: tuple[int, int]) -> None:
        self._job = job
        self._before, self._after = share[0], share[1] - share[0] - 1
        self.dataset_iter: Iterator[Any] = iter(job.dataset)
        self.ended = False

    def fetch(self, _: Any) -> Any:
        size = self._job.batch_size or 1
        samples = [] if self.ended else self._read(self._before * size, size)
        self.ended = len(samples) < size
        if not samples or (self.ended and self._job.drop_last):
            raise StopIteration
        # A whole round is read each time, so that the source's state says where this one is.
        if not self.ended:
            self._read(self._after * size, 0)
        return self._job.make_batch(samples)

    def _read(self, skipped: int, kept: int) -> list[Any]:
        return list(itertools.islice(self.dataset_iter, skipped, skipped + kept))

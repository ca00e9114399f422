"""A loader that needs only NumPy."""

import copy
import itertools
import multiprocessing
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from ._errors import BadType, BadValue
from ._loading import state as envelope
from ._loading import stats
from ._loading.feed import Feed
from ._loading.inline import InlineFeed, Mover
from ._loading.numpy_job import NumpyJob
from ._loading.pool import Options
from ._options import check_loader_options, count_option

_KIND = "ringfeed.Loader"
_Self = TypeVar("_Self", bound="Loader")


class Loader:
    """Batches of NumPy or device arrays, made by worker processes. Each iter() is the next epoch.

    `source` has `__len__` and `__getitem__`, or is iterable. Workers share an iterable one by
    `source.for_worker(index, count)` if it has that; otherwise each reads all of it, and keeps
    every `count`th batch.

    Args:
        batch_size: None gives the samples one by one.
        seed: With the epoch, it decides the shuffle, and seeds `random` and NumPy in each worker.
        collate_fn: Makes a batch of a list of samples. The default is `ringfeed.collate`.
        device: As for a Receiver: arrays arrive as DeviceTensor.
        shard: (index, count): this loader gives that share of the source, as one rank of a job.

    The rest are as for `ringfeed.torch.DataLoader`.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int | None = 1,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        num_workers: int = 1,
        collate_fn: Callable[[Any], Any] | None = None,
        device: str | None = None,
        shard: tuple[int, int] = (0, 1),
        prefetch_factor: int = 2,
        persistent_workers: bool = False,
        in_order: bool = True,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        warn_after: float | None = 60.0,
        restart_workers: int = 0,
        snapshot_every_n_steps: int | None = 1,
        capacity: int | str | None = None,
    ) -> None:
        iterable = not (hasattr(source, "__getitem__") and hasattr(source, "__len__"))
        if iterable and not hasattr(source, "__iter__"):
            raise BadType(f"a {type(source).__name__} can be neither indexed nor iterated over")
        if iterable and shuffle:
            raise BadValue("an iterable source cannot be shuffled here; let it shuffle itself")
        for name, value in (("batch_size", batch_size), ("prefetch_factor", prefetch_factor)):
            if count_option(name, value) == 0:
                raise BadValue(f"{name} is 0; make it 1 or more")
        if not 0 <= shard[0] < shard[1] or timeout < 0:
            raise BadValue(
                f"shard is {shard} and timeout {timeout}; give (index, count) and seconds"
            )
        count_option("num_workers", num_workers)
        count_option("seed", seed, 64)
        check_loader_options(warn_after, restart_workers, snapshot_every_n_steps, capacity)
        if isinstance(multiprocessing_context, str):
            multiprocessing_context = multiprocessing.get_context(multiprocessing_context)

        self._job = NumpyJob(
            source,
            iterable,
            batch_size,
            drop_last,
            collate_fn,
            seed,
            num_workers,
            shard,
            worker_init_fn,
        )
        self._options = Options(
            title="Loader",
            workers=num_workers,
            context=multiprocessing_context or multiprocessing,
            prefetch=prefetch_factor,
            in_order=in_order,
            persistent=persistent_workers,
            timeout=timeout,
            warn_after=warn_after,
            restarts=restart_workers,
            snapshot_interval=snapshot_every_n_steps,
            rank=shard[0],
            device=device,
            capacity=capacity,
        )
        self._shuffle = shuffle
        self._next_epoch = 0
        self._latest: _Epoch | None = None
        self._loaded: dict[str, Any] | None = None
        self._kept: _Workers | None = None

    def __len__(self) -> int:
        if self._job.iterable:
            raise BadType("a loader of an iterable source has no len()")
        index, count = self._job.shard
        return _count_batches(len(range(index, len(self._job.dataset), count)), self._job)

    def __iter__(self) -> Iterator[Any]:
        saved = self._loaded and self._loaded["epoch"]
        self._loaded = None
        if saved is not None and not saved["finished"]:
            return self._begin(saved["number"], saved)
        if saved is not None and (self._options.persistent or not self._options.workers):
            self._begin(saved["number"], saved)  # The source's state lives on into the next epoch.
        return self._begin(self._next_epoch, None)

    def set_epoch(self, epoch: int) -> None:
        """Says which epoch the next iter() is, unless that resumes one."""
        self._next_epoch = count_option("epoch", epoch, 64) or 0

    def stats(self) -> dict[str, Any]:
        """Totals since the loader was made: what it moved, and which side waited for which."""
        return stats.of(self).report()

    def state_dict(self) -> dict[str, Any]:
        """Where the latest epoch stands, after the batches that have been taken."""
        if self._loaded is not None:
            return copy.deepcopy(self._loaded)
        if self._options.snapshot_interval is None:
            raise BadValue("this loader keeps no state; set snapshot_every_n_steps")
        epoch = self._latest and copy.deepcopy(self._latest.state())
        return envelope.wrap(
            _KIND,
            self._options.workers,
            next_epoch=self._next_epoch,
            epoch=epoch,
            order=self._order(),
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Makes the next iter() go on from there."""
        envelope.check(state_dict, _KIND, self._options.workers)
        if state_dict["order"] != self._order():
            raise BadValue(
                f"the state was saved with {state_dict['order']}, and this loader has "
                f"{self._order()}; make them the same"
            )
        self.close()
        self._loaded = copy.deepcopy(state_dict)
        self._next_epoch = state_dict["next_epoch"]

    def close(self) -> None:
        """Ends the workers of the latest epoch, persistent or not. iter() starts new ones."""
        if self._latest is not None:
            self._latest.feed.close()
        self._kept = None

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _order(self) -> dict[str, Any]:
        job = self._job
        return {
            "samples": None if job.iterable else len(job.dataset),
            "batch_size": job.batch_size,
            "shuffle": self._shuffle,
            "seed": job.seed,
            "shard": list(job.shard),
        }

    def _begin(self, number: int, saved: dict[str, Any] | None) -> Iterator[Any]:
        workers = self._kept
        if workers is None or workers.feed.closed:
            workers = _Workers(self._job, self._options, stats.of(self))
        if self._options.persistent:
            self._kept = workers
        drawn = saved["drawn"] if saved else 0
        self._latest = _Epoch(number, self._batches(number, drawn), drawn, workers.feed)
        workers.feed.begin(self._latest, number, saved and saved["feed"])
        self._next_epoch = number + 1
        return workers

    def _batches(self, epoch: int, first: int) -> Iterator[Any]:
        job = self._job
        if job.iterable:
            return itertools.repeat(None)
        order = np.arange(len(job.dataset))
        if self._shuffle:
            # RandomState's sequence is frozen, so a saved state outlasts an upgrade of NumPy.
            np.random.RandomState(
                np.random.SeedSequence([job.seed, epoch]).generate_state(4)
            ).shuffle(order)
        order = order[job.shard[0] :: job.shard[1]]
        size = job.batch_size or 1
        numbers = range(first, _count_batches(len(order), job))
        return (order[nth * size : (nth + 1) * size].tolist() for nth in numbers)


def _count_batches(samples: int, job: NumpyJob) -> int:
    size = job.batch_size or 1
    return samples // size if job.drop_last else -(-samples // size)


class _Epoch:
    """Counts the batches that a feed draws."""

    def __init__(
        self, number: int, batches: Iterator[Any], drawn: int, feed: Feed | InlineFeed
    ) -> None:
        self.feed = feed
        self._number = number
        self._batches = batches
        self._drawn = drawn

    def __iter__(self) -> "_Epoch":
        return self

    def __next__(self) -> Any:
        indices = next(self._batches)
        self._drawn += 1
        return indices

    def state(self) -> dict[str, Any]:
        return {
            "number": self._number,
            "drawn": self._drawn,
            "finished": self.feed.finished,
            "feed": self.feed.state(),
        }


class _Workers:
    """The iterator. The workers end when it is dropped."""

    def __init__(self, job: NumpyJob, options: Options, totals: stats.Stats) -> None:
        self.feed: Feed | InlineFeed
        if options.workers:
            self.feed = Feed(job, options, totals)
        else:
            job = copy.copy(job)
            job.start(0)
            self.feed = InlineFeed(job, Mover(options.device) if options.device else None)
        weakref.finalize(self, self.feed.close)

    def __iter__(self) -> "_Workers":
        return self

    def __next__(self) -> Any:
        return self.feed.take()

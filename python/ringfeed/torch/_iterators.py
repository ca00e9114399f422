"""The iterators. They inherit torch's handling of seeds and samplers, and pass for torch's."""

import contextlib
import functools
import multiprocessing
import weakref
from dataclasses import dataclass
from typing import Any

from torch.autograd import profiler
from torch.utils.data import IterDataPipe, MapDataPipe, _DatasetKind, dataloader, graph_settings
from torch.utils.data._utils import pin_memory

from .._errors import BadValue
from .._loading import stats
from .._loading.feed import Feed
from .._loading.inline import InlineFeed, Mover
from .._loading.pool import Options
from . import _devices, _random
from ._job import TorchJob
from ._sampling import Sampling

State = dict[str, Any]


@dataclass(frozen=True)
class Extras:
    """The options that torch's loader does not have."""

    device: Any = None
    warn_after: float | None = 60.0
    restart_workers: int = 0
    snapshot_every_n_steps: int | None = None
    capacity: int | str | None = None


@dataclass
class Progress:
    """All that an epoch's state is taken from. It outlives its iterator, but not its workers."""

    feed: Feed | InlineFeed
    sampling: Sampling
    base_seed: int
    shared_seed: int | None

    def state(self) -> State:
        return {
            "finished": self.feed.finished,
            "base_seed": self.base_seed,
            "shared_seed": self.shared_seed,
            "sampling": self.sampling.state(),
            "feed": self.feed.state(),
        }


class _Iterator(dataloader._BaseDataLoaderIter):
    _feed: Feed | InlineFeed

    def __init__(self, loader: Any, extras: Extras, state: State | None) -> None:
        # The epoch that is resumed has drawn its seeds already.
        with contextlib.nullcontext() if state is None else _random.global_preserved():
            self._sampling = Sampling(loader)
            dataloader._BaseDataLoaderIter.__init__(self, loader)
        self._sampling.iterator = self._sampler_iter
        if state is not None:
            self._base_seed, self._shared_seed = state["base_seed"], state["shared_seed"]
            self._sampling.resume(state["sampling"])
        self._extras = extras
        self._device = _devices.drain_device(extras.device)
        self._pin_memory = self._pin_memory and self._device is None
        self._has_extra_checks = False

    def __next__(self) -> Any:
        # torch's own opens a profiler range, which costs more than a small batch does.
        if self._has_extra_checks or profiler._is_profiler_enabled:
            return dataloader._BaseDataLoaderIter.__next__(self)
        batch = self._next_data()
        self._num_yielded += 1
        return batch

    def _next_data(self) -> Any:
        return self._feed.take()

    def _job(self, worker_init_fn: Any) -> TorchJob:
        return TorchJob(
            dataset=self._dataset,
            iterable=self._dataset_kind == _DatasetKind.Iterable,
            auto_collation=self._auto_collation,
            collate_fn=self._collate_fn,
            drop_last=self._drop_last,
            num_workers=self._num_workers,
            base_seed=int(self._base_seed),
            worker_init_fn=worker_init_fn,
            shared_seed=self._shared_seed,
        )

    def _begin(self, loader: Any, argument: Any, state: State | None) -> None:
        self._has_extra_checks = self._IterableDataset_len_called is not None
        self._feed.begin(self._sampling, argument, state and state["feed"])
        if hasattr(loader, "_ringfeed_progress"):
            progress = Progress(self._feed, self._sampling, int(self._base_seed), self._shared_seed)
            loader._ringfeed_progress = progress

    def _is_datapipe(self) -> bool:
        return isinstance(self._dataset, IterDataPipe | MapDataPipe)


class WorkersIterator(_Iterator, dataloader._MultiProcessingDataLoaderIter):
    _feed: Feed

    def __init__(self, loader: Any, extras: Extras, state: State | None = None) -> None:
        if loader.prefetch_factor < 1:
            raise BadValue("prefetch_factor must be greater than 0 when there are workers")
        super().__init__(loader, extras, state)
        self._prefetch_factor = loader.prefetch_factor
        init = loader.worker_init_fn
        if self._is_datapipe():
            sharding = dataloader._sharding_worker_init_fn
            init = functools.partial(sharding, init, self._world_size, self._rank)
        options = Options(
            title="DataLoader",
            workers=self._num_workers,
            context=loader.multiprocessing_context or multiprocessing,
            prefetch=loader.prefetch_factor,
            in_order=getattr(loader, "in_order", True),
            persistent=self._persistent_workers,
            timeout=self._timeout,
            warn_after=extras.warn_after,
            restarts=extras.restart_workers,
            snapshot_interval=extras.snapshot_every_n_steps,
            rank=self._rank,
            device=self._device,
            capacity=extras.capacity,
            receiver_class=_devices.TorchReceiver,
            finish=_devices.pinner(self._pin_memory_device) if self._pin_memory else None,
        )
        self._feed = Feed(self._job(init), options, stats.of(loader))
        self._close = weakref.finalize(self, self._feed.close)
        if state is None:
            self._reset(loader, first_iter=True)
        else:
            self._begin(loader, self._shared_seed, state)

    @property
    def _workers(self) -> list[Any]:  # type: ignore[override]
        return [each.process for each in self._feed.pool.workers]

    @property
    def _shutdown(self) -> bool:  # type: ignore[override]
        return self._feed.closed

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        if self._shutdown:
            # Persistent workers that were closed, or one of which died, all start again.
            self.__init__(loader, self._extras)  # type: ignore[misc]
            return
        self._sampling = Sampling(loader)
        dataloader._BaseDataLoaderIter._reset(self, loader, first_iter)
        self._sampling.iterator = self._sampler_iter
        self._begin(loader, None if first_iter else self._shared_seed, None)

    def _shutdown_workers(self) -> None:
        self._close()

    def __del__(self) -> None:
        """torch's would look for its queues. The finalizer does the work, and at exit too."""


class InlineIterator(_Iterator, dataloader._SingleProcessDataLoaderIter):
    def __init__(self, loader: Any, extras: Extras, state: State | None = None) -> None:
        if loader.timeout != 0:
            raise BadValue("a timeout needs workers; set num_workers, or leave timeout 0")
        super().__init__(loader, extras, state)
        if self._is_datapipe():
            graph_settings.apply_sharding(loader.dataset, self._world_size, self._rank)
        finish: Any = None
        if self._device is not None:
            finish = Mover(self._device, _devices.TorchReceiver)
        elif self._pin_memory:
            finish = functools.partial(pin_memory.pin_memory, device=self._pin_memory_device)
        self._feed = InlineFeed(self._job(None), finish)
        self._begin(loader, None if state is None else self._shared_seed, state)

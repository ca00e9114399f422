"""The DataLoader."""

import copy
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch.utils.data

from .._errors import BadValue
from .._loading import state as envelope
from .._loading import stats
from .._options import check_loader_options
from . import _devices, _random
from ._iterators import Extras, InlineIterator, Progress, State, WorkersIterator
from ._sampling import Sampling

_T_co = TypeVar("_T_co", covariant=True)
_KIND = "ringfeed.torch.DataLoader"
_TORCH_HAS_IN_ORDER = "in_order" in inspect.signature(torch.utils.data.DataLoader).parameters


class DataLoader(torch.utils.data.DataLoader[_T_co]):
    """torch's DataLoader, with the same arguments and the same batches, over shared memory.

    Args:
        device: Delivers tensors on this device, like "cuda", copied there straight from the
            workers' memory and ready for the current stream.
        warn_after: Seconds of waiting for a batch before a warning shows where its worker is.
        restart_workers: How many workers that die or time out may be replaced in each epoch.
        snapshot_every_n_steps: How often a worker notes its state for `state_dict()`, in its own
            batches; resuming fetches again those since. None: never.
        capacity: The most shared memory for each worker, like "1GiB".
    """

    _ringfeed_progress: Progress | None = None
    _ringfeed_loaded: State | None = None
    _ringfeed_random_at_load: Any = None

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[_T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: str | torch.device | None = None,
        warn_after: float | None = 60.0,
        restart_workers: int = 0,
        snapshot_every_n_steps: int | None = 1,
        capacity: int | str | None = None,
        **newer_options: Any,
    ) -> None:
        check_loader_options(warn_after, restart_workers, snapshot_every_n_steps, capacity)
        _devices.check_device(device)
        if _TORCH_HAS_IN_ORDER:
            newer_options["in_order"] = in_order
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            **newer_options,
        )
        # Under their parameters' names, as Lightning rebuilds a loader from those.
        self.in_order = in_order
        self.device = device
        self.warn_after = warn_after
        self.restart_workers = restart_workers
        self.snapshot_every_n_steps = snapshot_every_n_steps
        self.capacity = capacity

    def stats(self) -> dict[str, Any]:
        """Totals since the loader was made: what it moved, and which side waited for which."""
        return stats.of(self).report()

    def close(self) -> None:
        """Ends the workers of the latest epoch, persistent or not. iter() starts new ones."""
        if self._ringfeed_progress is not None:
            self._ringfeed_progress.feed.close()
        self._iterator = None

    def state_dict(self) -> State:
        """Where the latest epoch stands, after the batches that have been taken."""
        if self._ringfeed_loaded is not None:
            return copy.deepcopy(self._ringfeed_loaded)
        if self.snapshot_every_n_steps is None:
            raise BadValue("this loader keeps no state; set snapshot_every_n_steps")
        progress = self._ringfeed_progress
        epoch = None if progress is None else copy.deepcopy(progress.state())
        return envelope.wrap(_KIND, self.num_workers, random=_random.get_global(), epoch=epoch)

    def load_state_dict(self, state_dict: State) -> None:
        """Makes the next iter() go on from there."""
        if state_dict == {}:
            return
        envelope.check(state_dict, _KIND, self.num_workers)
        self.close()
        self._ringfeed_loaded = copy.deepcopy(state_dict)
        self._ringfeed_random_at_load = _random.get_global()

    def _get_iterator(self) -> Any:
        state = self._ringfeed_loaded
        if state is None:
            return self._make_iterator(None)
        # The next shuffle is drawn from the global generators. They are left to a program that
        # has used or seeded them since the load.
        if _random.get_global() == self._ringfeed_random_at_load:
            _random.set_global(state["random"])
        iterator = self._resume(state["epoch"])
        self._ringfeed_loaded = None
        return iterator

    def _resume(self, epoch: State | None) -> Any:
        if epoch is None or not epoch["finished"]:
            return self._make_iterator(epoch)
        if self.num_workers and not self.persistent_workers:
            Sampling(self).resume(epoch["sampling"])
            return self._make_iterator(None)
        # The dataset's state lives on into the next epoch, here or in the persistent workers.
        iterator = self._make_iterator(epoch)
        if not self.num_workers:
            return self._make_iterator(None)
        iterator._reset(self)
        return iterator

    def _make_iterator(self, epoch: State | None) -> Any:
        extras = Extras(
            self.device,
            self.warn_after,
            self.restart_workers,
            self.snapshot_every_n_steps,
            self.capacity,
        )
        if self.num_workers == 0:
            return InlineIterator(self, extras, epoch)
        self.check_worker_number_rationality()
        return WorkersIterator(self, extras, epoch)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_ringfeed_progress": None, "_iterator": None}

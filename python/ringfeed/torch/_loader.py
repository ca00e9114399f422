"""The DataLoader."""

import copy
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import torch.utils.data

from .._errors import BadValue
from .._foreign import in_lightning, in_torch_loader
from .._loading.accounts.ledger import books_of
from .._loading.auto import AutoNumber, number_for
from .._loading.loader_state import LoaderState, Now
from .._loading.options import NEVER, Options, SnapshotInterval, names_in
from .._loading.resume.state import State, packed
from .._loading.step import Step, atomic_method
from .._processes import starting
from . import _devices, _lightning, _ranks
from ._epochs import auto_of, local_ranks, membership_of, order_of, reach_of
from ._iterators import make_iterator
from ._random import TorchRandomness

_T_co = TypeVar("_T_co", covariant=True)
_TORCH_HAS_IN_ORDER = "in_order" in inspect.signature(torch.utils.data.DataLoader).parameters


class DataLoader(in_torch_loader.HookedLoader[_T_co]):
    """torch's DataLoader, with the same arguments and the same batches, over shared memory.

    Args:
        num_workers: A number, as in torch; or "auto", for as many as the job needs, with batches
            that do not depend on how many that is.
        device: Delivers tensors on this device, like "cuda" or "auto", as `.to()` would make them.
        device_prefetch: How many batches may be on the device before they are asked for.
        keep_on_cpu: The keys and attributes whose tensors do not go to the device, and the places
            of such in a batch that is a list or a tuple.
        warn_after: Seconds of waiting for a batch before a warning shows where its worker is.
        restart_workers: How many workers that die or time out may be replaced in each epoch.
        snapshot_every_n_steps: How often a worker notes its state for `state_dict()`, in its own
            batches; resuming fetches again those since. "auto": as often as costs 2% of its time.
            0 or None: only as an epoch starts.
        capacity: The most shared memory for each worker, like "1GiB".
        prefetch_epochs: Says that the data does not change between epochs, so that persistent
            "auto" workers may start on the next epoch before its iter().
        fuse_transforms: Lets workers run torchvision's steps from bytes to normalised floats as one
            pass, and cache such an image as bytes. The batches are the same either way.
        shared: Lets this user's "auto" loaders on the machine make each batch that they have in
            common once between them. The batches are the same as if the loader were alone.

    In a subclass, attributes of these names are its own, and change no option.
    """

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[_T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[object] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], object] | None = None,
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
        device_prefetch: int = 2,
        keep_on_cpu: Iterable[str | int] = (),
        warn_after: float | None = 60.0,
        restart_workers: int = 0,
        snapshot_every_n_steps: SnapshotInterval = "auto",
        capacity: int | str | None = None,
        prefetch_epochs: bool = False,
        fuse_transforms: bool = True,
        shared: bool = False,
        **newer_options: Any,
    ) -> None:
        given: dict[str, Any] = {
            "device": device,
            "device_prefetch": device_prefetch,
            "keep_on_cpu": names_in(keep_on_cpu),
            "warn_after": warn_after,
            "restart_workers": restart_workers,
            "snapshot_every_n_steps": snapshot_every_n_steps,
            "capacity": capacity,
            "prefetch_epochs": prefetch_epochs,
            "fuse_transforms": fuse_transforms,
            "shared": shared,
        }
        _devices.check_device(device)
        if isinstance(num_workers, str):
            if num_workers != "auto":
                raise BadValue(f'num_workers is {num_workers!r}; give a number, or "auto"')
            num_workers = number_for(local_ranks())
        is_auto = isinstance(num_workers, AutoNumber)
        Options(**given).check_prefetch_epochs(is_auto, persistent_workers)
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
        self.__given = given
        self._ringfeed_epochs = LoaderState(_ranks.KIND, TorchRandomness())
        # Under their parameters' names too, as Lightning rebuilds a loader from those.
        for name, value in (given | {"in_order": in_order}).items():
            if not hasattr(type(self), name):
                vars(self).setdefault(name, value)
        if num_workers:
            starting.prepare(self.multiprocessing_context)

    __iter__ = atomic_method("_ringfeed_iter_step")

    def stats(self) -> dict[str, Any]:
        """Totals since the loader was made: what it moved, and which side waited for which."""
        return books_of(self).stats()

    def report(self) -> dict[str, Any]:
        """Where each epoch's time went, and the one change that would help most. Print it."""
        return books_of(self).report()

    def close(self) -> None:
        """Ends the workers of the latest epoch, persistent or not. iter() starts new ones."""
        self._ringfeed_epochs.close()
        in_torch_loader.drop_iterator(self)
        membership_of(self).close()

    def state_dict(self) -> State:
        """Where the latest epoch stands, after the batches that have been taken."""
        return packed(self._ringfeed_state())

    def load_state_dict(self, state_dict: State | list[State]) -> None:
        """Makes the next iter() go on from there. With {}, it forgets a state that was loaded.

        The state may be of another number of ranks, and a list may give that of each.
        """
        is_auto = isinstance(self.num_workers, AutoNumber)
        state: State = {}
        is_binding = False
        if state_dict == {}:
            self._ringfeed_epochs.forget()
        elif not in_lightning.is_loading_states():  # The callback loads those later.
            heir = _ranks.TorchHeir(self, order_of(self))
            state, is_binding = heir.state_from(state_dict)
            self._ringfeed_epochs.load(state, reach_of(self))
        if is_auto:
            auto_of(self).load(state if is_binding else {})
        if state_dict != {}:
            in_torch_loader.drop_iterator(self)
            self._ringfeed_loaded = state_dict  # For join_fit().

    def _ringfeed_state(self, batches_back: int = 0) -> State:
        options = self._ringfeed_options()
        state = self._ringfeed_epochs.save(
            options, reach_of(self), _ranks.place_of(self), batches_back
        )
        return (
            state | auto_of(self).describe() if isinstance(self.num_workers, AutoNumber) else state
        )

    def _ringfeed_options(self) -> Options:
        values = vars(self) if type(self) is DataLoader else self.__given
        given = {name: values[name] for name in self.__given}
        given["snapshot_every_n_steps"] = given["snapshot_every_n_steps"] or NEVER
        return Options(workers=self.num_workers, **given)

    def _ringfeed_iter_step(self) -> Step[Now]:
        _lightning.join_fit()
        vars(self).pop("_ringfeed_loaded", None)
        return self._ringfeed_epochs.iter_step(super().__iter__)

    def _ringfeed_make_iterator(self) -> in_torch_loader.BaseIterator:
        is_auto = isinstance(self.num_workers, AutoNumber)
        return make_iterator(self, self._ringfeed_options(), self._ringfeed_epochs, is_auto)

    def __getstate__(self) -> dict[str, object]:
        own = vars(self).keys() & {"_ringfeed_epochs", "_ringfeed_auto", "_ringfeed_membership"}
        return (
            vars(self)
            | {name: copy.copy(vars(self)[name]) for name in own}
            | {in_torch_loader.KEPT_ITERATOR: None}
        )

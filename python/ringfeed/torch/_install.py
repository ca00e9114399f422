"""Switches torch's own DataLoader, for the loaders that libraries build themselves."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, Literal

from torch.utils.data import DataLoader, IterableDataset

from .._errors import BadValue
from .._foreign import in_torchdata
from .._foreign.in_torch_loader import IteratorPatch, TorchLoader
from .._loading.accounts.ledger import PROCESS, books_of
from .._loading.auto import AutoNumber
from .._loading.options import Options
from . import _torchdata
from ._iterators import make_iterator

_MakeIterator = Callable[[TorchLoader], object]
_installed: _MakeIterator | None = None
_patches: list[IteratorPatch] = []


def install(
    *,
    warn_after: float | None = 60.0,
    restart_workers: int = 0,
    num_workers: Literal["auto"] | None = None,
    prefetch_epochs: bool = False,
    fuse_transforms: bool = True,
    shared: bool = False,
) -> contextlib.AbstractContextManager[object]:
    """Makes torch's and torchdata's loaders with workers use ringfeed, from their next iter().

    That lasts until `uninstall()`, or in a `with` statement until its end. The options are those
    of `ringfeed.torch.DataLoader`; `restart_workers` and `prefetch_epochs` are for the loaders that
    they can serve. With `num_workers="auto"`, torch's loaders that have workers have as many as
    they need. `shared=True` implies that.
    """
    if num_workers not in ("auto", None):
        raise BadValue(f'num_workers is {num_workers!r}; give "auto", or leave it out')
    num_workers = "auto" if shared else num_workers
    options = Options(
        warn_after=warn_after,
        prefetch_epochs=prefetch_epochs,
        fuse_transforms=fuse_transforms,
        shared=shared,
    )
    if num_workers is None:
        options.refuse_prefetch_epochs('needs num_workers="auto"')
    restarting = dataclasses.replace(
        options, restart_workers=restart_workers, snapshot_every_n_steps="auto"
    )

    def get_iterator(loader: TorchLoader) -> object:
        is_auto = num_workers == "auto" or isinstance(loader.num_workers, AutoNumber)
        restarts = restart_workers and not isinstance(loader.dataset, IterableDataset)
        return make_iterator(loader, restarting if restarts else options, None, is_auto)

    undo = contextlib.ExitStack()
    undo.callback(_switch, _installed)
    _switch(get_iterator)
    return undo


def uninstall() -> None:
    """Undoes `install()`. Iterators that exist, and persistent workers, go on as they are."""
    _switch(None)


def stats(loader: object = None) -> dict[str, Any]:
    """As `DataLoader.stats()`, for any loader, or for all in the process together."""
    return (PROCESS if loader is None else books_of(loader)).stats()


def report(loader: object) -> dict[str, Any]:
    """As `DataLoader.report()`, for a loader that a library has built."""
    return books_of(getattr(loader, "base_dataloader", loader)).report()


def _switch(make: _MakeIterator | None) -> None:
    global _installed
    stateful = in_torchdata.loader_class() if make else None  # First, as its warning may raise.
    while _patches:
        _patches.pop().remove()
    _installed = make
    if make:
        _patches.append(IteratorPatch(DataLoader, make))
    if stateful:
        _patches.append(IteratorPatch(stateful, _torchdata.make_iterator))

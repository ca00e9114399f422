"""`ringfeed.torch` as torch's own loader, taking ringfeed's arguments.

It is used where the native part is absent, and with a torch whose loader fails its probe.
"""

import contextlib
import dataclasses
import functools
import inspect
import io
import multiprocessing
import os
import pickle
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np
import torch
import torch.utils.data
from numpy.typing import NDArray
from torch import empty
from torch.nn.utils.rnn import PackedSequence

from ._errors import Error, NeedsLinux
from ._fallback import HAS_NATIVE, needs_linux
from ._foreign import in_torch_loader

__all__ = ["DataLoader", "empty", "install", "report", "stats", "uninstall"]

_T_co = TypeVar("_T_co", covariant=True)
_TORCH_SIGNATURE = inspect.signature(torch.utils.data.DataLoader)
_MOST_WORKERS = 4  # Each is spawned, and imports torch for itself.
_IGNORED_OPTIONS = (
    *("in_order", "device_prefetch", "warn_after", "restart_workers", "snapshot_every_n_steps"),
    *("capacity", "prefetch_epochs", "fuse_transforms", "shared"),
)
if TYPE_CHECKING or HAS_NATIVE:  # noqa: SIM108 - mypy needs a base class that it can see.
    _Refusal = Error
else:
    _Refusal = NeedsLinux


def _why_not(what: str) -> str:
    if not HAS_NATIVE:
        return needs_linux(what)
    return f"{what} cannot be had: {in_torch_loader.loader_is_known.failure()}"


@functools.cache
def _warn_once() -> None:
    # A spawned worker runs the script's top level again.
    if multiprocessing.current_process().name == "MainProcess":
        message = "torch's own DataLoader is used, as " + _why_not("ringfeed's")
        warnings.warn(message, RuntimeWarning, stacklevel=3)


class _Absent(_Refusal, AttributeError):
    """An AttributeError too, as frameworks ask a loader whether it has `state_dict`."""


class DataLoader(torch.utils.data.DataLoader[_T_co]):
    """torch's DataLoader. Of ringfeed's options, it heeds those that change the batches."""

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[_T_co],
        *arguments: object,
        device: str | torch.device | None = None,
        keep_on_cpu: Iterable[str | int] = (),
        **options: object,
    ) -> None:
        for name in _IGNORED_OPTIONS - _TORCH_SIGNATURE.parameters.keys():
            options.pop(name, None)
        given = _TORCH_SIGNATURE.bind(dataset, *arguments, **options).arguments
        if given.get("num_workers") == "auto":
            given["num_workers"] = max(1, min((os.cpu_count() or 1) - 1, _MOST_WORKERS))
        super().__init__(**given)
        _warn_once()
        names = (keep_on_cpu,) if isinstance(keep_on_cpu, str | int) else tuple(keep_on_cpu)
        self.__moving = _device_of(device), names
        # Under their parameters' names too, as Lightning rebuilds a loader from those.
        for name, value in {"device": device, "keep_on_cpu": names}.items():
            if not hasattr(type(self), name):
                vars(self).setdefault(name, value)

    def __iter__(self) -> Any:
        batches = super().__iter__()
        device, names = self.__moving
        return batches if device is None else _Moving(batches, device, names)

    def close(self) -> None:
        """Lets go of persistent workers, which then end."""
        in_torch_loader.drop_iterator(self)

    def stats(self) -> dict[str, object]:
        return stats(self)

    report = stats

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("state_dict", "load_state_dict"):
            raise _Absent(_why_not(f"DataLoader.{name}"))
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def install(**options: object) -> contextlib.AbstractContextManager[None]:
    """Leaves every loader torch's own."""
    _warn_once()
    return contextlib.nullcontext()


def uninstall() -> None:
    """Undoes `install()`."""


class _NoFigures(dict[str, object]):
    """Can be printed or logged, and raises when a figure is asked for."""

    def __missing__(self, key: str) -> NoReturn:
        raise _Refusal(_why_not(f"The figure {key!r}"))

    def __str__(self) -> str:
        return _why_not("A loader's accounting") + "."


def stats(loader: object = None) -> dict[str, object]:
    return _NoFigures()


report = stats


def _device_of(device: str | torch.device | None) -> torch.device | None:
    """None if batches stay where they are."""
    if str(device) == "auto":
        present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
        device = next(filter(present.get, present), None)
    return None if device is None or str(device) in ("host", "cpu") else torch.device(device)


@dataclasses.dataclass
class _Moving(Iterator[object]):
    batches: Any
    device: torch.device
    names: tuple[str | int, ...]

    def __next__(self) -> object:
        return _moved(next(self.batches), self.device, self.names)

    def __len__(self) -> int:
        return len(self.batches)


def _moved(batch: object, device: torch.device, names: tuple[str | int, ...]) -> object:
    """As on Linux, pickle finds the tensors, in objects of any class."""
    items = batch if isinstance(batch, list | tuple) else ()
    kept = [items[n] for n in range(-len(items), len(items)) if n in names]
    parts = _Parts(batch, names, kept)
    staying = set(map(id, _Parts(kept, (), []).arrays))

    class Joiner(pickle.Unpickler):
        def persistent_load(self, index: int) -> object:
            array = parts.arrays[index]
            if isinstance(array, np.ndarray) or id(array) in staying or array.is_quantized:
                return array
            return array.to(device)

    return Joiner(io.BytesIO(parts.file.getvalue())).load()


class _Parts(pickle.Pickler):
    """Pickles a value but for its arrays, and adds to `kept` what is to stay on the CPU."""

    def __init__(self, value: object, names: tuple[str | int, ...], kept: list[object]) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.arrays: list[torch.Tensor | NDArray[np.generic]] = []
        self._names, self._kept = names, kept
        self.dump(value)

    def persistent_id(self, value: object) -> int | None:
        if isinstance(value, torch.Tensor | np.ndarray):
            self.arrays.append(value)
            return len(self.arrays) - 1
        if isinstance(value, PackedSequence):
            self._kept.append(value.batch_sizes)
        fields = value
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            fields = value._asdict()
        if isinstance(fields, dict):
            self._kept.extend(fields[name] for name in self._names if name in fields)
        return None

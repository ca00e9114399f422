"""`ringfeed.torch` without the native part: torch's own loader, taking ringfeed's arguments."""

import ast
import contextlib
import dataclasses
import functools
import inspect
import io
import multiprocessing
import os
import pickle
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
import torch.utils.data
from torch import empty
from torch.nn.utils.rnn import PackedSequence

from .._errors import NeedsLinux
from .._fallback import needs_linux

__all__ = ["DataLoader", "empty", "install", "report", "stats", "uninstall"]

_T_co = TypeVar("_T_co", covariant=True)
_TORCH_SIGNATURE = inspect.signature(torch.utils.data.DataLoader)
_MOST_WORKERS = 4  # Each is spawned, and imports torch for itself.


@functools.cache
def _real_methods() -> dict[str, ast.FunctionDef]:
    """Those of the real DataLoader, which cannot be imported."""
    module = ast.parse(Path(__file__).with_name("_loader.py").read_bytes())
    (loader,) = (it for it in module.body if getattr(it, "name", "") == "DataLoader")
    return {it.name: it for it in ast.iter_child_nodes(loader) if isinstance(it, ast.FunctionDef)}


@functools.cache
def _warn_once() -> None:
    # A spawned worker runs the script's top level again.
    if multiprocessing.current_process().name == "MainProcess":
        message = "torch's own DataLoader is used, as " + needs_linux("ringfeed's")
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _auto_workers() -> int:
    return max(1, min((os.cpu_count() or 1) - 1, _MOST_WORKERS))


class _Absent(NeedsLinux, AttributeError):
    """An AttributeError too, as frameworks ask a loader whether it has `state_dict`."""


class DataLoader(torch.utils.data.DataLoader[_T_co]):
    """torch's DataLoader. Of ringfeed's options, it heeds those that change the batches."""

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[_T_co],
        *arguments: Any,
        device: Any = None,
        keep_on_cpu: Iterable[str | int] = (),
        **options: Any,
    ) -> None:
        ours = {each.arg for each in _real_methods()["__init__"].args.kwonlyargs}
        for name in ours - _TORCH_SIGNATURE.parameters.keys():
            options.pop(name, None)
        given = _TORCH_SIGNATURE.bind(dataset, *arguments, **options).arguments
        if given.get("num_workers") == "auto":
            given["num_workers"] = _auto_workers()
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
        self._iterator = None

    def stats(self) -> dict[str, Any]:
        return stats(self)

    report = stats

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and name in _real_methods():
            raise _Absent(needs_linux(f"DataLoader.{name}"))
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def install(**options: Any) -> contextlib.AbstractContextManager[Any]:
    """Leaves every loader torch's own."""
    _warn_once()
    return contextlib.nullcontext()


def uninstall() -> None:
    """Undoes `install()`."""


class _NoFigures(dict[str, Any]):
    """Can be printed or logged, and raises when a figure is asked for."""

    def __missing__(self, key: str) -> NoReturn:
        raise NeedsLinux(needs_linux(f"The figure {key!r}"))

    def __str__(self) -> str:
        return needs_linux("A loader's accounting") + "."


def stats(loader: Any = None) -> dict[str, Any]:
    return _NoFigures()


report = stats


def _device_of(device: Any) -> torch.device | None:
    """None if batches stay where they are."""
    if str(device) == "auto":
        present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
        device = next(filter(present.get, present), None)
    return None if device is None or str(device) in ("host", "cpu") else torch.device(device)


@dataclasses.dataclass
class _Moving:
    batches: Any
    device: torch.device
    names: tuple[str | int, ...]

    def __iter__(self) -> "_Moving":
        return self

    def __next__(self) -> Any:
        return _moved(next(self.batches), self.device, self.names)

    def __len__(self) -> int:
        return len(self.batches)


def _moved(batch: Any, device: torch.device, names: tuple[str | int, ...]) -> Any:
    """As on Linux, pickle finds the tensors, in objects of any class."""
    places = range(-len(batch), len(batch)) if isinstance(batch, list | tuple) else ()
    kept = [batch[name] for name in names if name in places]
    parts = _Parts(batch, names, kept)
    staying = set(map(id, _Parts(kept, (), []).arrays))

    class Joiner(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            array = parts.arrays[index]
            stays = isinstance(array, np.ndarray) or id(array) in staying or array.is_quantized
            return array if stays else array.to(device)

    return Joiner(io.BytesIO(parts.file.getvalue())).load()


class _Parts(pickle.Pickler):
    """Pickles a value but for its arrays, and adds to `kept` what is to stay on the CPU."""

    def __init__(self, value: Any, names: tuple[str | int, ...], kept: list[Any]) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.arrays: list[Any] = []
        self._names, self._kept = names, kept
        self.dump(value)

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, torch.Tensor | np.ndarray):
            self.arrays.append(value)
            return len(self.arrays) - 1
        if isinstance(value, PackedSequence):
            self._kept.append(value.batch_sizes)
        is_named_tuple = isinstance(value, tuple) and hasattr(value, "_asdict")
        fields = value._asdict() if is_named_tuple else value
        if isinstance(fields, dict):
            self._kept.extend(fields[name] for name in self._names if name in fields)
        return None

"""Pickle, with the arrays inside an object left out, so that they travel as tensors."""

import io
import pickle
import sys
from typing import Any

import numpy as np

from . import _arrays
from ._errors import BadType


def _array_at(index: int) -> Any:
    """Names an array in a pickle. _Unpickler puts the real look-up in its place."""
    raise pickle.UnpicklingError(f"array {index} of this pickle travelled beside it")


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.arrays: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.Tensor):
            from . import _torch_values

            if type(value) is not torch.Tensor:
                return _torch_values.reduce_subclass(value)
            leave_out = _torch_values.is_carried(value)
        else:
            is_array = type(value) is np.ndarray and value.dtype.isnative
            leave_out = is_array and _arrays.wire_name(value.dtype) is not None
        if not leave_out:
            return NotImplemented
        self.arrays.append(value)
        return _array_at, (len(self.arrays) - 1,)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, arrays: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._arrays = arrays

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _array_at.__name__):
            return self._arrays.__getitem__
        return super().find_class(module, name)


def dumps(value: Any) -> tuple[bytes, list[Any]]:
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump(value)
    except Exception as error:
        raise BadType(
            f"a {type(value).__name__} cannot be sent, as it cannot be pickled ({error}); use "
            "arrays, containers and plain values, or classes defined at the top of a module"
        ) from error
    return file.getvalue(), pickler.arrays


def loads(data: bytes, arrays: list[Any]) -> Any:
    return _Unpickler(data, arrays).load()

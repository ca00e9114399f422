"""Values as the stock loader's queue carries them: one pickle, with its layouts and aliases."""

import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _native, _pickling
from ._arrays import Allocate

Layout = tuple[Any, ...]
"""A function, the buffer that it makes an array from, and its further arguments."""


def reduce(value: Any, allocate: Allocate | None) -> tuple[bytes, list[Any], bytes]:
    """The pickle, the dense buffers that its arrays lie in, and their layouts."""
    data, arrays = _pickling.dumps(value, exact=True)
    buffers: list[Any] = []
    layouts: dict[int, Layout] = {}
    tensors = {}
    for nth, array in enumerate(arrays):
        if not isinstance(array, np.ndarray | _native.RawTensor):
            tensors[nth] = array
            continue
        layouts[nth] = (None, len(buffers))
        if isinstance(array, np.ndarray) and array.flags.fnc:
            layouts[nth], array = (np.transpose, len(buffers)), array.T
        buffers.append(array)
    if tensors:
        from . import _torch_layouts

        layouts |= _torch_layouts.describe(tensors, buffers, allocate)
    return data, buffers, pickle.dumps([layouts[nth] for nth in range(len(arrays))])


@dataclass(slots=True)
class Pickled:
    """What reduce() gave, on arrival. Without `layouts`, the buffers are the arrays."""

    data: bytes
    buffers: list[Any]
    layouts: bytes | None = None

    def open(self) -> Any:
        if self.layouts is None:
            return _pickling.loads(self.data, self.buffers)
        arrays = [
            self.buffers[nth] if make is None else make(self.buffers[nth], *arguments)
            for make, nth, *arguments in pickle.loads(self.layouts)
        ]
        return _pickling.loads(self.data, arrays)

"""Which of a batch's tensors go to a device, and which stay on the CPU."""

import io
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from .. import _exact, _pickling
from .._arrays import Allocate

Names = tuple[str | int, ...]


def reduce(batch: Any, allocate: Allocate | None, names: Names) -> _exact.Reduced:
    """`names` are keys or attributes anywhere in the batch, or places in the batch itself."""
    places = range(-len(batch), len(batch)) if isinstance(batch, list | tuple) else ()
    staying = [batch[name] for name in names if name in places]
    finder = _NameFinder if names else _Finder
    data, arrays = _pickling.dumps(batch, True, lambda file, _: finder(file, names, staying))
    kept = set(map(_identity, _pickling.dumps(staying, exact=True)[1] if staying else ()))
    going = {
        nth
        for nth, each in enumerate(arrays)
        if not isinstance(each, np.ndarray) and not (kept and _identity(each) in kept)
    }
    return _exact.lay_out(data, arrays, allocate, going)


class _Finder(_pickling.Pickler):
    """Adds to `staying` the parts that torch needs on the CPU. Only pickle can tell what is in an
    object of any class, so it is asked."""

    def __init__(self, file: io.BytesIO, names: Names, staying: list[Any]) -> None:
        super().__init__(file, exact=True)
        self._names = names
        self._staying = staying

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, PackedSequence):
            self._staying.append(value.batch_sizes)
        elif isinstance(value, torch.Tensor) and value.is_nested and value.layout is torch.strided:
            nested: Any = value
            self._staying += (
                nested._nested_tensor_size(),
                nested._nested_tensor_strides(),
                nested._nested_tensor_storage_offsets(),
            )
        return super().reducer_override(value)


class _NameFinder(_Finder):
    """And those that the user names. Most objects give pickle their attributes as a dict."""

    def persistent_id(self, value: Any) -> None:
        if isinstance(value, dict):
            self._staying += (dict.get(value, name) for name in self._names)
        elif fields := _fields_of(type(value)):
            self._staying += (getattr(value, each, None) for each in fields if each in self._names)


def _fields_of(kind: type) -> Iterable[str]:
    return getattr(kind, "_fields" if issubclass(kind, tuple) else "__dataclass_fields__", ())


def _identity(array: Any) -> Hashable:
    """Pickling a subclass makes a new tensor each time."""
    if not isinstance(array, torch.Tensor):
        return id(array)
    return array.untyped_storage()._cdata, array.storage_offset(), array.shape, array.stride()

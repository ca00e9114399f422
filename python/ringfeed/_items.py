"""A queue's items, which arrive as they would through multiprocessing's queue."""

import pickle
import sys
from typing import Any

from . import _exact, _pickling
from ._values import Reduced, Reducer, Restorer

_MOST_ARRAYS = 100_000
"""A dataset can have only so many tensors. An item's further arrays stay in its pickle."""


class _Pickler(_pickling.Pickler):
    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and _stays_where_it_is(torch, value):
            return NotImplemented  # To the reducers that torch gave to multiprocessing.
        if len(self.arrays) < _MOST_ARRAYS:
            return super().reducer_override(value)
        if torch is not None and isinstance(value, torch.Tensor):
            return value.__reduce_ex__(self._protocol)
        if torch is not None and isinstance(value, torch.TypedStorage):
            return super().reducer_override(value)
        return NotImplemented


def _stays_where_it_is(torch: Any, value: Any) -> bool:
    """Whether it is in shared memory or on a GPU, where another process can see the same one."""
    if isinstance(value, torch.Tensor):
        if value.layout is not torch.strided or value.is_nested:
            return False  # Its parts are asked about in turn.
        return bool(value.is_cuda or (value.is_cpu and value.is_shared()))
    if isinstance(value, torch.TypedStorage):
        value = value._untyped_storage
    return isinstance(value, torch.UntypedStorage) and bool(value.is_shared())


class ItemReducer(Reducer):
    def reduce_whole(self, value: Any) -> Reduced:
        data, arrays = _pickling.dumps(value, True, _Pickler)
        if not arrays:
            return "plain pickle", data
        buffers: list[Any] = []
        layouts = _exact.describe(dict(enumerate(arrays)), buffers, None)
        return "exact", (data, buffers, _exact.pickle_layouts(layouts))


class ItemRestorer(Restorer):
    def restore(self, tag: str, value: Any) -> Any:
        if tag == "plain pickle":
            return pickle.loads(value)
        if tag == "bytes":
            return value.tobytes()
        return super().restore(tag, value)

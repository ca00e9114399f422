"""The parts that torch's Subset and ConcatDataset join, as only some of those may mark a call."""

import bisect
import inspect
import sys
from typing import Any

from .._duck_typing import attribute
from .._fingerprint import BY_INDEX, CALLED, Scope, fingerprint_of

_SCOPE = Scope.NO_BULK | Scope.WORKER_STATE
_RUN_COROUTINES = {
    "asyncio",
    "uvloop",
    "anyio",
    "trio",
    "run_until_complete",
    "run_coroutine_threadsafe",
}


def _is_a(dataset: object, name: str) -> bool:
    kind = getattr(sys.modules.get("torch.utils.data"), name, None)
    return kind is not None and all(
        attribute(type(dataset), each) is attribute(kind, each)
        for each in ("__getitem__", "__getitems__")
    )


def without_subsets(dataset: Any) -> object:
    while _is_a(dataset, "Subset"):
        dataset = dataset.dataset
    return dataset


def parts_of(dataset: object) -> list[object]:
    inner: Any = without_subsets(dataset)
    is_joined = _is_a(inner, "ConcatDataset")
    return [part for each in inner.datasets for part in parts_of(each)] if is_joined else [inner]


def has_async_part(dataset: object) -> bool:
    names = "__getitem__", "__getitems__"
    methods = (attribute(type(part), name) for part in parts_of(dataset) for name in names)
    return any(map(inspect.iscoroutinefunction, methods))


def runs_coroutines(collate_fn: object) -> bool:
    """Under torch's loader, that is the only way to read an async dataset."""
    names = fingerprint_of({"collate_fn": (collate_fn, CALLED)}, _SCOPE).code.names
    return any(each.partition(":")[0] in _RUN_COROUTINES for each in names)


class Parts:
    def __init__(self, dataset: object, collate_fn: object) -> None:
        """The dataset is async, or else it or `collate_fn` marks a call."""
        self._known: dict[int, tuple[object, bool]] = {}
        first, *others = parts_of(dataset)
        collating = fingerprint_of({"collate_fn": (collate_fn, CALLED)}, _SCOPE)
        if not others and not collating.has_marked:  # This saves a second walk of the dataset.
            self._known[id(first)] = first, True

    def may_wait(self, dataset: object) -> bool:
        """Whether a sample of the dataset may be suspended."""
        if id(dataset) not in self._known:
            found = fingerprint_of({"dataset": (dataset, BY_INDEX)}, _SCOPE)
            self._known[id(dataset)] = dataset, found.has_marked or has_async_part(dataset)
        return self._known[id(dataset)][1]

    def may_wait_at(self, dataset: Any, indices: list[Any]) -> list[bool]:
        inner = without_subsets(dataset)
        if not _is_a(inner, "ConcatDataset"):
            return [self.may_wait(inner)] * len(indices)
        return [self.may_wait(_part_at(dataset, index)) for index in indices]


def _part_at(dataset: Any, index: Any) -> object:
    try:
        while True:
            if _is_a(dataset, "Subset"):
                dataset, index = dataset.dataset, dataset.indices[index]
            elif _is_a(dataset, "ConcatDataset"):
                ends = dataset.cumulative_sizes
                index = index + ends[-1] if index < 0 else index
                at = bisect.bisect_right(ends, index)
                dataset, index = dataset.datasets[at], index - (ends[at - 1] if at else 0)
            else:
                return dataset
    except (LookupError, TypeError, ValueError):  # The sample will raise that in its turn.
        return None

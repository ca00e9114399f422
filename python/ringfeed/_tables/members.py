"""Finds a dataset's large containers, and every place that refers to one."""

import collections
import contextlib
import copyreg
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from .containers import Shared
from .store import LARGE

_DEEPEST = 32
_NOT_DATA = (type, types.ModuleType, types.FunctionType, types.MethodType, str, bytes)
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)


@dataclass
class Place:
    path: str
    assign: Callable[[Any], None] | None
    """None in a tuple."""


@dataclass
class Found:
    container: Any
    places: list[Place] = field(default_factory=list)

    @property
    def title(self) -> str:
        paths = [each.path for each in self.places]
        more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
        return f"{' = '.join(paths[:3])}{more} ({len(self.container):,} items)"


class Search:
    """`exclude` has attributes' names, or the ends of their paths."""

    def __init__(self, dataset: Any, exclude: list[str]) -> None:
        self._exclude = exclude
        self._visited: set[tuple[int, bool]] = set()
        self.found: dict[int, Found] = {}
        self.small: dict[int, Found] = {}
        """All else that was passed, and could be an item of a large container too."""
        self.excluded: set[int] = set()
        self.unused_exclusions = set(exclude)
        self._visit(dataset, "", False, 0)

    def _visit(self, owner: Any, path: str, is_excluded: bool, depth: int) -> None:
        if depth > _DEEPEST or (id(owner), is_excluded) in self._visited:
            return
        self._visited.add((id(owner), is_excluded))
        for step, member, assign in _members_of(owner):
            inner = path if step == ".__wrapped__" else (path + step).removeprefix(".")
            names = {each for each in self._exclude if f".{inner}".endswith(f".{each}")}
            self.unused_exclusions -= names
            if isinstance(member, _NOT_DATA) or not _may_hold_data(member):
                continue
            if not _is_large(member) and not isinstance(member, Shared):
                self.small.setdefault(id(member), Found(member)).places.append(Place(inner, assign))
                self._visit(member, inner, is_excluded or bool(names), depth + 1)
            else:
                self.found.setdefault(id(member), Found(member)).places.append(Place(inner, assign))
            if is_excluded or names:
                self.excluded.add(id(member))


def changeable_items(container: Any) -> set[int]:
    """Their ids, with those of the items of a list that is a dict's value."""
    if isinstance(container, Shared):
        return set()
    items = list(container.values() if isinstance(container, dict) else container)
    if isinstance(container, dict):
        items += [inner for each in items if type(each) is list for inner in each]
    by_identity: tuple[Any, ...] = None, object.__hash__
    return {id(each) for each in items if type(each).__hash__ in by_identity}


def _is_large(value: Any) -> bool:
    is_array_of_objects = isinstance(value, np.ndarray) and value.dtype == object and value.ndim
    if not (isinstance(value, _CONTAINERS) or is_array_of_objects) or len(value) < LARGE:
        return False
    # ConcatDataset's list of datasets is looked into, however long.
    data = sys.modules.get("torch.utils.data")
    return data is None or not isinstance(next(iter(value)), data.Dataset)


def _may_hold_data(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor | torch.nn.Module):
        return False
    # These lead to all of a program: loggers, threads, a framework's trainer.
    package = type(value).__module__.partition(".")[0]
    is_standard = package in sys.stdlib_module_names and package != "__main__"
    return not is_standard or isinstance(value, (*_CONTAINERS, types.SimpleNamespace))


def _members_of(owner: Any) -> Iterator[tuple[str, Any, Callable[[Any], None] | None]]:
    if isinstance(owner, dict):
        for key, member in dict.items(owner):
            step = f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]"
            yield step, member, partial(dict.__setitem__, owner, key)
    elif isinstance(owner, list | tuple):
        for index, member in enumerate(owner):
            assign = partial(list.__setitem__, owner, index) if isinstance(owner, list) else None
            yield f"[{index}]", member, assign
    with contextlib.suppress(AttributeError):
        attributes = object.__getattribute__(owner, "__dict__")
        for name, member in attributes.items():
            yield f".{name}", member, partial(dict.__setitem__, attributes, name)
    for name in copyreg._slotnames(type(owner)):  # type: ignore[attr-defined]
        if hasattr(owner, name):
            yield f".{name}", getattr(owner, name), partial(object.__setattr__, owner, name)

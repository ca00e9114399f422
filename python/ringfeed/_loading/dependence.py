"""Whether a batch depends on which worker makes it, or on when."""

import collections
import contextlib
import dis
import functools
import gc
import itertools
import random
import sys
import sysconfig
import types
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .source import is_stateful

_MOST_OBJECTS = 5000
_MOST_ITEMS = 32  # Of a list or a dict. The rest are taken to be like them.
_MOST_WATCHED_BYTES = 8 << 20
_LEAVES = (str, bytes, int, float, type(None), types.ModuleType, types.CodeType)
_CONTAINERS = (dict, list, tuple, set, frozenset)
_GENERATORS = (
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
    types.GeneratorType,
    itertools.count,
    itertools.cycle,
)
_LIBRARIES = ("<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_SHARED_MODULES = ("multiprocessing", "mmap", "ctypes")


class _Found(NamedTuple):
    value: Any
    holder: str
    """The class or function that led to it."""
    is_one_of_many: bool
    """Whether others beside it were passed over."""


def reason_in(dataset: Any, collate_fn: Any, is_iterable: bool) -> str | None:
    """Why each worker's batches would be its own, as far as can be seen without running any."""
    if is_iterable:
        return "the dataset is iterable"
    if is_stateful(dataset):
        return "the dataset has a state_dict()"
    for name, each in (("the dataset", dataset), ("collate_fn", collate_fn)):
        if found := generator_in(each):
            return f"{name} has a generator of its own ({found})"
    return None


def generator_in(root: Any) -> str | None:
    """The class of one that it can reach, other than the global ones."""
    kinds: tuple[type, ...] = _GENERATORS
    shared = [random._inst, np.random.mtrand._rand]
    if torch := sys.modules.get("torch"):
        kinds += (torch.Generator,)
        shared.append(torch.default_generator)
    for each, holder, _ in _reachable(root, shared):
        if issubclass(type(each), kinds) and type(each) is not random.SystemRandom:
            return f"{type(each).__module__.partition('.')[0]}'s {type(each).__name__}, in {holder}"
    return None


class SharedState:
    """What the trainer can change in a dataset that its workers have already."""

    def __init__(self, *roots: Any) -> None:
        self._tensors: list[_Found] = []
        self._is_watchable = True
        torch = sys.modules.get("torch")
        for found in _reachable(roots, []):
            each = found.value
            modules = (str(kind.__module__) for kind in type(each).__mro__)
            if torch and issubclass(type(each), torch.Tensor):
                self._tensors += [found] if each.layout is torch.strided else []
            elif issubclass(type(each), np.memmap):
                self._is_watchable &= each.mode not in ("r+", "w+")
            elif any(module.startswith(_SHARED_MODULES) for module in modules):
                self._is_watchable = False

    def glance(self) -> list[int] | None:
        """Something that changes when that does, or None if that cannot be told."""
        shared = [each for each in self._tensors if each.value.is_shared()]
        if (
            not self._is_watchable
            or any(each.is_one_of_many or not each.value.is_cpu for each in shared)
            or sum(each.value.untyped_storage().nbytes() for each in shared) > _MOST_WATCHED_BYTES
        ):
            return None
        return [_checksum_of(each.value) for each in shared]


def _checksum_of(tensor: Any) -> int:
    """Not its _version, which writes through .data or .numpy() leave as it was."""
    torch = sys.modules["torch"]
    whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
    return zlib.crc32(whole.numpy())


def _reachable(root: Any, ignored: list[Any]) -> Iterator[_Found]:
    """The nearest first, and no further than a bound."""
    seen = {id(each): each for each in ignored}
    queue = collections.deque([_Found(root, "it", False)])
    while queue and len(seen) < _MOST_OBJECTS:
        value, holder, is_one_of_many = found = queue.popleft()
        if id(value) in seen or issubclass(type(value), _LEAVES):
            continue
        seen[id(value)] = value
        yield found
        if type(value) in _CONTAINERS:
            is_one_of_many |= len(value) > _MOST_ITEMS
        elif issubclass(type(value), type | types.FunctionType):
            holder = value.__qualname__
        elif type(value).__module__ != "builtins":
            holder = type(value).__qualname__
        queue.extend(_Found(each, holder, is_one_of_many) for each in _parts_of(value))


def _parts_of(value: Any) -> list[Any]:
    """Found without running any of its code."""
    kind = type(value)
    if kind is types.FunctionType:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, *_globals_of(value)]
    if issubclass(kind, type):
        return list(_members_of(value))
    if kind in _CONTAINERS:
        return list(itertools.islice(value.values() if kind is dict else value, _MOST_ITEMS))
    if issubclass(kind, np.ndarray):
        return [value.base] if kind is np.ndarray else []
    if str(kind.__module__).startswith(("logging", "threading")):  # They lead everywhere.
        return []
    parts = [kind]
    with contextlib.suppress(AttributeError, TypeError):
        parts += itertools.islice(object.__getattribute__(value, "__dict__").values(), 256)
    return parts + gc.get_referents(value)[:_MOST_ITEMS]


@functools.lru_cache(256)
def _is_users(file: str | None) -> bool:
    return file is not None and not file.startswith(_LIBRARIES)


def _members_of(kind: type) -> Iterator[Any]:
    for each in kind.__mro__:
        file = getattr(sys.modules.get(each.__module__), "__file__", None)
        if each.__module__ == "__main__" or (
            _is_users(file) and "ringfeed." not in each.__module__
        ):
            # What __init__ and the like use was used in the trainer, and is the same for all.
            yield from (member for name, member in vars(each).items() if name != "__init__")


def _globals_of(function: types.FunctionType) -> Iterator[Any]:
    if not _is_users(function.__code__.co_filename) or "ringfeed." in str(function.__module__):
        return
    codes = [function.__code__]
    for code in codes:
        codes += (each for each in code.co_consts if isinstance(each, types.CodeType))
        names = (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
        for value in map(function.__globals__.get, names):
            yield value
            if isinstance(value, types.ModuleType) and _is_users(vars(value).get("__file__")):
                yield from map(vars(value).get, code.co_names)

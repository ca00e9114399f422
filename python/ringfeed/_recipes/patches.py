"""The code that torchvision's steps would run, and a quick check that no one has patched it."""

import functools
import operator
import os
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import torch

from .._fingerprint import Fingerprint
from .._foreign import in_torchvision
from .lookup import tv_image_class

_Owner = TypeVar("_Owner")
_IMPLIED = {"__new__", "__torch_function__", "__getitem__", "__mul__", "__sub__", "__truediv__"}
_CODE_OF = operator.attrgetter("__code__")


def is_original(function: object, packages: Iterable[str] = ("torch", "torchvision")) -> bool:
    """Whether a function's code is from these packages. `functools.wraps` cannot fake that."""
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    folders = (os.path.join(sys.modules[name].__path__[0], "") for name in packages)
    return file.startswith(tuple(folders))


class Code:
    """Follows every name that the steps' methods use, for as long as the names lead to functions
    of torchvision's. Whatever those functions name in other libraries is watched, but not read."""

    def __init__(self, kinds: Iterable[type]) -> None:
        self.is_original = True
        self._functions: list[types.FunctionType] = []
        self._named: dict[int, tuple[dict[str, object], set[str]]] = {}  # By a namespace's id.
        found = Fingerprint()
        self.is_unchanged, self._entries = found.is_unchanged, found.watch.entries
        images: set[type] = {torch.Tensor, tv_image_class() or torch.Tensor}
        for kind in {base for each in (*kinds, *images) for base in each.__mro__}:
            if kind.__module__.startswith("torchvision."):
                if not issubclass(kind, torch.Tensor):  # Pickling an image adds to its class.
                    self._watch_all(vars(kind))
                for name in vars(kind).keys() - {"__init__", "__repr__", "extra_repr"}:
                    self._follow(getattr(vars(kind)[name], "__func__", vars(kind)[name]))
        used = _IMPLIED.union(*(_names_in(each.__code__) for each in self._functions))
        for kind in images:
            self._watch(operator.attrgetter(*filter(functools.partial(hasattr, kind), used)), kind)
        self._watch(operator.attrgetter("__call__"), torch.nn.Module)
        self._watch(lambda each: [*map(_CODE_OF, each)], self._functions)
        for members, names in self._named.values():
            self._watch(operator.itemgetter(*names), members)

    def _follow(self, value: object) -> None:
        if type(value) is not types.FunctionType:
            is_native = isinstance(value, type | types.BuiltinFunctionType)
            self.is_original &= is_native or not callable(value)
        elif not is_original(value, ["torchvision"]):
            self.is_original &= is_original(value)
        elif value not in self._functions:
            self._functions.append(value)
            self._follow_names(value.__globals__, _names_in(value.__code__), set())
            if kernels := in_torchvision.kernels_of(value):
                self._watch_all(kernels)
            for each in (*kernels.values(), *(c.cell_contents for c in value.__closure__ or ())):
                self._follow(each)

    def _follow_names(self, members: dict[str, object], names: set[str], met: set[int]) -> None:
        """The names of one function, in its globals and in each module that it names."""
        met.add(id(members))
        is_read = str(members.get("__name__")).startswith("torchvision")
        for name in names & members.keys():
            self._named.setdefault(id(members), (members, set()))[1].add(name)
            if type(value := members[name]) is types.ModuleType and id(vars(value)) not in met:
                self._follow_names(vars(value), names, met)
            elif is_read:
                self._follow(value)

    def _watch_all(self, members: Mapping[str, object] | Mapping[type, object]) -> None:
        self._entries.append((lambda: members, dict(members.items()), True))

    def _watch(self, get: Callable[[_Owner], object], owner: _Owner) -> None:
        self._entries.append((functools.partial(get, owner), get(owner), True))


def _names_in(code: types.CodeType) -> set[str]:
    nested = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*nested)

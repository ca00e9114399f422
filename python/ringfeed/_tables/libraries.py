"""Tells torch, JAX and serialisers what a shared container, or a read-only item, stands for.

They go by an object's exact class, and would take it for a leaf or an unknown object. No library is
imported for this: a library that the program imports later is told then.
"""

import importlib.abc
import os
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from .. import _native
from .._foreign import in_json, in_torch
from .._values.tagged import ContainerProxy
from . import serialisers


class StandIn(NamedTuple):
    """`kind` is a node of a tree if `original` is. `ordinary` makes a plain copy of one node."""

    kind: type
    original: type
    ordinary: Callable[[object], object]


def _flattener(stand_in: StandIn, trees: ModuleType) -> Callable[[object], object]:
    def flatten_with_keys(node: object) -> object:
        top = stand_in.ordinary(node)
        children, structure = trees.tree_flatten_with_path(
            top, is_leaf=lambda each: each is not top
        )
        return [(path[0], child) for path, child in children], structure

    return flatten_with_keys


def _tell_jax(stand_in: StandIn) -> None:
    trees = sys.modules["jax"].tree_util
    if trees.is_tree_node(stand_in.original):
        flatten = _flattener(stand_in, trees)
        # A read-only class equals its original, which registering it would then replace.
        _native.unmask(stand_in.kind)
        try:
            trees.register_pytree_with_keys(stand_in.kind, flatten, trees.tree_unflatten)
        finally:
            _native.unmask(None)


def _tell_torch(stand_in: StandIn) -> None:
    trees = in_torch.pytrees()
    nodes = trees.SUPPORTED_NODES if trees else ()
    # Most read-only classes are found there already, since they equal their originals.
    if trees is None or stand_in.original not in nodes or stand_in.kind in nodes:
        return

    def flatten(node: object) -> object:
        top = stand_in.ordinary(node)
        return trees.tree_flatten(top, is_leaf=lambda each: each is not top)

    with_keys = _flattener(stand_in, trees)
    trees.register_pytree_node(
        stand_in.kind, flatten, trees.tree_unflatten, flatten_with_keys_fn=with_keys
    )


def _tell_yaml(stand_in: StandIn) -> None:
    def represent(dumper: Any, container: object) -> object:
        node = dumper.represent_data(stand_in.ordinary(container))
        dumper.represented_objects[id(container)] = node  # So that a second use is an alias.
        return node

    # A read-only item needs nothing, as yaml finds its base class.
    is_proxy = issubclass(stand_in.kind, ContainerProxy)
    dumpers = [sys.modules["yaml"].representer.BaseRepresenter] if is_proxy else []
    for dumper in dumpers:
        dumpers += dumper.__subclasses__()
        if "yaml_multi_representers" in vars(dumper):  # The others inherit a table.
            dumper.add_multi_representer(stand_in.kind, represent)


_TELLERS = {"jax": _tell_jax, "torch": _tell_torch, "yaml": _tell_yaml}
_LIBRARIES = _TELLERS.keys() | serialisers.ENTRY_POINTS.keys()
_stand_ins: list[StandIn] = []
_told: set[str] = set()
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def add(stand_in: StandIn) -> None:
    with _lock:
        _stand_ins.append(stand_in)
        for library in _told & _TELLERS.keys():
            _TELLERS[library](stand_in)


def start() -> None:
    """Called when something is shared, so that other programs have nothing registered."""
    in_json.encode_by_copy(ContainerProxy)
    for library in _LIBRARIES - _told:
        if sys.modules.get(library) is not None:
            _tell_all(library)
        elif _FINDER not in sys.meta_path:
            sys.meta_path.insert(0, _FINDER)


def _tell_all(library: str) -> None:
    with _lock:
        if library not in _told:
            _told.add(library)
            if library in serialisers.ENTRY_POINTS:
                serialisers.wrap(library, _is_shared)
            for stand_in in _stand_ins if library in _TELLERS else ():
                _TELLERS[library](stand_in)


def _is_shared(value: object) -> bool:
    return any(type(value) is each.kind for each in _stand_ins)


class _Finder(importlib.abc.MetaPathFinder):
    """Finds the libraries by the other finders, and tells each library once it is loaded."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _LIBRARIES:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        specs = (each.find_spec(name, path, target) for each in others)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)
        return spec


class _Loader(importlib.abc.Loader):
    def __init__(self, loader: importlib.abc.Loader) -> None:
        self._loader = loader

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _tell_all(module.__name__)


_FINDER = _Finder()

"""Makes torchvision's Compose, in this process, run pointwise steps on bytes as one lookup.

The class is changed, so recipes are found wherever they are kept, and no object of the user's is
touched. Each call checks the steps' parameters and code, so a changed step gets another table.
"""

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch

from .._errors import is_interruption
from .._fingerprint import generators
from .._fingerprint.code import ORIGINALS
from .._foreign import in_cpython, in_numpy, in_torchvision
from . import patches, sources, steps, switch
from .lookup import Form, Shape, Table, bits_of, recent
from .steps import Step

_COMPARED = 3  # Results of a table that are checked against the real steps.
_BETWEEN_COMPARISONS = 256  # And then one in so many, for a change inside torch or Pillow.
_MOST_SIGNATURES = 64
_METHODS = {"torchvision.transforms": "__call__", "torchvision.transforms.v2": "forward"}
_waiting = dict(_METHODS)


def install() -> None:
    """Changes the classes of the modules that have been imported by now."""
    for module in _waiting.keys() & sys.modules.keys():
        name, kind = _waiting.pop(module), sys.modules[module].Compose
        if (
            patches.is_original(vars(kind).get(name))
            and in_torchvision.compose_is_a_loop.holds()
            and in_torchvision.modes_are_seen.holds()
            and in_torchvision.kernels_are_seen.holds()
        ):
            steps.learn_classes(module)
            setattr(kind, name, _replacement(kind, vars(kind)[name]))


def _replacement(kind: type, function: Callable[..., object]) -> Callable[..., object]:
    """A plain function, as torch.compile can trace no other kind of method."""

    @functools.wraps(function)
    def fused(compose: Any, /, *inputs: object, **keywords: object) -> object:
        is_usual = type(compose) is kind and len(inputs) == 1 and not keywords
        if is_usual and not torch.compiler.is_compiling() and not in_torchvision.is_under_dynamo():
            recipe = compose.transforms
            if type(recipe) in (list, tuple) and recipe:
                return _run(recipe, inputs[0])
        return function(compose, *inputs, **keywords)

    ORIGINALS[fused] = function
    return fused


def _run(recipe: Sequence[Step], value: object) -> object:
    start = 0
    while start < len(recipe):  # A step may change the list.
        end = start
        while end < len(recipe) and type(recipe[end]) in steps.pointwise:
            end += 1
        value = _run_pointwise(recipe[start:end], value) if end > start else recipe[start](value)
        start = max(end, start + 1)
    return value


def _run_pointwise(run: Sequence[Step], value: object) -> object:
    settings = steps.settings()
    found = sources.kind_of(value) if settings else None
    parameters = steps.parameters_of(run) if found else None
    if not found or parameters is None:
        return _run_each(run, value)
    (kind, shape), classes = found, tuple(map(type, run))
    if (code := _codes.get(classes)) is None or not code.is_unchanged():
        code = _codes[classes] = patches.Code(classes)
    if not code.is_original:
        return _run_each(run, value)
    signature = kind, parameters, settings, code
    if (fusion := _fusions.get(signature)) is None:
        if len(_fusions) >= _MOST_SIGNATURES:
            _fusions.clear()
        fusion = _fusions[signature] = _Fusion(kind)
    return fusion.run(run, value, shape)


def _run_each(run: Sequence[Step], value: object) -> object:
    for step in run:
        value = step(value)
    return value


class _Fusion:
    """For one signature. The first call only watches the real steps, so a signature that never
    comes again costs no table. The next few compare the table with them. Any doubt is final."""

    def __init__(self, kind: sources.Kind) -> None:
        self._kind = kind
        self._is_refused = self._is_watched = self._is_trusted = False
        self._table: Table | None = None
        self._calls = 0  # Since the first.

    def run(self, run: Sequence[Step], value: object, shape: Shape) -> object:
        if self._is_refused:
            return _run_each(run, value)
        self._calls += self._is_watched
        if self._is_trusted and self._calls % _BETWEEN_COMPARISONS:
            if (image := self._look_up(value, shape)) is None:
                return _run_each(run, value)
            switch.count[0] += 1
            return image
        before = _generators_mark()
        real = _run_each(run, value)
        if _generators_mark() != before or Form.of(real) is None:
            self._is_refused = True
        elif not self._is_watched:
            self._is_watched = True
        elif self._agrees(run, value, shape, real):
            self._is_trusted = self._calls >= _COMPARED
        else:
            self._is_refused = True
        return real

    def _look_up(self, value: object, shape: Shape) -> torch.Tensor | None:
        try:
            return self._table and self._table.apply(sources.codes_of(value), shape)
        except RuntimeError:  # The tensor has no memory of its own, as under torch.vmap.
            return None

    def _agrees(self, run: Sequence[Step], value: object, shape: Shape, real: object) -> bool:
        try:
            table = self._table = self._table or _table_from_ramp(run, self._kind)
            return table is not None and _are_same(
                table.apply(sources.codes_of(value), shape), real
            )
        except Exception as error:
            if is_interruption(error):
                raise
            return False


_fusions: dict[Hashable, _Fusion] = {}
_codes: dict[tuple[type, ...], patches.Code] = {}  # By the classes of a run's steps.


def _table_from_ramp(run: Sequence[Step], kind: sources.Kind) -> Table | None:
    image, codes = sources.ramp(kind)
    result = _run_each(run, image)
    if (form := Form.of(result)) is None or not isinstance(result, torch.Tensor):
        return None
    bits = np.zeros((kind.channels, 256), np.uint32)
    channels = np.arange(kind.channels)[:, None, None]
    bits[channels, codes] = found = bits_of(result)
    # Unless the steps are pointwise, a byte that comes twice gives two numbers.
    if not np.array_equal(bits[channels, codes], found):
        return None
    recent.appendleft(table := Table(bits, form))
    return table


def _are_same(ours: torch.Tensor, real: object) -> bool:
    if not isinstance(real, torch.Tensor) or Form.of(real) != Form.of(ours):
        return False
    return np.array_equal(bits_of(ours), bits_of(real))


def _generators_mark() -> object:
    every = in_cpython.global_generator(), in_numpy.global_generator(), torch.default_generator
    return [generators.state_mark(each) for each in every]

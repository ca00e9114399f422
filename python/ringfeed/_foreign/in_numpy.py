"""The internals of NumPy's random generators."""

import contextvars
import functools
import inspect
import pickle
import sys
from collections.abc import Callable
from types import CodeType

import numpy as np

from .. import _native
from .probes import probe


@probe("NumPy's RandomState")
def _generators_are_found() -> bool:
    bits = np.random.PCG64(0)
    is_global = np.random.mtrand._rand.get_state == np.random.get_state
    return is_global and np.random.RandomState(bits)._bit_generator is bits


@functools.cache
def global_generator() -> np.random.RandomState:
    """The object behind `np.random.rand()`."""
    _generators_are_found.require()
    return np.random.mtrand._rand


def bits_of(generator: np.random.RandomState) -> np.random.BitGenerator:
    _generators_are_found.require()
    return generator._bit_generator


@probe("NumPy's random generators", "their states are read in full, which is slower")
def _spare_normal_is_in_fields() -> bool:
    generator = np.random.RandomState(np.random.PCG64(0))
    marks = {(generator.standard_normal(), _native.fields_of((generator,)))[1] for _ in range(2)}
    return len(marks) == 2 and _state_is_in_fields(np.random.PCG64)


@functools.cache
def _state_is_in_fields(kind: type[np.random.BitGenerator]) -> bool:
    """Another library's bit generator may keep its state anywhere."""
    if not kind.__module__.startswith("numpy."):
        return False
    bits = kind(0)
    return len({(bits.random_raw(), _native.fields_of((bits,)))[1] for _ in range(3)}) == 3


def state_mark(
    generator: np.random.RandomState | np.random.Generator | np.random.BitGenerator,
) -> bytes:
    """A value that changes whenever the generator's state does, and is far quicker to get."""
    if isinstance(generator, np.random.RandomState):
        bits = bits_of(generator)
        if _spare_normal_is_in_fields.holds() and _state_is_in_fields(type(bits)):
            return _native.fields_of((generator, bits))
        return pickle.dumps(generator.get_state(legacy=False))
    bits = generator.bit_generator if isinstance(generator, np.random.Generator) else generator
    if _spare_normal_is_in_fields.holds() and _state_is_in_fields(type(bits)):
        return _native.fields_of((bits,))
    return pickle.dumps(bits.state)


_seed_watchers: list[Callable[[CodeType], None]] = []


@probe("NumPy's way of seeding a generator that is given no seed")
def _fresh_seeds_are_seen() -> bool:
    members = vars(sys.modules[np.random.BitGenerator.__module__])
    draw = inspect.unwrap(members["randbits"])  # A probe may run twice.

    @functools.wraps(draw)
    def watched(bits: int) -> object:
        caller = sys._getframe(1).f_code
        if not caller.co_name.endswith("_ctor"):  # A copy draws a seed, and then drops it.
            for watcher in _seed_watchers:
                watcher(caller)
        return draw(bits)

    members["randbits"] = watched
    seen: list[CodeType] = []
    _seed_watchers.append(seen.append)
    try:
        np.random.PCG64()
    finally:
        _seed_watchers.remove(seen.append)
    return bool(seen)


def watch_fresh_seeds(watcher: Callable[[CodeType], None]) -> None:
    """From now on, `watcher` gets the code of each function that makes NumPy draw a seed from the
    system. `RandomState(seed)` draws one too, and drops it."""
    _fresh_seeds_are_seen.require()
    _seed_watchers.append(watcher)


_diverted: contextvars.ContextVar[object] = contextvars.ContextVar("diverted")


@probe("NumPy's random generators")
def _draws_are_diverted() -> bool:
    def is_diverted(kind: type[np.random.RandomState] | type[np.random.Generator]) -> bool:
        for name, member in vars(kind).items():
            if not name.startswith("_") and name != "get_state":
                _native.divert(member, _diverted)
        left, taken, alike = (kind(np.random.MT19937(seed)) for seed in (0, 1, 1))
        context = contextvars.Context()
        context.run(_diverted.set, lambda _: taken)
        draws = context.run(left.uniform, 0, 1), context.run(left.standard_normal)
        return draws == (alike.uniform(0, 1), alike.standard_normal())

    return is_diverted(np.random.RandomState) and is_diverted(np.random.Generator)


def divert_draws() -> contextvars.ContextVar[object]:
    """As `in_cpython.divert_draws`, for `RandomState` and `Generator`."""
    _draws_are_diverted.require()
    return _diverted

"""Saving and restoring random generators."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from .. import _native

_PYTHONS: Any = random._inst
_NUMPYS: Any = np.random.mtrand._rand

Accessors = tuple[Callable[[], Any], Callable[[Any], None]]
"""What gets a generator's state, and what sets it."""


def generators_of(owner: object) -> Iterator[Accessors]:
    """Those of `random`, NumPy and torch among its attributes, but for the global ones."""
    for each in getattr(owner, "__dict__", {}).values():
        if isinstance(each, np.random.Generator):
            bits = each.bit_generator
            yield partial(getattr, bits, "state"), partial(setattr, bits, "state")
        elif isinstance(each, np.random.RandomState) and each is not _NUMPYS:
            yield partial(each.get_state, legacy=False), each.set_state
        elif type(each) is random.Random and each is not _PYTHONS:
            yield each.getstate, each.setstate
        elif type(each).__name__ == "Generator" and hasattr(each, "manual_seed"):
            yield _torch_accessors(each)


def _torch_accessors(generator: Any) -> Accessors:
    def put(state: bytes) -> None:
        generator.set_state(generator.get_state().new_tensor(list(state)))

    return lambda: generator.get_state().numpy().tobytes(), put


def stir() -> None:
    """Or a function that seeds a generator might leave it just as it found it."""
    random.random()
    np.random.random()
    if torch := sys.modules.get("torch"):
        torch.rand(1, device="cpu")


class Randomness:
    """The generators that something may draw from. This one knows of none."""

    def get(self) -> Any:
        """The state of the global ones, as something that == compares."""
        return None

    def set(self, state: Any) -> None:
        pass

    def reseed(self, seed: bytes) -> None:
        """Seeds the global ones, each from its own part of 32 bytes."""

    def glance(self) -> Any:
        """Something that changes whenever that state does, and takes far less time."""
        return None

    def get_own(self) -> list[bytes]:
        """The states of the generators that belong to a loader or its sampler."""
        return []

    def set_own(self, states: list[bytes]) -> None:
        pass

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        state = self.get()
        try:
            yield
        finally:
            self.set(state)


class GlobalRandomness(Randomness):
    """Those of `random` and NumPy."""

    def get(self) -> Any:
        name, keys, *rest = np.random.get_state()
        return random.getstate(), (name, np.asarray(keys).tobytes(), *rest)

    def set(self, state: Any) -> None:
        if state is None:  # From a loader that saved none.
            return
        (version, words, gauss), (name, keys, place, has_gauss, spare) = state
        random.setstate((version, tuple(words), gauss))
        np.random.set_state((name, np.frombuffer(keys, np.uint32), place, has_gauss, spare))

    def reseed(self, seed: bytes) -> None:
        random.seed(int.from_bytes(seed[:8], "little"))
        np.random.seed(int.from_bytes(seed[8:12], "little"))  # An array takes five times as long.

    def glance(self, *others: Any) -> Any:
        generators = (_PYTHONS, _NUMPYS, _NUMPYS._bit_generator, *others)
        return _native.fields_of(generators), _PYTHONS.gauss_next

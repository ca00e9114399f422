"""Saving and restoring random generators."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import _native

_PYTHONS: Any = random._inst
_NUMPYS: Any = np.random.mtrand._rand


class Randomness:
    """The generators that something may draw from. This one knows of none."""

    def get(self) -> Any:
        """The state of the global ones, as something that == compares."""
        return None

    def set(self, state: Any) -> None:
        pass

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
        (version, words, gauss), (name, keys, place, has_gauss, spare) = state
        random.setstate((version, tuple(words), gauss))
        np.random.set_state((name, np.frombuffer(keys, np.uint32), place, has_gauss, spare))

    def glance(self) -> Any:
        return _native.fields_of((_PYTHONS, _NUMPYS, _NUMPYS._bit_generator)), _PYTHONS.gauss_next

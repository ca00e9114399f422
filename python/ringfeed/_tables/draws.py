"""Whether a function draws from the global generators of Python, NumPy or torch."""

import enum
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from .._loading.randomness import GlobalRandomness, stir

_ROUNDS = 3
_LEAST_WATCH_SECONDS = 0.1


class Drawer(enum.Enum):
    THE_CALL = enum.auto()
    ANOTHER_THREAD = enum.auto()
    UNKNOWN = enum.auto()


def generators() -> GlobalRandomness:
    if "torch" not in sys.modules:
        return GlobalRandomness()
    from ..torch._random import TorchRandomness

    return TorchRandomness()


def who_drew(call: Callable[[], Any], seconds: float) -> Drawer:
    """After something was drawn during `call`, which took `seconds`."""
    if threading.active_count() == 1:
        return Drawer.THE_CALL
    watched = generators()
    for _ in range(_ROUNDS):
        before = watched.glance()
        time.sleep(max(seconds, _LEAST_WATCH_SECONDS))
        if watched.glance() != before:
            return Drawer.ANOTHER_THREAD
        with watched.preserved():
            stir()
            before = watched.glance()
            call()
            if watched.glance() == before:
                return Drawer.UNKNOWN
    return Drawer.THE_CALL

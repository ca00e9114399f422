"""Whether a function draws from the global generators of Python, NumPy or torch."""

import random
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from .._loading.randomness import GlobalRandomness

_ROUNDS = 3
_LEAST_WATCH_SECONDS = 0.1


def glance() -> tuple[Any, ...]:
    """Two differ if something was drawn in between."""
    torch = sys.modules.get("torch")
    ours = GlobalRandomness().glance()
    if torch is None:
        return (ours,)
    return ours, torch.default_generator.get_state().numpy().tobytes()


def drawn_since(before: tuple[Any, ...]) -> bool:
    return glance()[: len(before)] != before


def is_drawn_by(call: Callable[[], Any], seconds: float) -> bool:
    """After something was drawn during `call`, which took `seconds`: whether that was its own
    doing. False if it may have been another thread's."""
    if threading.active_count() == 1:
        return True
    for _ in range(_ROUNDS):
        _stir()
        before = glance()
        time.sleep(max(seconds, _LEAST_WATCH_SECONDS))
        if drawn_since(before):
            return False
        call()
        if not drawn_since(before):
            return False
    return True


def _stir() -> None:
    """Or a function that seeds a generator would leave it just as it did the last time."""
    random.random()
    np.random.random()
    if torch := sys.modules.get("torch"):
        torch.rand(1, device="cpu")

"""How a loader's state stays right wherever a signal lands.

A handler may run, and raise, between any two bytecodes. So the state is one immutable value, which
changes by one assignment, and all that leads up to that can be done again. The last assignment must
come together with the value reaching the caller, and native code makes that one.
"""

from collections.abc import Callable
from typing import Any, Protocol

from .. import _native


class Stateholder(Protocol):
    state: Any


Step = tuple[Stateholder, Any, list[Any], BaseException | None]
"""An object and its next state; a list of one value, to be taken out; and what to raise instead."""


atomic_method: Callable[[str], Callable[..., Any]] = _native.atomic_method
"""Makes a method that calls the one of that name, and takes the Step that it returns."""

new = tuple.__new__
"""Makes a named tuple from all its fields, in half the time of its class. For once a batch."""

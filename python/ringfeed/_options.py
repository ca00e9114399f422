"""Checks on options, for what the native ones could not even hold."""

import operator
from typing import Any

from . import _native
from ._errors import BadType, BadValue


def count_option(name: str, value: Any, bits: int = 32) -> int | None:
    if value is None:
        return None
    try:
        number = operator.index(value)
    except TypeError:
        raise BadType(f"{name} is {value!r}; give a whole number") from None
    if not 0 <= number < 2**bits:
        raise BadValue(f"{name} is {number}; make it positive, and less than 2**{bits}")
    return number


def size_option(name: str, value: int | str | None) -> int | None:
    return _native.parse_size(value) if isinstance(value, str) else count_option(name, value, 63)


def check_loader_options(
    warn_after: float | None,
    restart_workers: int,
    snapshot_every_n_steps: int | None,
    capacity: int | str | None,
) -> None:
    if warn_after is not None and not warn_after > 0:
        raise BadValue(f"warn_after is {warn_after}; give seconds, or None for no warning")
    if count_option("snapshot_every_n_steps", snapshot_every_n_steps) == 0:
        raise BadValue("snapshot_every_n_steps is 0; make it 1 or more, or None for no snapshots")
    count_option("restart_workers", restart_workers)
    size_option("capacity", capacity)

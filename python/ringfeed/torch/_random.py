"""The states of random generators, as values that compare and that `torch.load` accepts."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .._loading.position import get_plain_random, set_plain_random


def get_generator(generator: torch.Generator) -> bytes:
    return generator.get_state().cpu().numpy().tobytes()


def set_generator(generator: torch.Generator, state: bytes) -> None:
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def get_global() -> tuple[Any, ...]:
    return get_generator(torch.default_generator), get_plain_random()


def set_global(state: tuple[Any, ...]) -> None:
    set_generator(torch.default_generator, state[0])
    set_plain_random(state[1])


@contextlib.contextmanager
def global_preserved() -> Iterator[None]:
    state = get_global()
    try:
        yield
    finally:
        set_global(state)

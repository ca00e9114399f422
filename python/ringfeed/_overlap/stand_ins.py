"""The generators that a marked call draws from, in place of those of the samples.

A client's jitter may come at any moment, on any thread, and by a name that was bound long ago, as
in `from random import random`. So the generators' own methods ask a context variable where to draw.
"""

import contextlib
import contextvars
import functools
import hashlib
import random
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .. import _native
from .._fingerprint import generators
from .._fingerprint.generators import Generator
from .._foreign import in_cpython, in_numpy
from . import modes, scratch

Seeds = dict[str, bytes]
"""For one batch: a seed for each generator, by its place, and under ANY for all else."""
ANY = ""
REPEAT = "repeat"  # With no workers: how often the epoch has asked for these indices.
Seed = tuple[Seeds, tuple[object, ...]]
"""The batch's seeds, and what sets one sample or call apart in that batch."""

_chooser: contextvars.ContextVar["StandIns"] = contextvars.ContextVar("stand_ins")
on_look: contextvars.ContextVar[Callable[[Generator], Generator]] = contextvars.ContextVar(
    "on_look"
)
"""Gives the generator whose state is read, in place of the one that is asked."""
_TORCH_DRAWS = {
    *("rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson"),
    *("uniform_", "normal_", "random_", "bernoulli_", "exponential_", "geometric_", "log_normal_"),
}


def seed_from(*parts: object) -> int:
    """Of 63 bits."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


class StandIns:
    """For one call. Each is made when the call first draws from it, as most calls never do."""

    def __init__(self, places: Mapping[int, str], seed: Seed) -> None:
        """`places` names the samples' generators, by id()."""
        self._places = places
        self._seed = seed
        self._made: dict[int, Generator] = {}

    def __call__(self, generator: Generator) -> Generator:
        if id(generator) not in self._places:
            return generator
        if id(generator) not in self._made:
            self._made[id(generator)] = self._make(generator)
        return self._made[id(generator)]

    def install(self) -> None:
        """In the current context."""
        for variable in _variables():
            variable.set(self)
        generators.marker.set(lambda generator: generators.state_mark(self(generator)))

    def has_drawn(self, generator: Generator) -> bool:
        made = self._made.get(id(generator))
        if made is None or made is generator:
            return False
        return bool(generators.state_of(made) != generators.state_of(self._make(generator)))

    def _make(self, like: Generator) -> Generator:
        (seeds, rest), place = self._seed, self._places[id(like)]
        # With no workers, only torch's state moves in every epoch, and a program may seed no other.
        base = seeds.get(place, seeds[ANY]) if place == "torch" else seeds[ANY]
        seed = seed_from(base, seeds.get(REPEAT), rest, place)
        if isinstance(like, random.Random):
            return random.Random(seed)
        if isinstance(like, np.random.RandomState):
            return np.random.RandomState(np.random.MT19937(seed))
        if isinstance(like, np.random.Generator):
            return np.random.default_rng(seed)
        if isinstance(like, np.random.BitGenerator):
            return like
        made: Generator = sys.modules["torch"].Generator().manual_seed(seed)
        return made


@functools.cache
def _variables() -> tuple[contextvars.ContextVar[Any], ...]:
    return _chooser, on_look, in_cpython.divert_draws(), in_numpy.divert_draws()


def prepare() -> None:
    """Changes nothing for code that runs outside a loader's samples."""
    _variables()
    _native.divert(vars(random.Random.__mro__[1])["getstate"], on_look)
    _native.divert(vars(np.random.RandomState)["get_state"], on_look)
    if torch := sys.modules.get("torch"):
        _native.divert(torch.Generator.get_state, on_look)
        for setter in (torch.Generator.set_state, torch.Generator.manual_seed):
            _native.divert(setter, _chooser)
    _pass_on_to_threads()


@functools.cache
def _pass_on_to_threads() -> None:
    start = threading.Thread.start

    @functools.wraps(start)
    def start_with_stand_ins(thread: threading.Thread) -> None:
        # boto3's downloads retry on threads of their own.
        if (stand_ins := _chooser.get(None)) is not None:
            inherited = stand_ins, scratch.writer.get()
            vars(thread)["run"] = functools.partial(_run_with, *inherited, thread, thread.run)
        start(thread)

    type.__setattr__(threading.Thread, "start", start_with_stand_ins)


def _run_with(
    stand_ins: StandIns,
    writer: scratch.Writer | None,
    thread: threading.Thread,
    run: Callable[[], None],
) -> None:
    del vars(thread)["run"]
    stand_ins.install()
    scratch.writer.set(writer)
    with modes.enter(for_torch(modes.now())), contextlib.suppress(scratch.Clash):
        run()


def for_torch(usual: modes.Modes | None) -> modes.Modes | None:
    """`usual`, with a mode that gives torch's draws their stand-in."""
    if usual is None or _torch_mode() in usual.stacks[0]:
        return usual
    return usual._replace(stacks=((*usual.stacks[0], _torch_mode()), usual.stacks[1]))


@functools.cache
def _torch_mode() -> object:
    import torch

    class Diverting(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self,
            func: Callable[..., object],
            types: object,
            args: tuple[object, ...] = (),
            kwargs: dict[str, Any] | None = None,
        ) -> object:
            kwargs, stand_ins = kwargs or {}, _chooser.get(None)
            if stand_ins is not None and getattr(func, "__name__", "") in _TORCH_DRAWS:
                devices = [each.device for each in args if isinstance(each, torch.Tensor)]
                if all(str(each or "cpu") == "cpu" for each in (*devices, kwargs.get("device"))):
                    given = kwargs.get("generator") or torch.default_generator
                    kwargs = kwargs | {"generator": stand_ins(given)}
            return func(*args, **kwargs)

    return Diverting()

"""What a loader's dataset and collate_fn lead to: their own generators, and their caches."""

import contextlib
import hashlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from ..._errors import BadValue
from ..._fingerprint import Fingerprint, Place, Reads, Scope, fingerprint_of, generators, spell
from ..._fingerprint.bytecode import BY_INDEX, CALLED
from ..._fingerprint.effects import OPENCV_DRAWS, OPENCV_SEED

States = dict[str, Any]
"""Of generators, by their places."""

_ITERATED: Reads = frozenset({("__iter__",), ("__next__",), ("for_worker",)})
_REMIX = ""
_SHALLOW = Scope.NO_BULK | Scope.WORKER_STATE


class Reach:
    """The dataset is walked for each set of workers, and again when it is seen to change."""

    def __init__(self, is_guarded: bool = False) -> None:
        self.is_guarded = is_guarded
        """Whether a worker fails if the dataset changes itself."""
        self.pending: States = {}
        """The saved states of generators that the dataset has yet to make."""
        self._roots: dict[str, tuple[object, Reads]] = {}
        self._found = Fingerprint()
        self.generators: dict[str, Any] = {}
        """By their places, as current() last found them."""
        self._is_walked = False
        self._plain_places: tuple[dict[str, object], dict[int, str]] = {}, {}

    def aim(self, dataset: object, collate_fn: object, is_iterable: bool) -> "Reach":
        known = [root for root, _ in self._roots.values()]
        if not known or known[0] is not dataset or known[1] is not collate_fn:
            reads = _ITERATED if is_iterable else BY_INDEX
            self._roots = {"dataset": (dataset, reads), "collate_fn": (collate_fn, CALLED)}
            self._is_walked = False
        return self

    def walk(self, scope: Scope, earlier: Fingerprint | None) -> Fingerprint:
        return fingerprint_of(self._roots, scope, earlier=earlier)

    def current(self) -> Fingerprint:
        if not self._is_walked or not self._found.is_unchanged():
            found = self.walk(_SHALLOW, self._found)
            self.generators, self._found = _by_place(found), found
            self._is_walked = True
        return self._found

    def expire(self) -> None:
        """Makes current() walk again. Otherwise it would miss a change in a library's object."""
        self._is_walked = False

    def release(self) -> None:
        """Between epochs, the trainer must hold nothing that the dataset may drop."""
        self._found, self.generators, self._is_walked = Fingerprint(), {}, False
        self._plain_places = {}, {}

    def state_mark(self) -> object:
        """A value that changes whenever the generators may have changed. It takes no walk."""
        if not self._found.is_unchanged():
            return object()
        return [generators.state_mark(each) for each in self.generators.values()]

    def states(self) -> States:
        self.current()
        now = {place: generators.state_of(each) for place, each in self.generators.items()}
        return self.pending | now

    def restore(self, states: States) -> None:
        self.current()
        self.pending = {}
        if _REMIX in states:
            return self._remix(states[_REMIX])
        known = _by_former_places(self._found) | self.generators
        for place, state in states.items():
            try:
                generators.set_state(known[place], state)
            except (LookupError, TypeError, ValueError, RuntimeError):  # Absent, or not alike.
                self.pending[place] = state

    def require_restorable(self) -> None:
        """OpenCV shows no one its generator's state, and takes only 32 of its 64 bits as a seed."""
        names = self.current().code.names
        if (draws := names & OPENCV_DRAWS) and OPENCV_SEED not in names:
            raise BadValue(
                f"the loader cannot go on from where it was, as {min(draws).replace(':', '.')} "
                "draws from OpenCV's generator, whose state cannot be saved; begin each sample "
                "with cv2.setRNGSeed(random.getrandbits(31))"
            )

    def _remix(self, seed: bytes) -> None:
        for each in self.generators.values():
            state = repr(generators.state_of(each)).encode()
            generators.reseed(each, _seed_from(seed, state))

    def give_up_pending(self) -> None:
        if self.pending:
            warnings.warn(
                f"the state has a generator at {next(iter(self.pending))}, and the dataset has "
                "none there yet, so it will draw other numbers; make it in __init__",
                RuntimeWarning,
                stacklevel=1,
            )
        self.pending = {}

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        states = self.states()
        try:
            yield
        finally:
            self.restore(states)

    def reseed(self, seed: bytes) -> None:
        """Seeds each generator with hash(seed, its place), so that no two draw alike, and cv2."""
        plain = self._places_with_no_wrappers()
        for place, each in self.generators.items():
            generators.reseed(each, _seed_from(seed, plain.get(id(each), place).encode()))
        if set_seed := getattr(sys.modules.get("cv2"), "setRNGSeed", None):
            set_seed(int.from_bytes(seed[24:28], "little") >> 1)

    def _places_with_no_wrappers(self) -> dict[int, str]:
        """By id(). A walk stops at a mark, and so may first meet a generator by another way."""
        if not self._found.has_marked:
            return {}
        if self._plain_places[0] != self.generators:
            plain = _by_place(self.walk(_SHALLOW | Scope.NO_WRAPPERS, self._found))
            self._plain_places = self.generators, {id(each): at for at, each in plain.items()}
        return self._plain_places[1]

    def __reduce__(self) -> tuple[object, ...]:
        return Reach, (self.is_guarded,)


def remixed(seed: bytes) -> States:
    """Stands for states: each generator is seeded with hash(seed, its present state)."""
    return {_REMIX: seed}


def _seed_from(seed: bytes, text: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(text, digest_size=8, key=seed).digest(), "little") >> 1


def _by_place(found: Fingerprint) -> dict[str, Any]:
    first_places: dict[int, tuple[str, Any]] = {}
    for place, each in found.generators:
        first_places.setdefault(id(each), (_name(place), each))
    named: dict[str, Any] = {}
    for name, each in first_places.values():
        named[f"{name} #{len(named)}" if name in named else name] = each
    return named


def _by_former_places(found: Fingerprint) -> dict[str, Any]:
    """Stored states may reach a generator through a cached method, as in `dataset.load.rng`."""
    return {
        _name((*method, *place[len(method) - 1 :])): each
        for method in found.own_methods
        for place, each in found.generators
        if place[: len(method) - 1] == method[:-1]
    }


def _name(place: Place) -> str:
    return ascii(spell(place))[1:-1]

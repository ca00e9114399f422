"""One pass over a loader's sampler, which can be saved and taken up again."""

import copy
from collections.abc import Iterator
from typing import Any

import torch

from .._errors import BadValue
from .._loading.position import is_stateful
from . import _random

_NOTHING = object()


class Sampling:
    """Make it just before the pass starts, as it notes what a sampler may shuffle by."""

    def __init__(self, loader: Any) -> None:
        self._sampler = loader._index_sampler
        # A batch sampler usually wraps the one that has the generator or the state.
        chain = [self._sampler]
        while hasattr(chain[-1], "sampler") and len(chain) < 8:
            chain.append(chain[-1].sampler)
        self._stateful: Any = next(filter(is_stateful, chain), None)
        generators = (getattr(each, "generator", None) for each in (loader, *chain))
        self._generators = [each for each in generators if isinstance(each, torch.Generator)]
        # A sampler may shuffle in iter() or in its first next(), and others draw in between.
        self._at_iter = self._at_first = self._get_random()
        self._is_endless = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        self._drawn = 0
        self._exhausted = False
        self.iterator: Iterator[Any] = iter(())

    def __iter__(self) -> "Sampling":
        return self

    def __next__(self) -> Any:
        if self._drawn == 0:
            self._at_first = self._get_random()
        indices = next(self.iterator, _NOTHING)
        if indices is _NOTHING:
            self._exhausted = True
            raise StopIteration
        self._drawn += 1
        return indices

    def state(self) -> dict[str, Any]:
        state = {
            "at_iter": self._at_iter,
            "at_first": self._at_first,
            "generators": self._get_generators(),
            "drawn": self._drawn,
            "exhausted": self._exhausted,
        }
        for key, each in (("sampler", self._stateful), ("iterator", self.iterator)):
            if is_stateful(each):
                state[key] = copy.deepcopy(each.state_dict())
        return state

    def resume(self, state: dict[str, Any]) -> None:
        self._at_iter, self._at_first = state["at_iter"], state["at_first"]
        self._drawn, self._exhausted = state["drawn"], state["exhausted"]
        with _random.global_preserved():
            self._set_random(self._at_iter)
            if self._exhausted:
                self._restore_at_end(state)
            else:
                self._restore_midway(state)
        self._set_generators(state["generators"])

    def _restore_midway(self, state: dict[str, Any]) -> None:
        self.iterator = self._load(state)
        self._set_random(self._at_first)
        if "sampler" in state or "iterator" in state or self._is_endless:
            return
        for _ in range(self._drawn):
            if next(self.iterator, _NOTHING) is _NOTHING:
                raise BadValue(
                    f"the sampler ended before batch {self._drawn}, where the state was saved; "
                    "resume with the same dataset, sampler and batch size"
                )

    def _restore_at_end(self, state: dict[str, Any]) -> None:
        # Some samplers take a loaded state to mean "skip that many in the next pass", and need
        # that pass made. Others are ready for the next epoch, and must not lose its first index.
        self.iterator = iter(())
        if "sampler" in state and next(self._load(state), _NOTHING) is not _NOTHING:
            self._stateful.load_state_dict(copy.deepcopy(state["sampler"]))

    def _load(self, state: dict[str, Any]) -> Iterator[Any]:
        if "sampler" in state:
            self._stateful.load_state_dict(copy.deepcopy(state["sampler"]))
        iterator: Any = iter(self._sampler)
        if "iterator" in state:
            iterator.load_state_dict(copy.deepcopy(state["iterator"]))
        return iterator  # type: ignore[no-any-return]

    def _get_random(self) -> dict[str, Any]:
        return {"global": _random.get_global(), "generators": self._get_generators()}

    def _set_random(self, state: dict[str, Any]) -> None:
        _random.set_global(state["global"])
        self._set_generators(state["generators"])

    def _get_generators(self) -> list[bytes]:
        return [_random.get_generator(each) for each in self._generators]

    def _set_generators(self, states: list[bytes]) -> None:
        if len(states) != len(self._generators):
            raise BadValue("the state was saved with other generators; resume with the same ones")
        for generator, state in zip(self._generators, states, strict=True):
            _random.set_generator(generator, state)

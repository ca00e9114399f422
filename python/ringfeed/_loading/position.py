"""How far a worker has got, and how another takes up from there."""

import contextlib
import pickle
import random
import time
from dataclasses import dataclass, field
from typing import Any, Final, Protocol, TypeGuard

import numpy as np

from .._errors import BadValue
from .protocol import Fetcher, Job

Snapshot = bytes | str | bool | None
"""What comes with a reply: a new state, why there is none, REPLAY, or None if nothing changed."""

REPLAY: Final = True
"""The state changed, and can be had again by fetching this batch again."""

# Looking at the random generators costs as much as a small batch. Until one is seen to be used,
# it is done for the first batches, and then only this often.
_CLOSE_LOOKS = 32
_SECONDS_BETWEEN_LOOKS = 0.01


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> None: ...


def is_stateful(value: Any) -> TypeGuard[Stateful]:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def get_plain_random() -> tuple[Any, ...]:
    """The state of `random` and of NumPy's global generator, in plain values."""
    name, keys, *rest = np.random.get_state()
    return random.getstate(), (name, np.asarray(keys).tobytes(), *rest)


def set_plain_random(state: tuple[Any, ...]) -> None:
    (version, words, gauss), (name, keys, *rest) = state
    random.setstate((version, tuple(words), gauss))
    place, has_gauss, spare = rest
    np.random.set_state((name, np.frombuffer(keys, np.uint32), place, has_gauss, spare))


@dataclass
class Position:
    """A worker's last snapshot, and the batches that it has fetched since."""

    snapshot: bytes | None = None
    replay: list[list[Any]] = field(default_factory=list)
    """Pairs of indices and how many times in a row, as those of an iterable source never differ."""
    exhausted: bool = False
    fault: str | None = None

    def advance(self, indices: Any, snapshot: Snapshot, iterable: bool) -> None:
        if isinstance(snapshot, bytes):
            self.snapshot, self.replay, self.fault = snapshot, [], None
        elif isinstance(snapshot, str):
            self.fault = snapshot
        elif snapshot is REPLAY and iterable and self.replay:
            self.replay[-1][1] += 1
        elif snapshot is REPLAY:
            self.replay.append([indices, 1])

    def copy(self) -> "Position":
        replay = [list(pair) for pair in self.replay]
        return Position(self.snapshot, replay, self.exhausted, self.fault)

    def to_state(self) -> dict[str, Any]:
        if self.fault is not None:
            raise BadValue(f"the dataset's state could not be saved: {self.fault}")
        # Unpickled, so that loading a state never runs a pickle that was hidden inside it.
        snapshot = None if self.snapshot is None else pickle.loads(self.snapshot)
        return {"snapshot": snapshot, "replay": self.copy().replay, "exhausted": self.exhausted}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Position":
        snapshot = None if state["snapshot"] is None else pickle.dumps(state["snapshot"])
        return cls(snapshot, state["replay"], state["exhausted"]).copy()


class Source:
    """A job's fetcher, which can be snapshot after every `interval` batches, and restored."""

    def __init__(self, job: Job, interval: int | None) -> None:
        self._job = job
        self._interval = interval
        self._random: Any = None
        self._uses_random = False
        self._next_look = 0.0
        self._fetched = 0
        self.is_stateful = False
        self.fetcher: Fetcher

    def begin(self, epoch_argument: Any, position: Position) -> Snapshot:
        """Starts an epoch, or goes on with one. Returns the snapshot of a fresh start."""
        job = self._job
        saved = {} if position.snapshot is None else pickle.loads(position.snapshot)
        if "dataset" in saved:
            job.dataset.load_state_dict(saved["dataset"])
        if "random" in saved:
            job.set_random(saved["random"])
        # Taken first, as iter() may itself draw random numbers.
        start = self.snapshot(under_way=False) if self._interval else None

        self.fetcher = job.make_fetcher(epoch_argument)
        self.is_stateful = is_stateful(job.dataset) or is_stateful(self._iterator())
        if "iterator" in saved:
            self._iterator().load_state_dict(saved["iterator"])
        if saved.get("under_way"):
            job.set_random(saved["random"])
            vars(self.fetcher)["ended"] = saved["ended"]
        for indices, times in position.replay:
            for _ in range(times):
                # What failed then has been reported then.
                with contextlib.suppress(Exception):
                    self.fetcher.fetch(indices)
        self._fetched = 0
        return start

    def after_fetch(self, exhausted: bool) -> Snapshot:
        if not self._interval:
            return None
        self._fetched += 1
        if self.is_stateful or self._job.iterable:
            due = self.is_stateful and self._fetched % self._interval == 0
            return self.snapshot() if due or exhausted else REPLAY
        if self._uses_random:
            return self.snapshot() if self._fetched % self._interval == 0 else REPLAY
        now = time.monotonic()
        if self._fetched > _CLOSE_LOOKS and now < self._next_look:
            return None
        self._next_look = now + _SECONDS_BETWEEN_LOOKS
        self._uses_random = self._job.get_random() != self._random
        return self.snapshot() if self._uses_random else None

    def snapshot(self, under_way: bool = True) -> bytes | str:
        dataset = self._job.dataset
        try:
            self._random = self._job.get_random()
            state = {"random": self._random, "under_way": under_way}
            if is_stateful(dataset):
                state["dataset"] = dataset.state_dict()
            if under_way:
                state["ended"] = getattr(self.fetcher, "ended", False)
                if self._iterator() is not dataset and is_stateful(self._iterator()):
                    state["iterator"] = self._iterator().state_dict()
            return pickle.dumps(state, protocol=4)
        except Exception as error:
            # It matters only to someone who asks for the loader's state.
            return f"{type(error).__name__}: {error}"

    def _iterator(self) -> Any:
        return getattr(self.fetcher, "dataset_iter", None)

"""A dataset as one worker reads it, with snapshots of where it stands."""

import contextlib
import functools
import itertools
import pickle
import warnings
from typing import TYPE_CHECKING, Any

from .. import _passes
from .._duck_typing import is_stateful
from .._errors import BadValue
from .._native import Meter
from .._overlap import datasets, marked
from .accounts.stages import SAMPLES, Counts
from .job import Fetcher, IndexFetcher, Job
from .options import SnapshotInterval
from .resume import checksums
from .resume.position import BEGIN, REPLAY, Check, Position, StateNote
from .resume.reach import Reach
from .resume.spacing import Spacing
from .resume.state import State

if TYPE_CHECKING:
    from .overlapping import Overlapping

_NOTHING = object()
_LAST_CALLS_SECONDS = 5.0
_RANDOM = "random", "random_of_dataset", "random_of_turns"


class Source:
    """States are taken and loaded when torchdata would: the dataset's, then iter(), then the
    iterator's. `owns_random` is false in the trainer, whose generators are saved elsewhere."""

    def __init__(
        self, job: Job, interval: SnapshotInterval, meter: Meter, counts: Counts, owns_random: bool
    ) -> None:
        self.job = job
        self._collate_fn = job.collate_fn  # As the user gave it.
        self._meter = meter
        self._counts = counts
        self._interval = interval
        self._spacing = Spacing(interval)
        self._check_spacing = Spacing("auto")
        self._owns_random = owns_random
        self._mark_at_snapshot: object = None  # Of the generators, while none has drawn since.
        self._epoch: State = {}  # What each snapshot repeats.
        self._fetcher: Fetcher | None = None
        self._fetched = 0
        self._loaded_end: bytes | None = None
        self.is_stateful = False
        self.exhausted = False
        self.overlapping: Overlapping | None = None
        self._argument: object = None

    @functools.cached_property
    def reach(self) -> Reach:
        """Read only once the job has started, as worker_init_fn may swap the dataset."""
        reach = self.job.reach.aim(self.job.dataset, self._collate_fn, self.job.iterable)
        if self._owns_random and self.job.worker_init_fn is not None:
            reach.expire()
            reach.current()
        return reach

    def begin(self, argument: object) -> StateNote:
        is_new = self._fetcher is None
        is_as_forked = is_new and self._owns_random and self.job.worker_init_fn is None
        if self._owns_random:  # The trainer's own passes begin in engine.py.
            _passes.begin(is_as_forked)
        self._open(argument)
        if not self._interval:
            return None
        if not self.is_stateful:
            self._mark_at_snapshot = self._generators_mark()
            return pickle.dumps(self._epoch | {"under_way": False})
        # A generator that has yet to start may still show the end of the last epoch.
        snapshot = self.snapshot() if is_new or not self.job.iterable else None
        return snapshot if isinstance(snapshot, bytes) else REPLAY

    def fetch(self, indices: object) -> object:
        """Raises StopIteration, and sets `exhausted`, when an iterable source has ended."""
        assert self._fetcher is not None
        self._fetched += 1
        if self.reach.pending and not self.job.iterable:
            self._make_generators(indices)
        try:
            if _passes.has_caches:
                _passes.batch = _passes.Batch(self.job.dataset, indices)
            if self.overlapping is not None:
                return self.overlapping.fetch(self._fetcher, indices, self._argument)
            return self._fetcher.fetch(indices)
        except Exception as error:
            self._meter.lap(SAMPLES)
            if isinstance(error, StopIteration):
                self.exhausted = self.job.iterable
            raise
        finally:
            _passes.batch = None

    @property
    def reads_ahead(self) -> bool:
        """Whether batches may be started before their turn."""
        overlapping = self.overlapping
        is_able = overlapping is not None and overlapping.may_read_ahead
        return is_able and isinstance(self._fetcher, IndexFetcher) and not self.reach.pending

    @property
    def started(self) -> int:
        """How many batches have been started, and not yet fetched."""
        return 0 if self.overlapping is None else len(self.overlapping.turns.started)

    @property
    def has_room_for_calls(self) -> bool:
        return self.overlapping is not None and self.overlapping.turns.shared.callers.has_room()

    def start(self, indices: object) -> None:
        """Sets a batch's marked calls going. Batches are fetched in the order of their starts."""
        assert self.overlapping is not None and isinstance(self._fetcher, IndexFetcher)
        _passes.batch = _passes.Batch(self.job.dataset, indices)
        try:
            self.overlapping.start(self._fetcher, indices)
        finally:
            _passes.batch = None

    def seed_batch(self, seed: bytes) -> None:
        self.job.seed_batch(seed)
        self.reach.reseed(seed)
        if self.overlapping is not None:
            self.overlapping.seed_batch(seed)

    def close(self) -> None:
        if self.overlapping is not None:
            self.overlapping.turns.close()
            if self._owns_random:  # The worker's exit would leave a file half written.
                self.overlapping.turns.shared.callers.await_idle(_LAST_CALLS_SECONDS)

    def note(self, batch: object) -> StateNote:
        """Call after each fetch()."""
        if not self._interval:
            return None
        if self.is_stateful:
            # With a number of steps, the end is noted too, as torchdata does.
            is_due = self._spacing.is_due() or (self.exhausted and self._interval != "auto")
            return self.snapshot() if is_due else REPLAY
        if self.job.iterable:
            return self.snapshot() if self.exhausted else self._check(batch)
        if not self._owns_random:
            return None
        if self._mark_at_snapshot is not None and self._mark_at_snapshot == self._generators_mark():
            return None
        self._mark_at_snapshot = None
        return self.snapshot() if self._spacing.is_due() else REPLAY

    def snapshot(self) -> bytes | str:
        dataset, iterator = self.job.dataset, self._iterator()
        try:
            with self._spacing.paying():
                state = {"under_way": True, "argument": self._epoch["argument"]}
                state["ended"] = self.exhausted or getattr(self._fetcher, "ended", False)
                state["fetched"] = self._fetched
                state |= self._generators()
                for key in _RANDOM if self.job.iterable else ():
                    state |= {f"{key}_at_iter": self._epoch[key]} if key in self._epoch else {}
                if iterator is not dataset and is_stateful(dataset):
                    state["dataset"] = dataset.state_dict()
                if is_stateful(iterator):
                    state["iterator"] = iterator.state_dict()
                return pickle.dumps(state, protocol=4)
        except Exception as error:
            # It matters only to someone who asks for the loader's state.
            return f"{type(error).__name__}: {error}"

    def restore(self, position: Position) -> None:
        """Takes up where another worker left off."""
        if position.fault is not None:
            raise BadValue(f"the dataset's state could not be saved: {position.fault}")
        if position.snapshot is not None:
            if self._owns_random:
                self.reach.require_restorable()
            self._load(position.snapshot)
        first: list[int] = []
        for kind, argument, times, _ in position.replay():
            if kind == BEGIN:
                self._open(argument)
                continue
            for _ in range(times):
                batch = None
                with contextlib.suppress(Exception):  # What failed then was reported then.
                    batch = self.fetch(argument)
                if position.check is not None and position.check[0] == self._fetched:
                    _compare(position.check[1], checksums.of_batch(batch), first)
                elif position.check is not None and not first:
                    first = checksums.of_batch(batch)
        if self.exhausted and not position.exhausted and not self.is_stateful:
            raise BadValue(_NOT_REPEATED.format("ended before the place where the state was saved"))
        self.exhausted = position.exhausted
        if not self.is_stateful and not self.job.iterable:
            self._mark_at_snapshot = self._generators_mark()

    def _open(self, argument: object) -> None:
        ended, self._loaded_end = self._loaded_end, None
        if ended is not None:
            self._use_up(ended)
        self._look_for_marks()
        if self._interval:
            self._epoch = {"argument": argument} | self._generators()
        self._argument = argument
        self._fetcher = self.job.make_fetcher(argument, self._meter)
        if self.overlapping is not None:
            self.overlapping.reseed(argument)
        self.is_stateful = bool(self._interval) and any(
            map(is_stateful, (self.job.dataset, self._iterator()))
        )
        self.exhausted = False
        self._fetched = 0

    def _look_for_marks(self) -> None:
        """Before the first epoch. A dataset that marks nothing is not walked for this."""
        if self._fetcher is not None or self.overlapping is not None:
            return
        job = self.job
        is_marked = bool(marked.in_use or self._interval) and self.reach.current().has_marked
        is_async = not job.iterable and datasets.has_async_part(job.dataset)
        if is_marked or (is_async and not datasets.runs_coroutines(self._collate_fn)):
            from .overlapping import Overlapping  # It imports greenlet and asyncio.

            self.overlapping = Overlapping(
                job, self._collate_fn, self.reach, self._meter, self._counts, self._owns_random
            )

    def _load(self, snapshot: bytes) -> None:
        saved = self._apply(snapshot)
        if not self.job.iterable or "dataset" not in saved:
            return
        if self._owns_random:
            self._loaded_end = snapshot if saved.get("ended") else None
        elif saved.get("ended"):
            self._use_up(snapshot)  # In the trainer, the next epoch has another Source.
        elif saved.get("fetched") == 0:
            self._use_up(snapshot)  # The epoch before may have left its end there.
            self._open(saved["argument"])

    def _apply(self, snapshot: bytes) -> State:
        saved: State = pickle.loads(snapshot)
        dataset = self.job.dataset
        if "dataset" in saved:
            dataset.load_state_dict(saved["dataset"])
        self._look_for_marks()
        self._set_generators(saved, "_at_iter" if "random_at_iter" in saved else "")
        self._open(saved["argument"])
        if "iterator" in saved:
            self._iterator().load_state_dict(saved["iterator"])
        elif "dataset" in saved and self._iterator() is dataset:  # In format version 1.
            dataset.load_state_dict(saved["dataset"])
        if saved["under_way"]:
            self._set_generators(saved, "")
            if self.job.iterable and self.is_stateful and not saved["ended"]:
                self.reach.give_up_pending()  # Its __iter__ will make them afresh.
            vars(self._fetcher)["ended"] = saved["ended"]
        return saved

    def _generators(self) -> State:
        own = self.reach.states()
        state = {"random": self.job.randomness.get()} | ({"random_of_dataset": own} if own else {})
        return state | ({"random_of_turns": self.overlapping.seeds} if self.overlapping else {})

    def _set_generators(self, saved: State, when: str) -> None:
        self.job.randomness.set(saved[f"random{when}"])
        self.reach.restore(saved.get(f"random_of_dataset{when}", {}))
        if self.overlapping is not None and f"random_of_turns{when}" in saved:
            self.overlapping.seeds = saved[f"random_of_turns{when}"]

    def _generators_mark(self) -> object:
        seeds = self.overlapping and self.overlapping.seeds
        return self.job.randomness.state_mark(), self.reach.state_mark(), seeds

    def _make_generators(self, indices: object) -> None:
        """A dataset may make a generator on first use, so it is used once before the restore."""
        assert self._fetcher is not None
        with (
            self.job.randomness.preserved(),
            self.reach.preserved(),
            contextlib.suppress(Exception),
        ):
            if self.overlapping is None:
                self._fetcher.fetch(indices)
            else:
                self.overlapping.rehearse(self._fetcher, indices)
        self.reach.give_up_pending()

    def _use_up(self, snapshot: bytes) -> None:
        """Some streams take a state of their end to mean "skip all in the next pass", and need that
        pass made. Others have rewound, and must not lose their first sample."""
        with self.job.randomness.preserved(), self.reach.preserved():
            if next(self._iterator(), _NOTHING) is not _NOTHING:
                self.job.dataset.load_state_dict(pickle.loads(snapshot)["dataset"])

    def _check(self, batch: object) -> Check | bool:
        if batch is None or not self._check_spacing.is_due():
            return REPLAY
        with self._check_spacing.paying():
            return self._fetched, checksums.of_batch(batch)

    def _iterator(self) -> Any:
        return getattr(self._fetcher, "dataset_iter", None)


_NOT_REPEATED = (
    "the dataset was read again to resume it, and {}; make it give the same samples from the same "
    "seeds, or give it state_dict() and load_state_dict()"
)


def _compare(saved: list[int], again: list[int], earlier: list[int]) -> None:
    if saved == again:
        return
    # A part that an earlier batch had too, like a mask of ones, shows nothing.
    if not any(a == b != c for a, b, c in itertools.zip_longest(saved, again, earlier)):
        raise BadValue(_NOT_REPEATED.format("gave other samples"))
    # The same samples may have been augmented by a generator of the dataset's own.
    warnings.warn(_NOT_REPEATED.format("gave a batch that differs in part"), RuntimeWarning, 1)

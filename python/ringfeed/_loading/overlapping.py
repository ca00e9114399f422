"""How a source reads a dataset that marks calls with `overlap`, or is async."""

import collections
import functools
import hashlib
import operator
import pickle
import weakref
from typing import Any

from .._duck_typing import attribute, is_stateful
from .._errors import BadValue
from .._fingerprint.fingerprint import BEHIND_MARK, Fingerprint
from .._native import Meter
from .._overlap import datasets, hazards, lending
from .._overlap.lending import ANY, Seeds
from .._overlap.sample import InPlace, is_owned
from .._overlap.stand_ins import REPEAT
from .._overlap.turns import Label, Turns, Work
from .accounts import stages
from .accounts.stages import Counts
from .job import Fetcher, IndexFetcher, Job
from .resume.reach import Reach

_MOST_REMEMBERED = 1 << 16


class Overlapping:
    """Samples that draw out of turn, and marked calls, are seeded from their batch's seeds. A batch
    may start before the last has drawn, so a worker's seeds form a chain from the epoch's start."""

    def __init__(
        self,
        job: Job,
        collate_fn: object,
        reach: Reach,
        meter: Meter,
        counts: Counts,
        is_in_worker: bool,
    ) -> None:
        self.turns = Turns()
        self._job, self._reach, self._meter, self._counts = job, reach, meter, counts
        self._collate_fn, self._is_in_worker = collate_fn, is_in_worker
        self._times_asked: collections.Counter[int] = collections.Counter()
        self._parts = datasets.Parts(job.dataset, collate_fn)
        self._next_seeds: Seeds = {ANY: b""}
        self._counted = 0.0, 0.0, 0.0, 0.0
        self._found = Fingerprint()
        self._judged: object = None
        # A snapshot of a dataset must not show the next batch's samples. And an async sample's
        # timeouts would run on while the trainer is away.
        is_plain = not job.iterable and not is_stateful(job.dataset)
        self.may_read_ahead = is_plain and not datasets.has_async_part(job.dataset)
        weakref.finalize(self, self.turns.shared.callers.rest)

    @property
    def seeds(self) -> Seeds:
        """Of the batch that is to be fetched next."""
        return self.turns.started[0].seeds if self.turns.started else self._next_seeds

    @seeds.setter
    def seeds(self, seeds: Seeds) -> None:
        """Of the batch that is to be started next."""
        self._next_seeds = seeds

    def share_limits(self, workers: int) -> None:
        self.turns.shared.callers.workers = workers

    def seed_batch(self, seed: bytes) -> None:
        self._next_seeds = {ANY: seed}

    def reseed(self, argument: object) -> None:
        """From the generators as they stand, and from the seeds so far."""
        self._refresh()
        states = self.turns.shared.lender.states() | {ANY: self._job.randomness.get()}
        # An argument is an epoch's number or seed. Without one, only the chain tells epochs apart.
        earlier = self._next_seeds if argument is None else {}
        self._next_seeds = {
            place: _hash(pickle.dumps((earlier.get(place), argument, state), protocol=4))
            for place, state in states.items()
        }

    def start(self, fetcher: IndexFetcher, indices: object) -> None:
        self._refresh()
        seeds = self._take_seeds()
        try:
            works = self._split(fetcher, indices)
        except Exception:  # It will be raised again when the batch is fetched.
            works = []
        if works:
            self._judge(works[0].label.is_batch)
        before = self._reach.generators
        self.turns.start(indices, works, seeds)
        self._reach.current()
        for place, each in self._reach.generators.items():
            if before.get(place, each) is not each and not place.startswith(BEHIND_MARK):
                self.turns.drop_all()
                raise BadValue(
                    f"a sample replaces {place} before its marked call, so it would draw from "
                    "another sample's generator; keep that in a local variable"
                )

    def fetch(self, fetcher: Fetcher, indices: object, argument: object) -> object:
        turns = self.turns
        if not self._is_in_worker:  # The trainer saves its generators, and no seeds.
            self._next_seeds = {}
            # The generators may stand still, so batches that ask for the same must differ by this.
            asked = hash(repr(indices))
            if len(self._times_asked) > _MOST_REMEMBERED:
                self._times_asked.clear()
            self._times_asked[asked] += 1
            self.reseed(argument)
            self._next_seeds[REPEAT] = b"%d" % self._times_asked[asked]
        try:
            if not isinstance(fetcher, IndexFetcher):
                self._refresh()
                with InPlace(turns.shared, (self._take_seeds(), ())).enter():
                    return fetcher.fetch(indices)
            if not turns.started or turns.started[0].indices is not indices:
                turns.drop_all()
                self.start(fetcher, indices)
            self._refresh()
            with InPlace(turns.shared, (self.seeds, ())).enter():  # For collate_fn.
                return fetcher.fetch(indices, lambda *_: self._finish(fetcher, indices))
        finally:
            self._count()

    def rehearse(self, fetcher: Fetcher, indices: object) -> None:
        """Fetches a batch that counts for nothing."""
        seeds = self._next_seeds
        try:
            self.fetch(fetcher, indices, None)
        finally:
            self._next_seeds = seeds

    def describe_wait(self) -> str:
        waiting = self.turns.describe_wait()
        return "" if waiting is None else f"{stages.name_samples(*waiting[0])} awaits {waiting[1]}"

    def _refresh(self) -> None:
        shared, found = self.turns.shared, self._reach.current()
        if found is not self._found:
            self.turns.may_repeat = not is_stateful(self._job.dataset) and _changes_nothing(found)
            self._found = found
        shared.locks = [each for each in found.locks if not is_owned(each[1])]  # By the trainer.
        shared.lender.manage(lending.with_globals(self._reach.generators))

    def _judge(self, is_batched: bool) -> None:
        """Reads the samples' code again only if that code, or a library's object, is new."""
        found = self._found
        if self._judged is None or self._judged != (found.code.read, found.handles):
            self._judged = found.code.read, found.handles
            parts = {id(each): each for each in datasets.parts_of(self._job.dataset)}.values()
            waiting = [each for each in parts if self._parts.may_wait(each)]
            others = [each for each in parts if not self._parts.may_wait(each)]
            if waiting:
                verdict = hazards.judge(waiting, others, self._collate_fn, is_batched, found)
                self.turns.follow(verdict)

    def _take_seeds(self) -> Seeds:
        seeds = self._next_seeds
        self._next_seeds = {place: _hash(seed) for place, seed in seeds.items()}
        return seeds

    def _split(self, fetcher: IndexFetcher, indices: object) -> list[Work]:
        dataset = self._job.dataset
        asked, get_many = fetcher.split(indices)
        # A Subset's own __getitems__ would only keep the samples from taking turns.
        if get_many is not None and attribute(datasets.without_subsets(dataset), "__getitems__"):
            make = functools.partial(get_many, asked)
            return [Work(Label(asked, True), make, self._parts.may_wait(dataset))]
        every: list[Any] = list(asked)
        return [
            Work(Label(index, False), functools.partial(operator.getitem, dataset, index), may_wait)
            for index, may_wait in zip(every, self._parts.may_wait_at(dataset, every), strict=True)
        ]

    def _finish(self, fetcher: IndexFetcher, indices: object) -> object:
        batch = self.turns.finish()
        if not batch.samples:
            return self._split(fetcher, indices)  # It is empty, or raises.
        for label, sample in zip(batch.labels, batch.samples, strict=False):
            if sample.error is not None:
                stages.add_note(sample.error, *label)
                raise sample.error
            if label.is_batch:
                return sample.values.pop()
            self._meter.note(sample.seconds, label.asked)
        return [sample.values.pop() for sample in batch.samples]

    def _count(self) -> None:
        turns, callers = self.turns, self.turns.shared.callers
        totals = callers.calls, callers.seconds, turns.waited, turns.waited_with_room
        self._counts += tuple(map(operator.sub, totals, self._counted))
        self._counted = totals


def _changes_nothing(found: Fingerprint) -> bool:
    """Whether making a sample leaves all as it was, but for generators and handles."""
    written = found.written_places()
    return not (found.cursors or found.code.may_write) and all(map(found.has_handle_in, written))


def _hash(text: bytes) -> bytes:
    return hashlib.blake2b(text, digest_size=16).digest()

"""A loader that needs only NumPy."""

import copy
import dataclasses
import functools
import hashlib
import multiprocessing
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np

from ._closing import Closing
from ._duck_typing import attribute, is_stateful
from ._errors import BadType, BadValue
from ._loading.accounts.ledger import books_of
from ._loading.accounts.readings import Setting
from ._loading.auto import Auto, number_for
from ._loading.delivery.buffer_route import BufferRoute
from ._loading.delivery.pipeline import Pipeline
from ._loading.engine import Crew, Engine, Epoch, Past
from ._loading.job import Collate
from ._loading.loader_state import LoaderState, Now
from ._loading.numpy_job import NumpyJob
from ._loading.options import NEVER, Options, SnapshotInterval
from ._loading.policies.in_turn import InTurn
from ._loading.policies.policy import Forecast, Outline, Plan, Policy
from ._loading.resume import plain, shares
from ._loading.resume.handover import Heir, place_of_process
from ._loading.resume.randomness import GlobalRandomness, Randomness
from ._loading.resume.reach import Reach
from ._loading.resume.sampling import Order, Sampling, in_batches
from ._loading.resume.shares import Numbers, Share
from ._loading.resume.state import State, packed
from ._loading.sharing.membership import Membership
from ._loading.step import Step, atomic_method
from ._options import count_option
from ._processes import machine, starting


class Loader(Closing):
    """Batches of NumPy or device arrays, made by worker processes. Each iter() is the next epoch.

    `source` has `__len__` and `__getitem__`, or is iterable. Workers share an iterable one by
    `source.for_worker(index, count)` if it has that; otherwise each reads all of it, and keeps
    one batch in every `count`.

    Args:
        batch_size: None gives the samples one by one.
        seed: With the epoch, it decides the shuffle, and seeds `random` and NumPy in each worker.
        collate_fn: Makes a batch of a list of samples. The default is `ringfeed.collate`.
        device: As for a Receiver: arrays arrive as DeviceTensor.
        shard: (index, count): this loader gives that share of the source, as one rank of a job.

    The rest are as for `ringfeed.torch.DataLoader`.
    """

    def __init__(
        self,
        source: object,
        batch_size: int | None = 1,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        num_workers: int | Literal["auto"] = 1,
        collate_fn: Collate | None = None,
        device: str | None = None,
        device_prefetch: int = 2,
        shard: tuple[int, int] = (0, 1),
        prefetch_factor: int = 2,
        persistent_workers: bool = False,
        in_order: bool = True,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        warn_after: float | None = 60.0,
        restart_workers: int = 0,
        snapshot_every_n_steps: SnapshotInterval = "auto",
        capacity: int | str | None = None,
        prefetch_epochs: bool = False,
        shared: bool = False,
    ) -> None:
        iterable = not (attribute(source, "__getitem__") and attribute(source, "__len__"))
        if iterable and not attribute(source, "__iter__"):
            raise BadType(f"a {type(source).__name__} can be neither indexed nor iterated over")
        if iterable and shuffle:
            raise BadValue("an iterable source cannot be shuffled here; let it shuffle itself")
        for name, value in (("batch_size", batch_size), ("prefetch_factor", prefetch_factor)):
            if count_option(name, value) == 0:
                raise BadValue(f"{name} is 0; make it 1 or more")
        if not 0 <= shard[0] < shard[1] or timeout < 0:
            raise BadValue(
                f"shard is {shard} and timeout {timeout}; give (index, count) and seconds"
            )
        self._auto = Auto() if num_workers == "auto" else None
        if num_workers == "auto":
            num_workers = int(number_for(machine.local_ranks()))
        count_option("num_workers", num_workers)
        count_option("seed", seed, 64)
        if isinstance(multiprocessing_context, str):
            multiprocessing_context = multiprocessing.get_context(multiprocessing_context)

        self._job = NumpyJob(
            source,
            iterable,
            batch_size,
            drop_last,
            collate_fn,
            seed,
            num_workers,
            shard,
            worker_init_fn,
        )
        self._options = Options(
            title="Loader",
            workers=num_workers,
            context=multiprocessing_context,
            prefetch=prefetch_factor,
            in_order=in_order,
            persistent=persistent_workers,
            timeout=timeout,
            warn_after=warn_after,
            restart_workers=restart_workers,
            snapshot_every_n_steps=snapshot_every_n_steps or NEVER,
            rank=shard[0],
            device=device or None,
            device_prefetch=device_prefetch,
            capacity=capacity,
            prefetch_epochs=prefetch_epochs,
            shared=shared,
        )
        self._options.check_prefetch_epochs(self._auto is not None, persistent_workers)
        self._shuffle = shuffle
        # With no workers, augmentations draw from the trainer's own generators.
        self._randomness = Randomness() if num_workers else GlobalRandomness()
        self._state = LoaderState(_Heir.kind, self._randomness, next_epoch=0)
        self._membership = Membership()
        self._kept: _Batches | None = None
        if num_workers:
            starting.prepare(multiprocessing_context)

    def __len__(self) -> int:
        if self._job.iterable:
            raise BadType("a loader of an iterable source has no len()")
        index, count = self._job.shard
        samples, size = len(range(index, len(self._job.dataset), count)), self._job.batch_size or 1
        return samples // size if self._job.drop_last else -(-samples // size)

    __iter__: Callable[..., Iterator[Any]] = atomic_method("_iter_step")

    def set_epoch(self, epoch: int) -> None:
        """Says which epoch the next iter() is, unless that resumes one."""
        self._state.state.fields["next_epoch"] = count_option("epoch", epoch, 64) or 0

    def stats(self) -> dict[str, Any]:
        """Totals since the loader was made: what it moved, and which side waited for which."""
        return books_of(self).stats()

    def report(self) -> dict[str, Any]:
        """Where each epoch's time went, and the one change that would help most. Print it."""
        return books_of(self).report()

    def state_dict(self) -> State:
        """Where the latest epoch stands, after the batches that have been taken."""
        state = self._state.save(self._options, self._reach(), self._place())
        state["order"] = self._order()
        return packed(state | self._auto.describe() if self._auto else state)

    def load_state_dict(self, state_dict: State | list[State]) -> None:
        """Makes the next iter() go on from there. With {}, it forgets a state that was loaded.

        The state may be of another number of ranks, and a list may give that of each.
        """
        state: State = {}
        is_binding = False
        if state_dict == {}:
            self._state.forget()
        else:
            state, is_binding = _Heir(self).state_from(state_dict)
            self._check_order(state)
            self._state.load(state, self._reach())
        if self._auto:
            self._auto.load(state if is_binding else {})

    def _check_order(self, state: State) -> None:
        saved, own = state["order"], self._order()
        # Readers that take turns are at different places, which only that batch size joins up.
        is_batched = saved["batch_size"] is not None and own["batch_size"] is not None
        job = self._job
        if state["num_workers"] != "auto":
            job = dataclasses.replace(job, num_workers=state["num_workers"])
        size_may_differ = not job.iterable or (is_batched and not job.readers_take_turns)
        if saved != (own | {"batch_size": saved["batch_size"]} if size_may_differ else own):
            raise BadValue(
                f"the state was saved with {saved}, and this loader has {own}; make them the same"
            )

    def close(self) -> None:
        """Ends the workers of the latest epoch, persistent or not. iter() starts new ones."""
        self._state.close()
        self._membership.close()
        self._kept = None

    def __getstate__(self) -> dict[str, object]:
        copies = {"_state": copy.copy(self._state), "_auto": copy.copy(self._auto)}
        return vars(self) | copies | {"_kept": None, "_membership": Membership()}

    def _reach(self) -> Reach:
        job = self._job
        return job.reach.aim(job.dataset, job.collate_fn, job.iterable)

    def _order(self) -> State:
        job = self._job
        return {
            "samples": None if job.iterable else len(job.dataset),
            "batch_size": job.batch_size,
            "shuffle": self._shuffle,
            "seed": job.seed,
            "shard": list(job.shard),
        }

    def _place(self) -> list[int]:
        return list(self._job.shard) if self._job.shard[1] > 1 else place_of_process()

    def _policy(self, job: NumpyJob) -> Policy:
        auto, options, sharing = self._auto, self._options, None
        if options.shared and (auto is None or auto.fixed is not None):
            self._membership.refuse_fixed(auto.reason if auto else None)
        elif options.shared:
            sharing = self._membership.join(job, options, job.batch_size)
        return auto.policy(options, machine.local_ranks(), sharing) if auto else InTurn(options)

    def _share(self, epoch: int) -> Share | None:
        job, (rank, ranks) = self._job, self._job.shard
        if job.iterable or self._place() != [rank, ranks]:
            return None
        order = {"samples": len(job.dataset), "epoch": epoch}
        is_free = self._auto is not None and self._auto.fixed is None
        in_order = is_free or InTurn(self._options).in_order
        return Share(order=order, rank=rank, ranks=ranks, tail="keep", in_order=in_order, done=None)

    def _iter_step(self) -> Step[Now]:
        return self._state.iter_step(self._open_iterator)

    def _open_iterator(self) -> "_Batches":
        batches = self._kept
        if batches is None or not batches.engine.is_running:
            batches = _Batches()
            self._reach().expire()
            if self._auto:
                self._decide(self._auto)
        self._kept = batches if self._options.persistent and self._options.workers else None
        self._state.open_epoch(batches.engine, _Front(self), self._reach())
        return batches

    def _decide(self, auto: Auto) -> None:
        auto.decide(self._job, self._options)
        auto.check_prefetch_epochs(self._options)
        if auto.fixed is not None:
            self._job = dataclasses.replace(self._job, num_workers=auto.fixed)
            self._options = dataclasses.replace(self._options, workers=auto.fixed)


class _Front:
    """An epoch's order and seeds follow from the loader's seed and the epoch's number."""

    order = None

    def __init__(self, loader: Loader) -> None:
        self.options = loader._options
        self._loader = loader
        self._number: int = loader._state.state.fields["next_epoch"]

    def draw_epoch(self, past: Past) -> Epoch:
        loader, job, resumed = self._loader, self._loader._job, past.resumed
        number = self._number = resumed["number"] if resumed else self._number
        seed = resumed.get("base_seed", job.seed) if resumed else job.seed
        share = shares.remaining(loader._share(number), resumed)
        seeds: State = {"number": number, "base_seed": seed, "share": share}
        if resumed:
            saved = resumed["sampling"]
            is_resized = saved["batch_size"] not in (job.batch_size or 1, "same")
            seeds["is_recut"] = resumed.get("is_recut") or (is_resized and saved["drawn"] > 0)
        # The forecast must not hold the loader, whose workers end only once that is dropped.
        forecast = functools.partial(_forecast, job, loader._shuffle, number + 1)
        batches = 0 if job.iterable else len(loader)
        argument = seed if resumed else number
        outline = Outline(argument, seed, number, batches, True, forecast, job.shard[0])
        sampling = Sampling(_order_of(job, loader._shuffle, number, share), None)
        fields = {"next_epoch": number + 1, "place": loader._place()}
        return Epoch(sampling, None, outline, seeds, fields)

    def make_crew(self) -> Crew:
        loader, options = self._loader, self.options
        job = dataclasses.replace(loader._job, first_epoch=self._number)
        if not options.workers:
            job.start(0)
        device = options.device
        route = BufferRoute(str(device), options.device_prefetch) if device else None
        setting = Setting(
            dataset=type(job.dataset).__name__,
            may_be_auto=not loader._auto and not job.iterable,
            may_be_cached=not job.iterable,
            is_persistent=options.persistent,
            ranks=machine.local_ranks(),
            sharing=loader._membership.describe if options.shared else None,
        )
        pipeline = Pipeline(options, route, kept=loader._state.drain)
        return Crew(job, options, loader._policy(job), pipeline, books_of(loader), setting)


def _forecast(job: NumpyJob, shuffle: bool, epoch: int) -> Forecast:
    return job.seed, epoch, _order_of(job, shuffle, epoch).batches


def _whole_order(count: int, seed: int | None, epoch: int) -> Numbers:
    indices = np.arange(count)
    if seed is not None:
        # RandomState's sequence is frozen, so a saved state outlasts an upgrade of NumPy.
        words = np.random.SeedSequence([seed, epoch]).generate_state(4)
        np.random.RandomState(words).shuffle(indices)
    return indices


def _order_of(job: NumpyJob, shuffle: bool, epoch: int, share: Share | None = None) -> Order:
    order = functools.partial(Order, randomness=Randomness())
    if job.iterable:
        return order(batches=(), batch_size=job.batch_size, is_endless=True)
    indices = _whole_order(len(job.dataset), job.seed if shuffle else None, epoch)
    if share is not None and share["done"] is not None:
        own = indices[shares.positions_of(share)]
    else:
        own = indices[job.shard[0] :: job.shard[1]]
    samples, size = own.data, job.batch_size or 1  # `data` gives Python's own integers.
    batches = in_batches(samples, size, job.drop_last)
    return order(batches=batches, samples=samples, batch_size=size, drop_last=job.drop_last)


class _Heir(Heir):
    kind = "ringfeed.Loader"
    has_common_seed = True

    def __init__(self, loader: Loader) -> None:
        self.place, self.share = loader._place(), loader._share(0)
        self.workers = None if loader._auto else loader._options.workers
        self.is_dataset_stateful = is_stateful(loader._job.dataset)
        self._shard = list(loader._job.shard)
        self._seed = loader._job.seed if loader._shuffle else None
        self._randomness = loader._randomness

    def own_fields(self, other: State) -> State:
        return {"order": other["order"] | {"shard": self._shard}}

    def order_in(self, epoch: State) -> tuple[State, Numbers]:
        recipe = epoch["share"]["order"]
        return recipe, _whole_order(recipe["samples"], self._seed, recipe["epoch"])

    def generators_from(self, seed: bytes) -> tuple[object, list[bytes]]:
        with self._randomness.preserved():
            now = repr(plain.encode(self._randomness.get())).encode()
            self._randomness.reseed(hashlib.sha256(seed + now).digest())
            return self._randomness.get(), []


class _Batches(Iterator[object]):
    """The iterator. The workers end when it is dropped."""

    def __init__(self) -> None:
        self.engine = Engine(self)

    def _step(self) -> Step[Plan]:
        return self.engine.scheduler.next_step()

    __next__ = atomic_method("_step")

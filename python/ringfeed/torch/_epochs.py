"""How a DataLoader draws each epoch's seeds and order: as torch does, or for free workers."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch.utils import data

from .._duck_typing import attribute
from .._errors import BadValue
from .._foreign import in_torch_loader
from .._foreign.in_torch_loader import BaseIterator, TorchLoader, index_sampler
from .._loading.accounts.ledger import books_of
from .._loading.accounts.readings import Setting
from .._loading.accounts.verdict import MOST_WORKERS
from .._loading.auto import Auto, AutoNumber
from .._loading.delivery.moving import Pin
from .._loading.delivery.pipeline import Pipeline
from .._loading.engine import Crew, Epoch, Past
from .._loading.loader_state import LoaderState
from .._loading.options import Options, names_in
from .._loading.policies.in_turn import InTurn
from .._loading.policies.policy import Forecast, Outline, Policy
from .._loading.resume.reach import Reach
from .._loading.resume.sampling import Order, Sampling, samplers_in
from .._loading.resume.state import State
from .._loading.sharing.membership import Membership
from .._processes import machine
from . import _devices, _random, _ranks
from ._job import TorchJob
from ._random import TorchRandomness, draw_seeds

_MOST_SEEDS_BETWEEN = 64
_DATAPIPES = data.IterDataPipe, data.MapDataPipe


def local_ranks() -> int:
    """Where no launcher says, one for each GPU."""
    is_job = torch.distributed.is_available() and torch.distributed.is_initialized()
    world = torch.distributed.get_world_size() if is_job else 1
    gpus = torch.cuda.device_count() if world > 1 else 0
    return machine.local_ranks(min(world, gpus or world))


def reach_of(loader: TorchLoader) -> Reach:
    """Kept in the loader, which may be torch's own."""
    reach: Reach = vars(loader).setdefault("_ringfeed_reach", Reach())
    return reach.aim(loader.dataset, loader.collate_fn, in_torch_loader.is_iterable(loader))


def order_of(loader: TorchLoader, batches: Iterable[object] | None = None) -> Order:
    """Of the loader's own sampler, or of `batches` in its place."""
    sampler = index_sampler(loader) if batches is None else batches
    generators = (attribute(each, "generator") for each in (loader, *samplers_in(sampler)))
    own = TorchRandomness([each for each in generators if isinstance(each, torch.Generator)])
    is_iterable = in_torch_loader.is_iterable(loader)
    order = Order(batches=sampler, randomness=own, dataset=None if is_iterable else loader.dataset)
    if not in_torch_loader.is_batched(loader):
        return replace(order, batch_size=None, is_endless=is_iterable)
    if type(sampler) is not data.BatchSampler:
        return order
    size, drop_last = sampler.batch_size, sampler.drop_last
    return replace(
        order, samples=sampler.sampler, batch_size=size, drop_last=drop_last, is_endless=is_iterable
    )


class TorchAuto(Auto):
    last_epoch: State | None = None
    """The seeds of the latest epoch."""
    next_seed = 0
    """The seed that the next epoch will probably draw."""
    _seeds_ahead: Sequence[int] = ()

    def forecast_seed(self, seed: int, generator: torch.Generator | None) -> None:
        """Other users of the generator, like a validation loader, will probably draw as many seeds
        before the next epoch as they did before this epoch."""
        gap = self._seeds_ahead.index(seed) if seed in self._seeds_ahead else 0
        copy = torch.Generator().set_state((generator or torch.default_generator).get_state())
        self._seeds_ahead = draw_seeds(copy, _MOST_SEEDS_BETWEEN)
        is_seeded_again = self.last_epoch is not None and seed == self.last_epoch["base_seed"]
        self.next_seed = seed if is_seeded_again else self._seeds_ahead[gap]


def auto_of(loader: TorchLoader) -> TorchAuto:
    """Kept in the loader, which may be torch's own."""
    auto: TorchAuto = vars(loader).setdefault("_ringfeed_auto", TorchAuto())
    return auto


def membership_of(loader: TorchLoader) -> Membership:
    """Kept in the loader, which may be torch's own."""
    membership: Membership = vars(loader).setdefault("_ringfeed_membership", Membership())
    return membership


def choose_front(
    loader: TorchLoader, options: Options, state: LoaderState | None, is_auto: bool
) -> type["TorchFront"]:
    """For a new iterator. This is the one place where a DataLoader's policy is chosen."""
    reach_of(loader).expire()
    auto = auto_of(loader) if is_auto else None
    if auto is not None:
        job = _job_of(loader, options)
        job.iterable |= isinstance(loader.dataset, _DATAPIPES)  # Each worker takes a shard.
        auto.decide(job, _with_loaders_own(options, loader))
    if state is not None:  # install() gives its options only to the loaders that they can serve.
        options.check_prefetch_epochs(is_auto, loader.persistent_workers)
        if auto is not None:
            auto.check_prefetch_epochs(options)
        if not _random.is_torchs_own(index_sampler(loader)):
            options.refuse_prefetch_epochs("can foresee only the order of torch's own samplers")
    if auto is not None and auto.fixed is None:
        return FreeFront
    if options.shared:
        membership_of(loader).refuse_fixed(auto.reason if auto else None)
    if auto is not None and isinstance(loader.num_workers, AutoNumber):
        loader.num_workers = AutoNumber(auto.fixed or 0)
    loader.check_worker_number_rationality()
    return TorchFront


class TorchFront:
    """Draws from the program's generators just what torch's loader would, in the same order."""

    def __init__(
        self, iterator: BaseIterator, loader: TorchLoader, given: Options, state: LoaderState | None
    ) -> None:
        self.options = given
        self.order = order_of(loader)
        self._iterator = iterator
        self._loader = loader
        self._state = state
        self._workers_shared_seed: int | None = None

    def draw_epoch(self, past: Past) -> Epoch:
        iterator, loader = self._iterator, self._loader
        share = _ranks.share_of(loader) if self._state else None
        order, share = _ranks.remaining(self.order, share, past.resumed)
        sampling = Sampling(order, self.options.snapshot_every_n_steps)
        # Persistent workers keep the seed of their first epoch, as a resumed epoch keeps its own.
        saved = past.resumed or (past.ended if loader.persistent_workers else None)
        if not past.has_workers:
            self._draw_for_new_workers(saved)
        is_later = not past.resumed and (saved is not None or past.has_workers)
        if past.resumed:
            _check_batching(past.resumed, order)
        elif loader.num_workers:
            sampling = Sampling(order, self.options.snapshot_every_n_steps)
            iterator.draw_for_epoch(loader, is_first=not is_later)
        outline = Outline(argument=iterator.shared_seed if is_later else None)
        # As in torch, new workers shuffle a DataPipe by the first seed that was drawn.
        shared_seed = iterator.shared_seed if is_later else self._workers_shared_seed
        seeds = {"base_seed": int(iterator.base_seed), "shared_seed": shared_seed}
        fields = {"place": _ranks.place_of(loader)}
        return Epoch(sampling, iterator.sampler_iterator, outline, seeds | {"share": share}, fields)

    def make_crew(self) -> Crew:
        iterator, loader = self._iterator, self._loader
        options = replace(_with_loaders_own(self.options, loader), rank=iterator.rank)
        if options.workers and options.prefetch < 1:
            raise BadValue("prefetch_factor must be greater than 0 when there are workers")
        if options.timeout and not options.workers:
            raise BadValue("a timeout needs workers; set num_workers, or leave timeout 0")
        route = _devices.route_to(options.device, names_in(options.keep_on_cpu))
        iterator.pins = iterator.pins and route is None
        if iterator.pins:
            route = _devices.route_to_pinned(iterator.pin_device)
        pin = self._pinner() if iterator.pins else None
        pipeline = Pipeline(options, route, pin, self._state.drain if self._state else None)
        job, setting = self._job(), _setting_of(loader, options)
        return Crew(job, options, self._policy(job, options), pipeline, books_of(loader), setting)

    def _policy(self, job: TorchJob, options: Options) -> Policy:
        return InTurn(options)

    def _job(self) -> TorchJob:
        iterator, loader = self._iterator, self._loader
        job = _job_of(loader, self.options)
        job.dataset, job.base_seed = iterator.dataset, int(iterator.base_seed)
        job.shared_seed = self._workers_shared_seed
        place = iterator.world_size, iterator.rank
        if not loader.num_workers:
            job.worker_init_fn = None
            job.seed_datapipe(job.shared_seed)  # It may be a saved seed.
            if isinstance(job.dataset, _DATAPIPES):
                data.graph_settings.apply_sharding(job.dataset, *place)
        elif isinstance(job.dataset, _DATAPIPES):
            job.worker_init_fn = in_torch_loader.sharding_first(job.worker_init_fn, *place)
        return job

    def _pinner(self) -> Pin:
        if self._loader.num_workers:
            return _devices.pinner(self._iterator.pin_device)
        return functools.partial(in_torch_loader.pin, device_type=self._iterator.pin_device)

    def _draw_for_new_workers(self, saved: State | None) -> None:
        """With `saved`, the workers get its seeds, and the generators are left as they were."""
        iterator, randomness = self._iterator, self.order.randomness
        own = randomness.get_own()
        with contextlib.nullcontext() if saved is None else randomness.preserved():
            iterator.draw_for_new_workers(self._loader)
        if saved is not None:
            randomness.set_own(own)
            iterator.base_seed, iterator.shared_seed = saved["base_seed"], saved["shared_seed"]
        self._workers_shared_seed = iterator.shared_seed


class FreeFront(TorchFront):
    """Draws one seed for each epoch. The shuffle and every batch follow from that seed."""

    def draw_epoch(self, past: Past) -> Epoch:
        loader, auto, sampler = self._loader, auto_of(self._loader), index_sampler(self._loader)
        saved = past.resumed or past.ended
        last = auto.last_epoch if past.is_unbroken else saved if "number" in (saved or ()) else None
        # Runs that began before state version 3 have one seed, and count their epochs. So do the
        # persistent workers of torch's own loader, as torch draws no further seed for those.
        has_one_seed = self._state is not None and self._state.state.fields["first_version"] < 3
        counts_epochs = has_one_seed or self._state is None
        keeps_seed = past.resumed or has_one_seed or (counts_epochs and past.has_workers)
        kept = last if keeps_seed else None
        if not past.has_workers:
            self._draw_for_new_workers(kept)
        elif kept is None:
            (self._iterator.base_seed,) = draw_seeds(loader.generator, 1)
        seed = int(self._iterator.base_seed)
        number = 0 if kept is None else kept["number"] + (past.resumed is None)
        if self.options.prefetch_epochs and not counts_epochs:
            auto.forecast_seed(seed, loader.generator)

        is_known = _random.is_torchs_own(sampler)
        is_private = is_known and not _random.has_own_generator(sampler, loader.generator)
        # A loader that has no state can be resumed only by the global generators, as torch's is.
        is_private &= self._state is not None or not _random.shuffles(sampler)
        order, shuffle_seed = self.order, None
        if is_private:
            _, _, batches = _forecast(sampler, True, seed, number, 0)
            order = replace(order_of(loader, batches), randomness=order.randomness)
            shuffle_seed = _shuffle_for(seed, number).initial_seed()
        share = _ranks.share_of(loader, shuffle_seed) if self._state else None
        if share is not None:
            share["in_order"] = True
        order, share = _ranks.remaining(order, share, past.resumed)

        sampler_epoch, forecast = _random.epoch_of(sampler), None
        if is_known and loader.persistent_workers:
            following = (seed, number + 1) if counts_epochs else (auto.next_seed, 0)
            step = 1 if last is None or past.resumed else sampler_epoch - last["sampler_epoch"]
            forecast = functools.partial(_forecast, sampler, is_private, *following, step)
        rank, length = self._iterator.rank, len(sampler) if is_known else 0
        if auto.seeds_by_samplers_rank(self.options):
            rank = _ranks.rank_among_sharers(loader, self._iterator.world_size)
        outline = Outline(None, seed, number, length, is_private, forecast, rank)
        auto.last_epoch = {
            "base_seed": seed,
            "shared_seed": None,
            "number": number,
            "sampler_epoch": sampler_epoch,
        }
        sampling = Sampling(order, self.options.snapshot_every_n_steps)
        fields = {"place": _ranks.place_of(loader)}
        return Epoch(sampling, None, outline, auto.last_epoch | {"share": share}, fields)

    def _policy(self, job: TorchJob, options: Options) -> Policy:
        loader, batching = self._loader, (self.order.batch_size, job.auto_collation)
        sharing = membership_of(loader).join(job, options, batching) if options.shared else None
        return auto_of(loader).policy(options, local_ranks(), sharing)

    def _job(self) -> TorchJob:
        return replace(super()._job(), num_workers=MOST_WORKERS)


def _forecast(
    sampler: object, is_private: bool, seed: int, number: int, epochs_on: int
) -> Forecast:
    shuffle = _shuffle_for(seed, number) if is_private else None
    return seed, number, _random.copy_of(sampler, shuffle, epochs_on)


def _shuffle_for(seed: int, epoch: int) -> torch.Generator:
    word = np.random.SeedSequence([seed, epoch]).generate_state(1)[0]
    return torch.Generator().manual_seed(int(word))


def _with_loaders_own(options: Options, loader: TorchLoader) -> Options:
    return replace(
        options,
        workers=loader.num_workers,
        context=loader.multiprocessing_context,
        prefetch=loader.prefetch_factor or 0,
        in_order=getattr(loader, "in_order", True),
        persistent=loader.persistent_workers,
        timeout=loader.timeout,
    )


def _job_of(loader: TorchLoader, options: Options) -> TorchJob:
    return TorchJob(
        dataset=loader.dataset,
        iterable=in_torch_loader.is_iterable(loader),
        auto_collation=in_torch_loader.is_batched(loader),
        collate_fn=loader.collate_fn,
        drop_last=loader.drop_last,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        fuses_transforms=options.fuse_transforms,
        reach=reach_of(loader),
    )


def _setting_of(loader: TorchLoader, options: Options) -> Setting:
    is_iterable = in_torch_loader.is_iterable(loader)
    dataset = loader.dataset
    while type(dataset) is data.Subset:
        dataset = dataset.dataset
    return Setting(
        dataset=type(dataset).__name__,
        may_be_auto="_ringfeed_auto" not in vars(loader) and not is_iterable,
        may_be_cached=not is_iterable,
        is_persistent=loader.persistent_workers,
        ranks=local_ranks(),
        sharing=membership_of(loader).describe if options.shared else None,
    )


def _check_batching(saved: State, order: Order) -> None:
    size = saved["sampling"]["batch_size"]
    if order.is_endless and size != "same" and (size is None) != (order.batch_size is None):
        raise BadValue(
            f"the state was saved with batch_size={size}, and this loader has "
            f"{order.batch_size}; an iterable dataset resumes only if both or neither is None"
        )

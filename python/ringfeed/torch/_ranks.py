"""A DataLoader as one rank of a job: its share of an epoch, and checkpoints of all the ranks."""

import dataclasses
import hashlib
import numbers
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch.utils import data

from .._duck_typing import Stateful, attribute, is_stateful
from .._errors import BadValue
from .._fingerprint.generators import state_of
from .._foreign.in_torch_loader import TorchLoader, index_sampler, is_batched
from .._loading.auto import AutoNumber
from .._loading.resume import checksums, plain, shares
from .._loading.resume.handover import Heir, place_of_process
from .._loading.resume.randomness import GlobalRandomness
from .._loading.resume.sampling import Order, in_batches, samplers_in
from .._loading.resume.shares import Numbers, Share
from .._loading.resume.state import State
from .._loading.workers.protocol import NO_RANK
from ._random import draw_seeds

KIND = "ringfeed.torch.DataLoader"
_TORCHDATAS = "torchdata.stateful_dataloader.sampler", "StatefulDistributedSampler"


class AllRanks:
    """Stands for either kind of loader in a checkpoint that keeps one copy for all the ranks.

    That is what `torch.distributed.checkpoint` does, and a job in which only rank 0 saves. Every
    rank of `group`, which is the whole job by default, must call `state_dict()` together.
    """

    def __init__(
        self, loader: Stateful, group: "torch.distributed.ProcessGroup | None" = None
    ) -> None:
        self._loader = loader
        self._group = group

    def state_dict(self) -> State:
        """As the loader's own, with every rank's part in it."""
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return dict(self._loader.state_dict())
        try:
            own = self._loader.state_dict()
        except Exception as error:  # The other ranks are waiting, and must hear of it too.
            own = f"rank {torch.distributed.get_rank()} has no state to save: {error}"
        states: list[Any] = [None] * torch.distributed.get_world_size(self._group)
        torch.distributed.all_gather_object(states, own, self._group)
        for each in states:
            if isinstance(each, str):
                raise BadValue(each)
        return {**states[0], "ranks": tuple(part for each in states for part in each["ranks"])}

    def load_state_dict(self, state_dict: State) -> None:
        """As the loader's own. It waits for no other rank."""
        self._loader.load_state_dict(state_dict)


def place_of(loader: TorchLoader) -> list[int]:
    return place_of_sampler(loader) or place_of_process()


def place_of_sampler(loader: TorchLoader) -> list[int] | None:
    """The sampler's rank and number of ranks, if it has them."""
    for sampler in samplers_in(index_sampler(loader)):
        place = [attribute(sampler, "rank"), attribute(sampler, "num_replicas")]
        if all(isinstance(each, numbers.Integral) for each in place):
            return list(map(int, place))
    return None


def rank_among_sharers(loader: TorchLoader, processes: int) -> int:
    """For the batches' seeds with `shared=True`. Processes that read the same samples agree on it.
    Shards that are Subsets have the same indices, so a shard's first sample tells them apart.
    Its checksum is made negative, so that it equals no sampler's rank."""
    if place := place_of_sampler(loader):
        return place[0]
    dataset, index = loader.dataset, 0
    while isinstance(dataset, data.Subset) and index < len(dataset.indices):
        index, dataset = dataset.indices[index], dataset.dataset
    return NO_RANK - checksums.of_indices([index], 0) if processes > 1 else 0


def share_of(loader: TorchLoader, seed: int | None = None) -> Share | None:
    """Of an epoch that starts now, if its order is one that can be made again without the sampler.

    `seed` is that by which the loader shuffles in place of a RandomSampler's generator.
    """
    sampler = index_sampler(loader)
    if is_batched(loader):
        sampler = sampler.sampler if type(sampler) is data.BatchSampler else None
    kind, (rank, ranks) = type(sampler), place_of(loader)
    order: State
    if isinstance(sampler, data.DistributedSampler):
        is_plain = kind.__iter__ is data.DistributedSampler.__iter__
        if not is_plain and (kind.__module__, kind.__name__) != _TORCHDATAS:
            return None
        order = {"samples": len(sampler.dataset)}  # type: ignore[arg-type]
        order["seed"] = int(sampler.seed + sampler.epoch) if sampler.shuffle else None
    elif ranks == 1 and kind is data.SequentialSampler:
        order = {"samples": len(sampler), "seed": None}
    elif ranks == 1 and kind is data.RandomSampler and not sampler.replacement:
        if len(sampler) != len(sampler.data_source):
            return None
        order = {"samples": len(sampler), "drawn": seed, "is_global": sampler.generator is None}
    else:
        return None
    return Share(
        order=order,
        rank=rank,
        ranks=ranks,
        tail="drop" if attribute(sampler, "drop_last") else "pad",
        in_order=getattr(loader, "in_order", True) or not loader.num_workers,
        done=None,
    )


def remaining(
    order: Order, share: Share | None, resumed: State | None
) -> tuple[Order, Share | None]:
    """The loader's own order and share, unless it resumes what was left by other ranks."""
    left: Share | None = resumed.get("share") if resumed else None
    share_now = shares.remaining(share, resumed)
    if left is None or left["done"] is None:
        return order, share_now
    old, new = left["order"], share["order"] if share else {}
    seeds = {each["seed"] for each in (old, new) if "seed" in each}
    if old["samples"] != new.get("samples") or len(seeds) > 1:
        raise BadValue(
            "the sampler cannot go on from where other ranks were, as it has another order. Resume "
            "with the same dataset and seed, and call set_epoch() first; or start the epoch again, "
            "with load_state_dict({})"
        )
    samples = _whole(old)[shares.positions_of(left)].tolist()
    if not isinstance(order.batch_size, int):
        return dataclasses.replace(order, batches=samples), share_now
    batches = in_batches(samples, order.batch_size, order.drop_last)
    return dataclasses.replace(order, batches=batches, samples=samples), share_now


class TorchHeir(Heir):
    kind = KIND

    def __init__(self, loader: TorchLoader, order: Order) -> None:
        self.place = place_of(loader)
        self.workers = None if isinstance(loader.num_workers, AutoNumber) else loader.num_workers
        self.share = share_of(loader)
        is_pipe = isinstance(loader.dataset, data.IterDataPipe | data.MapDataPipe)
        self.is_dataset_stateful = is_stateful(loader.dataset) or is_pipe
        self._randomness = order.randomness

    def order_in(self, epoch: State) -> tuple[State, Numbers]:
        recipe = epoch["share"]["order"]
        if "seed" not in recipe and recipe["drawn"] is None:
            # A RandomSampler shuffles as it is first asked, by its generator or by a new one.
            (of_torch, _), own = plain.decode(epoch["sampling"]["at_first"])
            drawn: bytes | int = of_torch if recipe["is_global"] else own[-1]
            if recipe["is_global"]:
                (drawn,) = draw_seeds(_generator(drawn), 1)
            recipe = recipe | {"drawn": plain.encode(drawn)}
        return recipe, _whole(recipe)

    def generators_from(self, seed: bytes) -> tuple[object, list[bytes]]:
        def mixed(state: object) -> bytes:
            return hashlib.sha256(seed + repr(plain.encode(state)).encode()).digest()

        def short(state: object) -> int:
            return int.from_bytes(mixed(state)[:7], "little")

        with self._randomness.preserved():
            of_torch, others = self._randomness.get()
            GlobalRandomness().reseed(mixed(others))  # TorchRandomness would seed the GPUs too.
            torch.default_generator.manual_seed(short(of_torch))
            random = self._randomness.get()
        return random, [state_of(_generator(short(each))) for each in self._randomness.get_own()]


def _whole(recipe: State) -> Numbers:
    shuffle = recipe["seed"] if "seed" in recipe else plain.decode(recipe["drawn"])
    if shuffle is None:
        return np.arange(recipe["samples"])
    return torch.randperm(recipe["samples"], generator=_generator(shuffle), device="cpu").numpy()


def _generator(start: int | bytes) -> torch.Generator:
    """From a seed or a state."""
    if isinstance(start, int):
        return torch.Generator().manual_seed(start)
    return torch.Generator().set_state(torch.frombuffer(bytearray(start), dtype=torch.uint8))

"""Makes Lightning resume a `ringfeed.torch.DataLoader` exactly where it stood."""

from typing import Any

import torch.distributed
from lightning.pytorch import Callback  # type: ignore[import-not-found, unused-ignore]

from ._errors import BadValue
from .torch import DataLoader

__all__ = ["ResumeLoaders"]

_KEY = "ringfeed_loaders"


class ResumeLoaders(Callback):  # type: ignore[misc, unused-ignore]
    """Keeps the training loaders' states in each checkpoint, and restores them.

    Lightning does that itself, but it gives rank 0's state to every rank, starts the loader before
    it tells the sampler the epoch, and never lets a loader see that its epoch has ended.
    """

    def __init__(self) -> None:
        self._loaded: list[dict[str, Any]] | None = None
        self._epoch = 0  # That of the latest batch, and so of the loaders' states.

    def on_train_batch_start(self, trainer: Any, *batch: Any, **named: Any) -> None:
        self._epoch = _epoch_of(trainer)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        loaders = _training_loaders(trainer)
        if not loaders or "loops" not in checkpoint:
            return
        states = [loader.state_dict() for loader in loaders]
        ranks = [states] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(ranks, states)
        checkpoint[_KEY] = {"epoch": self._epoch, "ranks": ranks}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit" or _KEY not in checkpoint:
            return
        self._epoch, ranks = checkpoint[_KEY]["epoch"], checkpoint[_KEY]["ranks"]
        if len(ranks) != trainer.world_size:
            raise BadValue(
                f"the checkpoint has loaders of {len(ranks)} ranks, and this job has "
                f"{trainer.world_size}; resume with as many, or load only the weights"
            )
        self._loaded = ranks[trainer.global_rank]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        states, self._loaded = self._loaded, None
        if states is None:
            self._epoch = _epoch_of(trainer)
            return
        loaders = _training_loaders(trainer)
        if len(loaders) != len(states):
            raise BadValue(
                f"the checkpoint has {len(states)} ringfeed DataLoaders, and this job trains on "
                f"{len(loaders)}; resume with the same ones"
            )
        epoch = _epoch_of(trainer)
        for loader, state in zip(loaders, states, strict=True):
            if epoch > self._epoch and state["epoch"] is not None:
                state = state | {"epoch": state["epoch"] | {"finished": True}}
            _set_epoch(loader, epoch)
            loader.load_state_dict(state)
        # In place of the iterator that Lightning has made already.
        iter(trainer.fit_loop._data_fetcher)


def _epoch_of(trainer: Any) -> int:
    """The number that Lightning gives to samplers."""
    return int(trainer.fit_loop.epoch_progress.current.processed)


def _training_loaders(trainer: Any) -> list[DataLoader[Any]]:
    combined = trainer.fit_loop._combined_loader
    loaders = [] if combined is None else combined.flattened
    return [loader for loader in loaders if isinstance(loader, DataLoader)]


def _set_epoch(loader: DataLoader[Any], epoch: int) -> None:
    samplers: tuple[Any, ...] = loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    for sampler in samplers:
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)

"""What both loaders let their users choose."""

import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from .._errors import BadValue
from .._options import count_option, size_option
from .._receiver import Receiver

SnapshotInterval = int | Literal["auto"] | None
Finisher = Callable[[Any], Any]


@dataclass(frozen=True, kw_only=True)
class Options:
    warn_after: float | None = 60.0
    restart_workers: int = 0
    snapshot_every_n_steps: SnapshotInterval = None
    capacity: int | str | None = None
    device: Any = None

    title: str = "DataLoader"
    """What messages call the loader."""
    workers: int = 0
    context: Any = multiprocessing
    prefetch: int = 2
    in_order: bool = True
    persistent: bool = False
    timeout: float = 0
    rank: int = 0
    receiver_class: type[Receiver] = Receiver
    keeps_layouts: bool = True
    """False if arrays arrive as DeviceTensor, which has no strides."""
    finish: Finisher | None = None
    """What is done to each batch in the trainer, off its thread if there are workers."""

    def __post_init__(self) -> None:
        if self.warn_after is not None and not self.warn_after > 0:
            raise BadValue(f"warn_after is {self.warn_after}; give seconds, or None for no warning")
        if self.snapshot_every_n_steps != "auto":
            count_option("snapshot_every_n_steps", self.snapshot_every_n_steps)
        count_option("restart_workers", self.restart_workers)
        size_option("capacity", self.capacity)

    @property
    def window(self) -> int:
        """How many batches are asked for ahead of the trainer."""
        return self.prefetch * self.workers

"""What both loaders let their users choose."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from .._errors import BadType, BadValue
from .._options import count_option, size_option

SnapshotInterval = int | Literal["auto"] | None
NEVER = 2**32 - 1
"""As an interval: snapshots only where an epoch starts and ends. None keeps no state at all."""


@dataclass(frozen=True, kw_only=True)
class Options:
    warn_after: float | None = 60.0
    restart_workers: int = 0
    snapshot_every_n_steps: SnapshotInterval = None
    capacity: int | str | None = None
    prefetch_epochs: bool = False
    fuse_transforms: bool = True
    shared: bool = False
    device: Any = None
    device_prefetch: int = 2
    keep_on_cpu: Iterable[str | int] = ()

    title: str = "DataLoader"
    """What messages call the loader."""
    workers: int = 0
    context: Any = None
    """Of multiprocessing. None for its default."""
    prefetch: int = 2
    in_order: bool = True
    persistent: bool = False
    timeout: float = 0
    rank: int = 0

    def __post_init__(self) -> None:
        if self.warn_after is not None and not self.warn_after > 0:
            raise BadValue(f"warn_after is {self.warn_after}; give seconds, or None for no warning")
        if self.snapshot_every_n_steps != "auto":
            count_option("snapshot_every_n_steps", self.snapshot_every_n_steps)
        count_option("restart_workers", self.restart_workers)
        if self.device_prefetch not in range(1024) or not hasattr(
            self.device_prefetch, "__index__"
        ):
            raise BadValue(f"device_prefetch is {self.device_prefetch!r}; make it 0 to 1,023")
        if self.shared not in (True, False):
            raise BadType(f"shared is {self.shared!r}; make it True or False, as it needs no name")
        size_option("capacity", self.capacity)

    def refuse_prefetch_epochs(self, obstacle: str) -> None:
        if self.prefetch_epochs:
            raise BadValue(f"prefetch_epochs=True {obstacle}; change that, or leave the option out")

    def check_prefetch_epochs(self, is_auto: bool, is_persistent: bool) -> None:
        if not (is_auto and is_persistent):
            self.refuse_prefetch_epochs('needs num_workers="auto" and persistent_workers=True')


def names_in(keep_on_cpu: Any) -> tuple[str | int, ...]:
    is_several = isinstance(keep_on_cpu, Iterable) and not isinstance(keep_on_cpu, str | bytes)
    names = tuple(keep_on_cpu) if is_several else (keep_on_cpu,)
    if not all(type(each) in (str, int) for each in names):
        raise BadType(f'keep_on_cpu is {keep_on_cpu!r}; give keys or places, like ["lengths", 2]')
    return names

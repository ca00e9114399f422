"""How a peer spreads its work."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Setting:
    width: int
    in_processes: bool = False
    by_sample: bool = False
    """Whether a task is one sample, and not one batch."""

    def __str__(self) -> str:
        kind = "processes" if self.in_processes else "threads" if self.width > 1 else "thread"
        return f"{self.width} {kind}" + (", by sample" if self.by_sample else "")

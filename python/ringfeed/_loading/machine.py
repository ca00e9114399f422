"""How much of this machine one rank's loader may use. `root` goes before /proc and /sys."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .. import _native

_KIB = 1024


class Memory(NamedTuple):
    limit: float
    available: float


def local_ranks(assumed: int = 1) -> int:
    """As the job's launcher says, if it does."""
    said = _native.local_ranks()
    return said if said > 1 or "LOCAL_WORLD_SIZE" in os.environ else assumed


def cpus(ranks: int, root: Path = Path("/")) -> float:
    own = shared = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError):  # A launcher may have given each rank a part of its own.
        shared = max(own, len(os.sched_getaffinity(os.getppid())))
    quota = math.inf
    for group in _groups(root, "cpu"):
        match _numbers(group, "cpu.max") or _numbers(
            group, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        ):
            case [allowed, period]:
                quota = min(quota, allowed / period)
    return min(own, min(shared, quota) / ranks)


def memory(ranks: int, root: Path = Path("/")) -> Memory:
    info = _fields(root / "proc/meminfo")
    limit = info.get("MemTotal", math.inf) * _KIB
    available = info.get("MemAvailable", math.inf) * _KIB
    for group in _groups(root, "memory"):
        match _numbers(group, "memory.max", "memory.current") or _numbers(
            group, "memory.limit_in_bytes", "memory.usage_in_bytes"
        ):
            case [most, used]:
                # Cached files count as used, but the kernel drops them when it must.
                stat = _fields(group / "memory.stat")
                files = sum(
                    stat.get(f"total_{each}", stat.get(each, 0))
                    for each in ("active_file", "inactive_file")
                )
                limit, available = min(limit, most), min(available, most - used + files)
    return Memory(limit / ranks, available / ranks)


def private_bytes() -> int:
    """What this process has written and shares with no other. Zero if the kernel does not say."""
    return _fields(Path("/proc/self/smaps_rollup")).get("Private_Dirty", 0) * _KIB


def text_of(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors. A container lacks the folders of the inner ones."""
    for line in text_of(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controllers and controller)
            group = Path(name.lstrip("/"))
            yield from (mount / each for each in (group, *group.parents))


def _numbers(folder: Path, *files: str) -> list[int]:
    """No limit reads "max" or -1, and is left out."""
    words = " ".join(text_of(folder / each) for each in files).split()
    return [int(word) for word in words if word.isdigit()]


def _fields(path: Path) -> dict[str, int]:
    lines = (line.split() for line in text_of(path).splitlines())
    return {each[0].rstrip(":"): int(each[1]) for each in lines if each[1:] and each[1].isdigit()}

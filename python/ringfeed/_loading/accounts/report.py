"""What `report()` gives, and what a loader posts for inspect-ring."""

import contextlib
import html
import io
import json
import os
import weakref
from collections.abc import Sequence
from typing import Any

from ..._descriptors import memory_file
from . import stages, verdict
from .readings import Account
from .stages import CPU, MODEL, WALL

_BULLETIN_BYTES = 4096  # As in tools/inspect/loaders.cpp.
_COLUMNS = "stage", "CPU s", "waiting s", "of the epoch"


class Report(dict[str, Any]):
    """Plain values. They print, and show in a notebook, as the latest epoch and its verdict."""

    @classmethod
    def of(cls, epochs: Sequence[tuple[int, Account]]) -> "Report":
        blank = dict.fromkeys(("dataset", "sharing", *verdict.Verdict._fields))
        latest = _verdict_of(epochs[-1][1]) if epochs else blank
        caches = (each() for each in epochs[-1][1].setting.caches) if epochs else ()
        remarks = [remark for cache in caches if cache for remark in cache.remarks()]
        return cls(latest, caches=remarks, epochs=[_describe(*each) for each in epochs])

    def __str__(self) -> str:
        title, rows, remarks = self._parts()
        table = ("{:<10} {:>9} {:>10} {:>13}".format(*row) for row in rows)
        return "\n".join([title, *table, *remarks])

    def _repr_html_(self) -> str:
        def each_in(tag: str, texts: Sequence[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        title, rows, remarks = self._parts()
        table = (f"<tr>{each_in('td' if nth else 'th', row)}</tr>" for nth, row in enumerate(rows))
        return f"{each_in('p', [title])}<table>{''.join(table)}</table>{each_in('p', remarks)}"

    def _parts(self) -> tuple[str, list[Sequence[str]], list[str]]:
        if not self["epochs"]:
            return "No batch has been timed yet.", [], []
        epoch = self["epochs"][-1]
        private = epoch["private_bytes"]
        title = (
            f"{self['dataset']}, epoch {epoch['epoch']}: {epoch['batches']} batches in "
            f"{epoch['seconds']:.2f} s, workers: {len(private)}{' (auto)' * epoch['auto']}"
        )
        rows: list[Sequence[str]] = [_COLUMNS]
        for name, each in epoch["stages"].items():
            seconds = f"{each['cpu_seconds']:.3f}", f"{each['waiting_seconds']:.3f}"
            rows.append((name, *seconds, f"{each['share']:.0%}"))
        remarks = []
        if slowest := epoch["slowest"]:
            samples = (f"{each['index']} ({each['seconds'] * 1e3:.3g} ms)" for each in slowest)
            remarks.append(f"Slowest samples: {', '.join(samples)}")
        if fused := epoch["fused_images"]:
            remarks.append(f"Images made from bytes in one pass (fuse_transforms): {fused:,}")
        if calls := epoch["overlapped"]:
            count, busy = calls["calls"], calls["seconds"]
            remarks.append(
                f"Overlapped calls: {count:,} of {busy / count * 1e3:.3g} ms each, "
                f"{busy / epoch['seconds']:.1f} at once. "
                f"The samples waited {calls['waiting_seconds']:.3f} s for them."
            )
        if any(private):
            sizes = ", ".join(f"{each / 2**20:.0f}" if each else "?" for each in private)
            remarks.append(f"Workers' private memory: {sizes} MiB")
        if self["sharing"]:
            remarks.append(self["sharing"])
        return title, rows, [*remarks, *self["caches"], self["headline"], self["advice"]]


class Bulletin:
    """A loader's verdict in a file with no name, which inspect-ring finds through /proc."""

    def __init__(self) -> None:
        self._file: tuple[int, io.FileIO] | None = None

    def post(self, account: Account) -> None:
        with contextlib.suppress(OSError):  # No job should fail for want of a descriptor for this.
            if self._file is None or self._file[0] != os.getpid():
                self._file = os.getpid(), memory_file("loader-report")
                weakref.finalize(self, _take_down, *self._file)
            text = json.dumps(_verdict_of(account)).encode().ljust(_BULLETIN_BYTES)
            os.pwrite(self._file[1].fileno(), text, 0)


def _take_down(owner: int, bulletin: io.FileIO) -> None:
    with bulletin:
        if owner == os.getpid():
            bulletin.truncate(0)  # Forked children have the file open too.


def _verdict_of(account: Account) -> dict[str, object]:
    setting, judged = account.setting, verdict.judge(account)._asdict()
    return {"dataset": setting.dataset, "sharing": setting.sharing and setting.sharing(), **judged}


def _describe(number: int, account: Account) -> dict[str, object]:
    reading = account.reading
    times = reading.trainer + reading.workers
    times[stages.CARRYING, [WALL, CPU]] += reading.trainer[stages.WAITING, CPU]
    blame = verdict.blame(account)
    total = float(blame.sum())
    columns = times[:, CPU], stages.blocked(times), blame / total
    calls, seconds, waited, _ = reading.overlapped.tolist()
    keys = "cpu_seconds", "waiting_seconds", "share"
    return {
        "epoch": number,
        "batches": reading.taken,
        "seconds": total,
        "auto": account.setting.is_auto,
        "stages": {
            name: {key: float(column[stage]) for key, column in zip(keys, columns, strict=True)}
            for stage, name in enumerate(stages.NAMES[: MODEL + 1])
        },
        "slowest": [{"index": index, "seconds": taken} for taken, index in account.slowest],
        "private_bytes": account.private_bytes,
        "shared_batches": int(reading.shared),
        "fused_images": int(reading.fused),
        "overlapped": {"calls": round(calls), "seconds": seconds, "waiting_seconds": waited}
        if calls
        else None,
    }

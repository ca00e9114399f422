"""`cache(dir=)` in its first run and its second, against memory, its peers, and the disk.

Every contender runs under ringfeed's loader, so that only the cache differs.
"""

import contextlib
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import diskcache
import joblib
import numpy as np
import torch
from PIL import Image
from torchvision.datasets import DatasetFolder

import ringfeed.torch
from bench.cases import Case, Plan, Reading, TrialError
from bench.isolation import FORK, isolated
from bench.tables.caching import Augment, monai, time_epoch
from bench.tables.clips import CLIPS, write_clips
from bench.tables.photos import write_photos
from bench.tables.recipes import Recipe, recipes
from ringfeed._native import DiskFolder, DiskTable
from ringfeed._tables.storing import Reducer

PACKAGES = ("torch", "torchvision", "pillow", "monai", "joblib", "diskcache")
PACKAGES += ("opencv-python-headless",)
IMAGES, VIDEOS, ENTRIES = 1024, 256, 1_000_000
OPENING = "a million entries"
WORKERS = 2
SCRATCH = Path("build")  # /tmp may be in memory.


@dataclass(frozen=True)
class Job:
    root: Path
    recipe: Recipe
    batch_size: int
    folder: Path


def _files(job: Job, load: Callable[[str], Any], steps: Callable[[Any], Any]) -> Any:
    return DatasetFolder(job.root, load, (".jpg", ".mp4"), steps)


def _plain(job: Job) -> Any:
    return _files(job, job.recipe.load, job.recipe.steps)


def _ours(job: Job, is_on_disk: bool = True) -> Any:
    cache = partial(ringfeed.cache, dir=is_on_disk and job.folder / "ringfeed")
    if job.recipe.is_random:
        return _files(job, cache(job.recipe.load), job.recipe.steps)
    return cache(_plain(job))


class _AsArray:
    """The peers store an array, which is what they do best."""

    def __init__(self, job: Job) -> None:
        self._recipe = job.recipe
        kind = type(self._make(_plain(job).samples[0][0]))
        restorers = {Image.Image: Image.fromarray, torch.Tensor: torch.from_numpy}
        self._restore = restorers.get(kind, np.asarray)

    def _make(self, path: str) -> Any:
        loaded = self._recipe.load(path)
        return loaded if self._recipe.is_random else self._recipe.steps(loaded)

    def make(self, path: str) -> Any:
        return np.array(self._make(path))

    def finish(self, array: Any) -> Any:
        value = self._restore(np.asarray(array))
        return self._recipe.steps(value) if self._recipe.is_random else value


def _joblib(job: Job) -> Any:
    steps = _AsArray(job)
    memory = joblib.Memory(job.folder / "joblib", verbose=0)
    return _files(job, memory.cache(steps.make, ignore=["self"]), steps.finish)


def _diskcache(job: Job) -> Any:
    steps = _AsArray(job)
    cache = diskcache.Cache(job.folder / "diskcache", size_limit=2**40, eviction_policy="none")
    return _files(job, cache.memoize()(steps.make), steps.finish)


def _monai(job: Job) -> Any:
    steps = _AsArray(job)
    chain = [monai.transforms.Lambdad("x", steps.make), Augment(steps.finish)]
    files = [{"x": path, "y": label} for path, label in _plain(job).samples]
    monai.data.set_track_meta(False)
    return monai.data.PersistentDataset(files, chain, job.folder / "monai", weights_only=False)


def _loader(make: Callable[[Job], Any], job: Job) -> Any:
    # What any loader sets up once in a process is no cost of a cache's.
    list(ringfeed.torch.DataLoader([_plain(job)[0]] * WORKERS, num_workers=WORKERS))
    return ringfeed.torch.DataLoader(
        make(job), job.batch_size, shuffle=job.recipe.is_random, num_workers=WORKERS
    )


def _epoch(loader: Any) -> Reading:
    return time_epoch(loader, len(loader.dataset))


def _run(make: Callable[[Job], Any], job: Job) -> Reading:
    """A new process's first epoch."""
    return isolated(lambda: _epoch(_loader(make, job)))


def _first_run(job: Job) -> Reading:
    job = replace(job, folder=job.folder / "first")
    try:
        return _run(_ours, job)
    finally:
        shutil.rmtree(job.folder)


_kept_loader: Any = None


def _later_epoch(job: Job) -> Reading:
    global _kept_loader
    if _kept_loader is None:
        _kept_loader = _loader(partial(_ours, is_on_disk=False), job)
    return _epoch(_kept_loader)


def _drop_pages(folder: Path) -> None:
    for path in folder.rglob("*.*"):
        with contextlib.suppress(IsADirectoryError), open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _nothing(_: Any) -> Any:
    return torch.zeros(1)


class _Unused:
    """Takes a cached dataset's samples and does nothing with them."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        return _nothing(None), self._dataset[index][1]


def _only_reading(job: Job) -> Reading:
    """With no augmentation, which two CPUs could not do at the disk's speed."""
    _drop_pages(job.folder / "ringfeed")
    if job.recipe.is_random:
        return _run(_ours, replace(job, recipe=replace(job.recipe, steps=_nothing)))
    shuffled = replace(job, recipe=replace(job.recipe, is_random=True))
    return _run(lambda _: _Unused(_ours(job)), shuffled)


def _bare_reads(job: Job, readers: int) -> Reading:
    """Of the cache's own file, in pieces of a value's size and in random order."""
    _drop_pages(job.folder / "ringfeed")
    (path,) = job.folder.glob("ringfeed/*/*.data")
    count = len(_plain(job))
    size, order = path.stat().st_size // count, random.sample(range(count), count)

    def read(numbers: list[int]) -> None:
        room = np.empty(size, np.uint8)
        for number in numbers:
            os.preadv(file.fileno(), [room], number * size)

    with open(path, "rb") as file, ThreadPoolExecutor(readers) as threads:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        start = time.perf_counter()
        list(threads.map(read, (order[first::readers] for first in range(readers))))
        return {"rate": count / (time.perf_counter() - start)}


def _cases_of(row: str, job: Job) -> Iterator[Case]:
    stores = {"second run": _ours, "MONAI": _monai, "joblib": _joblib, "diskcache": _diskcache}
    trials = {name: partial(_run, make, job) for name, make in stores.items()}
    with ProcessPoolExecutor(1, FORK) as process:
        trials["in memory"] = lambda: process.submit(_later_epoch, job).result()
        for fill in trials.values():
            fill()
        os.sync()  # Or the first trials would share the CPUs with the writing.
        trials |= {"no cache": partial(_run, _plain, job), "first run": partial(_first_run, job)}
        yield Case("cache on disk", row, trials)
    reads = {f"{count} readers": partial(_bare_reads, job, count) for count in (WORKERS, 16)}
    yield Case("cache on disk, cold", row, {"cache": partial(_only_reading, job)} | reads)


def _square(number: int) -> int:
    return number * number


def _open(folder: Path) -> Reading:
    """Until the first hit is in hand."""
    start = time.perf_counter()
    cached = ringfeed.cache(_square, dir=folder)
    cached(7)
    return {
        "seconds": time.perf_counter() - start,
        "hits": cached._ringfeed._finder.stats()["hits"],
    }


def _open_cold(folder: Path) -> Reading:
    _drop_pages(folder)
    reading = isolated(_open, folder)
    if not reading.pop("hits"):
        raise TrialError("the table was not found")
    return reading


def _opening(folder: Path) -> Case:
    isolated(_open, folder)
    tables = DiskFolder(bytes(folder))
    table, reducer = DiskTable(tables, tables.tables()[0][0], ""), Reducer()
    for key in range(1, ENTRIES):  # Directly, which is quicker than by calls.
        table.put(key, bytes(44), key, reducer, sys.maxsize)
    return Case("cache on disk, opening", OPENING, {"cache": partial(_open_cold, folder)})


def cases(plan: Plan) -> Iterator[Case]:
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    SCRATCH.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=SCRATCH.absolute()) as scratch:
        photos, clips, folder = (Path(scratch, each) for each in ("photos", "clips", "caches"))
        photos.mkdir()
        write_photos(photos, IMAGES)
        write_clips(clips, VIDEOS)
        jobs = {
            row: Job(photos, recipes()[row], 64, folder) for row in ("training, PIL", "validation")
        }
        for row, job in (jobs | {"video clips": Job(clips, CLIPS, 16, folder)}).items():
            if plan.wants(row):
                yield from _cases_of(row, job)
                shutil.rmtree(folder)
        if plan.wants(OPENING):
            yield _opening(folder)

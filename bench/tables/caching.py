"""ImageFolder under the usual recipes: with a cache, without, and with a perfect one."""

import contextlib
import importlib
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import ringfeed.torch
from bench.cases import Case, Plan, Reading, TrialError
from bench.isolation import FORK, isolated
from bench.loaders.memory import Gauge
from bench.tables.photos import CLASSES, write_photos
from bench.tables.recipes import Recipe, cached, plain, recipes

# One of MONAI's networks, which it imports at once, names a decorator that torch has dropped.
vars(torch.jit).setdefault("interface", lambda kind: kind)
monai = importlib.import_module("monai")

PACKAGES = ("torch", "torchvision", "pillow", "monai")
IMAGES = 2048
OURS, STOCK = ringfeed.torch.DataLoader, torch.utils.data.DataLoader


def _perfect(root: str, recipe: Recipe) -> Any:
    dataset = plain(root, recipe)
    if not recipe.is_random:
        return list(dataset)
    dataset.loader = {path: recipe.load(path) for path, _ in dataset.samples}.__getitem__
    return dataset


class Augment(monai.transforms.RandomizableTrait):
    def __init__(self, steps: Callable[[Any], Any]) -> None:
        self._steps = steps

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        return sample | {"x": self._steps(sample["x"])}


def _monai(root: str, recipe: Recipe) -> Any:
    """It caches all before the first random step. No recipe changes its input in place, so it need
    not copy."""
    steps = monai.transforms
    finish = Augment(recipe.steps) if recipe.is_random else steps.Lambdad("x", recipe.steps)
    chain = steps.Compose([steps.Lambdad("x", recipe.load), finish])
    files = [{"x": path, "y": label} for path, label in plain(root, recipe).samples]
    monai.data.set_track_meta(False)
    return monai.data.CacheDataset(files, chain, num_workers=2, progress=False, copy_cache=False)


@dataclass(frozen=True)
class Job:
    make: Callable[[str, Recipe], Any]
    kind: Any
    root: str
    recipe: Recipe

    def loader(self) -> Any:
        dataset = self.make(self.root, self.recipe)
        return self.kind(dataset, batch_size=64, shuffle=self.recipe.is_random, num_workers=2)


def time_epoch(loader: Any, count: int = IMAGES) -> Reading:
    labels, start = 0, time.perf_counter()
    for batch in loader:
        images, label = batch.values() if isinstance(batch, dict) else batch
        images.view(-1)[::1024].sum()  # Each page.
        labels += int(label.sum())
    if labels != count * (CLASSES - 1) // 2:
        raise TrialError("an epoch did not have each image once")
    return {"rate": count / (time.perf_counter() - start)}


def _first_epoch(job: Job) -> Reading:
    """It includes making the dataset. The memory is that in the middle of the next."""
    gauge, start = Gauge(), time.perf_counter()
    loader = job.loader()
    time_epoch(loader)
    rate = IMAGES / (time.perf_counter() - start)
    memory = next(gauge.added_mib() for number, _ in enumerate(loader) if number == 8)
    return {"rate": rate, "whole_mib": memory}


_loader: Any = None


def _later_epoch(job: Job) -> Reading:
    """In a process that is kept, so that the contenders can take turns epoch by epoch."""
    global _loader
    if _loader is None:
        _loader = job.loader()
    return time_epoch(_loader)


def _run_in(process: ProcessPoolExecutor, job: Job) -> Reading:
    return process.submit(_later_epoch, job).result()


def cases(plan: Plan) -> Iterator[Case]:
    torch.set_num_threads(1)
    ways = {
        "cache": (cached, OURS),
        "perfect": (_perfect, OURS),
        "no cache": (plain, OURS),
        "stock": (plain, STOCK),
        "stock with cache": (cached, STOCK),
        "MONAI": (_monai, STOCK),
    }
    with tempfile.TemporaryDirectory() as root:
        write_photos(Path(root), IMAGES)
        for row, recipe in recipes().items():
            if not plan.wants(row):
                continue
            jobs = {name: Job(*way, root, recipe) for name, way in ways.items()}
            with contextlib.ExitStack() as stack:
                trials = {
                    name: partial(_run_in, stack.enter_context(ProcessPoolExecutor(1, FORK)), job)
                    for name, job in jobs.items()
                }
                for warm_up in trials.values():
                    warm_up()
                yield Case("cache", row, trials)
            trials = {
                name: partial(isolated, _first_epoch, jobs[name])
                for name in ("cache", "stock", "stock with cache", "MONAI")
            }
            yield Case("cache, first epoch", row, trials, most_rounds=5)

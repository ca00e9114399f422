"""ImageFolder under the usual recipes: with a cache, without, and with a perfect one."""

import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import monai
import torch
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader
from torchvision.io import decode_image
from torchvision.transforms import v2

import ringfeed.torch
from bench.cases import Case, Plan, Reading, TrialError
from bench.isolation import isolated
from bench.loaders.memory import Gauge
from bench.tables.photos import CLASSES, write_photos

PACKAGES = ("torch", "torchvision", "pillow", "monai")
IMAGES = 3072
LATER_EPOCHS = 2
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OURS, STOCK = ringfeed.torch.DataLoader, torch.utils.data.DataLoader


@dataclass(frozen=True)
class Recipe:
    load: Callable[[str], Any]
    steps: Callable[[Any], Any]
    is_random: bool


def _recipes() -> dict[str, Recipe]:
    finish = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    pil = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), *finish]
    valid = [transforms.Resize(256), transforms.CenterCrop(224), *finish]
    tensors = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
    tensors += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    return {
        "training, PIL": Recipe(default_loader, transforms.Compose(pil), True),
        "training, v2": Recipe(partial(decode_image, mode="RGB"), v2.Compose(tensors), True),
        "validation": Recipe(default_loader, transforms.Compose(valid), False),
    }


def _plain(root: str, recipe: Recipe) -> Any:
    return ImageFolder(root, recipe.steps, loader=recipe.load)


def _cached(root: str, recipe: Recipe) -> Any:
    if recipe.is_random:
        return ImageFolder(root, recipe.steps, loader=ringfeed.cache(recipe.load))
    return ringfeed.cache(_plain(root, recipe))


def _perfect(root: str, recipe: Recipe) -> Any:
    dataset = _plain(root, recipe)
    if not recipe.is_random:
        return list(dataset)
    dataset.loader = {path: recipe.load(path) for path, _ in dataset.samples}.__getitem__
    return dataset


def _monai(root: str, recipe: Recipe) -> Any:
    """It caches all before the first random step. Neither recipe changes its input in place, so it
    need not copy."""
    steps = monai.transforms
    finish = steps.RandLambdad if recipe.is_random else steps.Lambdad
    each = [steps.Lambdad("x", recipe.load), finish("x", recipe.steps)]
    files = [{"x": path, "y": label} for path, label in _plain(root, recipe).samples]
    monai.data.set_track_meta(False)
    return monai.data.CacheDataset(
        files, steps.Compose(each), num_workers=2, progress=False, copy_cache=False
    )


def _job(make: Callable[[str, Recipe], Any], kind: Any, root: str, recipe: Recipe) -> Reading:
    """Images a second. The first epoch includes making the dataset."""
    gauge, start = Gauge(), time.perf_counter()
    loader = kind(make(root, recipe), batch_size=64, shuffle=recipe.is_random, num_workers=2)
    seconds = []
    for _ in range(1 + LATER_EPOCHS):
        labels = 0
        for batch in loader:
            images, label = batch.values() if isinstance(batch, dict) else batch
            images.view(-1)[::1024].sum()  # Each page.
            labels += int(label.sum())
        if labels != IMAGES * (CLASSES - 1) // 2:
            raise TrialError("an epoch did not have each image once")
        seconds.append(time.perf_counter() - start)
        start = time.perf_counter()
    memory = next(gauge.added_mib() for number, _ in enumerate(loader) if number == 12)
    return {
        "rate": IMAGES * LATER_EPOCHS / sum(seconds[1:]),
        "first_rate": IMAGES / seconds[0],
        "whole_mib": memory,
    }


def cases(plan: Plan) -> Iterator[Case]:
    torch.set_num_threads(1)
    jobs = {
        "cache": (_cached, OURS),
        "cache, stock loader": (_cached, STOCK),
        "perfect": (_perfect, OURS),
        "stock": (_plain, STOCK),
        "MONAI": (_monai, STOCK),
    }
    with tempfile.TemporaryDirectory() as root:
        write_photos(Path(root), IMAGES)
        for row, recipe in _recipes().items():
            trials = {
                name: partial(isolated, _job, *job, root, recipe, time_limit=180)
                for name, job in jobs.items()
            }
            yield Case("cache", row, trials, most_rounds=5)

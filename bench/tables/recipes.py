"""ImageFolder under the usual recipes for ImageNet."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader
from torchvision.io import decode_image
from torchvision.transforms import v2

import ringfeed

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Recipe:
    load: Callable[[str], Any]
    steps: Callable[[Any], Any]
    is_random: bool


def recipes() -> dict[str, Recipe]:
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


def plain(root: str, recipe: Recipe) -> Any:
    return ImageFolder(root, recipe.steps, loader=recipe.load)


def cached(root: str, recipe: Recipe) -> Any:
    if recipe.is_random:
        return ImageFolder(root, recipe.steps, loader=ringfeed.cache(recipe.load))
    return ringfeed.cache(plain(root, recipe))

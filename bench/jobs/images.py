"""JPEG files under the usual recipes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from bench.jobs.job import Job
from bench.tables.recipes import Recipe, cached, plain, recipes

IMAGES = 448


def _numbered(make: Callable[[str, Recipe], Any], root: Path, recipe: Recipe) -> Any:
    dataset = make(str(root), recipe)
    dataset.samples[:] = [(path, number) for number, (path, _) in enumerate(dataset.samples)]
    return dataset


def job(root: Path, recipe_name: str, start_method: str = "fork") -> Job:
    recipe = recipes()[recipe_name]
    return Job(
        dataset=partial(_numbered, plain, root, recipe),
        dataset_with_options=partial(_numbered, cached, root, recipe),
        samples=IMAGES,
        batch_size=32,
        epochs=10,
        shuffle=recipe.is_random,
        start_method=start_method,
        has_slow_samples=True,
    )

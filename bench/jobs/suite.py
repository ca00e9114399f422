"""The jobs, and the pilot that chooses each contender's setting."""

import math
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from bench.cases import Case, Plan, Reading, TrialError
from bench.jobs import contenders, images, records, remote, text
from bench.jobs.contenders import Epochs, Setting
from bench.jobs.job import Job
from bench.jobs.measure import estimate_seconds, time_job
from bench.tables.photos import write_photos

PACKAGES = ("torch", "torchvision", "pillow", "tokenizers", "spdl", "grain", "torchdata")
Contender = Callable[[Job, Setting], Epochs]


def cases(plan: Plan) -> Iterator[Case]:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with tempfile.TemporaryDirectory() as folder:
        for row, job in jobs(Path(folder)):
            yield Case("jobs", row, _trials(job), most_rounds=5)


def jobs(folder: Path) -> Iterator[tuple[str, Job]]:
    photos = folder / "photos"
    photos.mkdir()
    write_photos(photos, images.IMAGES)
    yield "JPEG training", images.job(photos, "training, PIL")
    yield "JPEG validation", images.job(photos, "validation")
    yield "text", text.job()
    yield "records", records.job()
    yield "I/O", remote.job(folder / "arrays")
    yield "spawn", images.job(photos, "training, v2", "spawn")


def _trials(job: Job) -> dict[str, Callable[[], Reading]]:
    """The import alone has the stock loader's setting, as nothing else is changed."""
    workers = _pilot(contenders.stock, job, [Setting(each, True) for each in job.widths])
    trials = {
        "with options": partial(time_job, contenders.with_options, job),
        "import alone": partial(_trial, contenders.import_alone, job, workers),
        "stock": partial(_trial, contenders.stock, job, workers),
    }
    for name, peer in contenders.PEERS.items():
        trials[name] = partial(_trial, peer, job, _pilot(peer, job, contenders.peers_settings(job)))
    return trials


def _trial(contender: Contender, job: Job, setting: Setting) -> Reading:
    return time_job(partial(contender, setting=setting), job) | asdict(setting)


def _pilot(contender: Contender, job: Job, settings: Iterable[Setting]) -> Setting:
    def seconds(setting: Setting) -> float:
        try:
            estimate = estimate_seconds(partial(contender, setting=setting), job)
        except TrialError as error:
            print(f"  pilot: {contender.__name__}, {setting}, failed: {error}", file=sys.stderr)
            return math.inf
        print(f"  pilot: {contender.__name__}, {setting}: {estimate:.1f} s", file=sys.stderr)
        return estimate

    first, *others = settings
    return min(first, *others, key=seconds) if others else first

"""The jobs, and the pilot that chooses each peer's setting."""

import functools
import math
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from bench.cases import Case, Plan, Reading, TrialError
from bench.jobs import contenders, images, records, remote, text
from bench.jobs.contenders import Peer
from bench.jobs.job import Job
from bench.jobs.measure import estimate_seconds, time_job
from bench.jobs.setting import Setting
from bench.report.results import FIGURES, Results
from bench.tables.photos import write_photos

PACKAGES = ("torch", "torchvision", "pillow", "tokenizers", "spdl", "grain", "torchdata")


def cases(plan: Plan) -> Iterator[Case]:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with tempfile.TemporaryDirectory() as folder:
        for row, job in jobs(Path(folder)):
            settings = {} if plan.has_pilots else published_settings(row)
            yield Case("jobs", row, trials_of(job, settings), most_rounds=5)


def published_settings(row: str) -> dict[str, Setting]:
    published = Results.load(FIGURES).table("jobs")
    return {name: published[row].setting(name) for name in contenders.PEERS if row in published}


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


def trials_of(
    job: Job, settings: Mapping[str, Setting] | None = None
) -> dict[str, Callable[[], Reading]]:
    """A peer that `settings` lacks has its pilots before its first trial."""

    @functools.cache
    def setting_of(name: str) -> Setting:
        if settings and name in settings:
            return settings[name]
        pilot = partial(_pilot, name, contenders.PEERS[name], job)
        return min(contenders.peers_settings(job), key=pilot)

    def time_peer(name: str) -> Reading:
        setting = setting_of(name)
        return time_job(partial(contenders.PEERS[name], setting=setting), job) | asdict(setting)

    trials = {
        "with options": partial(time_job, contenders.with_options, job),
        "import alone": partial(time_job, contenders.import_alone, job),
        "stock": partial(time_job, contenders.stock, job),
    }
    return trials | {name: partial(time_peer, name) for name in contenders.PEERS}


def _pilot(name: str, peer: Peer, job: Job, setting: Setting) -> float:
    try:
        seconds = estimate_seconds(partial(peer, setting=setting), job)
    except TrialError as error:
        print(f"  pilot: {name}, {setting}, failed: {error}", file=sys.stderr)
        return math.inf
    print(f"  pilot: {name}, {setting}: about {seconds:.1f} s", file=sys.stderr)
    return seconds

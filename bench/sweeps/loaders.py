"""The loader that each job of a sweep makes for itself."""

from functools import partial

import torch
from torch.utils.data import DataLoader

import ringfeed.torch
from bench.jobs.job import Job


def _loader(kind: type[DataLoader], job: Job, **options: object) -> DataLoader:
    return kind(
        job.dataset(),
        job.batch_size,
        job.shuffle,
        collate_fn=job.collate,
        generator=torch.Generator().manual_seed(0),
        persistent_workers=True,
        **options,
    )


def stock(job: Job) -> DataLoader:
    return _loader(DataLoader, job, num_workers=job.width)


unshared = partial(_loader, ringfeed.torch.DataLoader, num_workers="auto")
shared = partial(unshared, shared=True)

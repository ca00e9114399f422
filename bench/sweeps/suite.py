"""The JPEG training job, several times at once: with `shared=True`, stock loaders, TensorSocket."""

import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from bench.cases import Case, Plan, Reading, TrialError, UnavailableError
from bench.jobs.job import Job
from bench.sweeps import loaders, tensor_socket
from bench.sweeps.measure import Sweep, time_sweep

PACKAGES = ("torch", "torchvision", "pillow", "tensorsocket")
OURS = {
    "one job": Sweep(loaders.unshared, 1),
    "one job, shared": Sweep(loaders.shared, 1),
    "four jobs, shared": Sweep(loaders.shared, 4),
    "three jobs, shared": Sweep(loaders.shared, 3),
    "three jobs and a slow one, shared": Sweep(loaders.shared, 3, has_slow_job=True),
}


def cases(plan: Plan) -> Iterator[Case]:
    # Only the JPEG job needs torchvision and scikit-image.
    from bench.jobs import images
    from bench.tables.photos import write_photos

    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with tempfile.TemporaryDirectory() as folder:
        write_photos(Path(folder), images.IMAGES)
        job = images.job(Path(folder), "training, PIL")
        yield Case("shared", "JPEG training", trials_of(job), most_rounds=5)


def trials_of(job: Job) -> dict[str, Callable[[], Reading]]:
    first_digests: list[int] = []

    def time_ours(sweep: Sweep) -> Reading:
        run = time_sweep(sweep, job)
        if not first_digests:
            first_digests.extend(run.digests)
        if run.digests != first_digests:
            raise TrialError("its batches were not those of ringfeed's first trial")
        return run.reading

    def time_peer(sweep: Sweep) -> Reading:
        return time_sweep(sweep, job).reading

    trials = {name: partial(time_ours, sweep) for name, sweep in OURS.items()}
    trials["four jobs, stock"] = partial(time_peer, Sweep(loaders.stock, 4))
    try:
        trials["four jobs, TensorSocket"] = partial(time_peer, tensor_socket.sweep(4))
    except UnavailableError as error:
        print(f"TensorSocket is left out: {error}", file=sys.stderr)
    return trials

"""`ringfeed.overlap` against the threaded loaders, when all may have 64 reads at once."""

import importlib
import sys
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from bench.cases import Case, Plan
from bench.jobs import remote, stores, suite
from bench.jobs.job import Job
from bench.tables.photos import write_photos
from bench.tables.recipes import recipes

PACKAGES = ("torch", "torchvision", "pillow", "spdl", "grain", "torchdata", "urllib3", "boto3")
OBJECTS, S3_OBJECTS, PHOTOS = 1024, 256, 256


def cases(plan: Plan) -> Iterator[Case]:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    # Imports are not timed, be they a client's, a peer's or those that ringfeed puts off.
    for name in ("urllib3", "boto3", "ringfeed._loading.overlapping"):
        importlib.import_module(name)
    with tempfile.TemporaryDirectory() as folder:
        for row, job in jobs(Path(folder)):
            trials = suite.trials_of(job)
            del trials["import alone"]
            yield Case("overlap", row, trials, most_rounds=5)


def jobs(folder: Path) -> Iterator[tuple[str, Job]]:
    """Each job's server runs until the next job is asked for."""
    arrays, bucket, photos = folder / "arrays", folder / "store/bucket", folder / "photos"
    remote.write_arrays(arrays)
    sleep = partial(remote.after_sleep, arrays)
    yield "sleep", remote.job_of(sleep, remote.as_array, remote.SAMPLES, epochs=3)

    bucket.mkdir(parents=True)
    names = [str(each) for each in range(OBJECTS)]
    with arrays.open("rb") as file:
        for name in names:
            (bucket / name).write_bytes(file.read(remote.BYTES))
    with stores.slow_http(bucket) as address:
        connect = partial(remote.by_urllib3, address, names)
        yield "HTTP", remote.job_of(connect, remote.as_array, OBJECTS, epochs=2)
    if stores.find_s3_server():
        with stores.slow_s3(bucket.parent) as address:
            connect = partial(remote.by_boto3, address, bucket.name)
            yield "S3", remote.job_of(connect, remote.as_array, S3_OBJECTS, epochs=2)
    else:
        print("S3 is left out, until scripts/install-s3-server has been run", file=sys.stderr)

    photos.mkdir()
    write_photos(photos, PHOTOS)
    names = sorted(str(each.relative_to(photos)) for each in photos.rglob("*.jpg"))
    finish = partial(remote.as_image, recipes()["training, PIL"].steps)
    with stores.slow_http(photos) as address:
        connect = partial(remote.by_urllib3, address, names)
        yield "HTTP, JPEG", remote.job_of(connect, finish, len(names), epochs=2, batch_size=32)

"""A million annotations, held as a list of dicts."""

from typing import Any

import numpy as np

import ringfeed
from bench.jobs.job import Job
from bench.tables.sharing import make_records

RECORDS = 1_000_000


class Boxes:
    def __init__(self) -> None:
        self.records = make_records(RECORDS)

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Any:
        record = self.records[index]
        return np.array(record["box"], np.float32), record["label"], index


def job() -> Job:
    return Job(
        dataset=Boxes,
        dataset_with_options=lambda: ringfeed.share(Boxes(), quiet=True),
        samples=RECORDS,
        batch_size=500,
        epochs=3,
    )

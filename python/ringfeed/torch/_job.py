"""What a worker does for a DataLoader: the same as one of torch's own."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterDataPipe, _DatasetKind, graph_settings
from torch.utils.data._utils import signal_handling
from torch.utils.data._utils import worker as torch_worker

from .. import _pickling
from .._loading.protocol import Fetcher
from .._loading.randomness import Randomness
from . import _collate
from ._random import TorchRandomness


@dataclass
class TorchJob:
    dataset: Any
    iterable: bool
    auto_collation: bool
    collate_fn: Any
    drop_last: bool
    num_workers: int
    base_seed: int
    worker_init_fn: Any
    shared_seed: int | None
    randomness: Randomness = TorchRandomness()  # noqa: RUF009

    def start(self, worker: int) -> None:
        signal_handling._set_worker_signal_handlers()
        torch.set_num_threads(1)
        seed = self.base_seed + worker
        random.seed(seed)
        torch.manual_seed(seed)
        np.random.seed(torch_worker._generate_state(self.base_seed, worker))
        self._seed_datapipe(self.shared_seed)
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=worker, num_workers=self.num_workers, seed=seed, dataset=self.dataset
        )
        _collate.hook_default_collate()
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)
        is_default = self.auto_collation and self.collate_fn is torch.utils.data.default_collate
        if is_default and not self.has_own_array_reducer():
            self.collate_fn = _collate.collate_for_sending

    def make_fetcher(self, shared_seed: int | None) -> Fetcher:
        self._seed_datapipe(shared_seed)
        kind = _DatasetKind.Iterable if self.iterable else _DatasetKind.Map
        fetcher: Fetcher = _DatasetKind.create_fetcher(
            kind, self.dataset, self.auto_collation, self.collate_fn, self.drop_last
        )
        return fetcher

    def has_own_array_reducer(self) -> bool:
        return any(map(_pickling.has_reducer_of_users, (torch.Tensor, np.ndarray)))

    def _seed_datapipe(self, seed: int | None) -> None:
        if seed is not None and isinstance(self.dataset, IterDataPipe):
            generator = torch.Generator().manual_seed(seed)
            self.dataset = graph_settings.apply_random_seed(self.dataset, generator)

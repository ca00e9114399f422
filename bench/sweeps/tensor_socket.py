"""TensorSocket: one process runs the stock loader, and serves its batches to the jobs."""

import ctypes
import fcntl
import importlib.util
import logging
import os
import pickle
import socket
import struct
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler

from torch.utils.data import DataLoader

from bench.cases import TrialError, UnavailableError
from bench.isolation import isolated
from bench.jobs.job import Job
from bench.sweeps import loaders
from bench.sweeps.measure import Batch, Loader, Sweep

CLONE_NEWUSER, CLONE_NEWNET = 0x1000_0000, 0x4000_0000
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
# Its server never gets past a first batch if this is 1, and a greater number delays the jobs.
BATCHES_AT_ONCE = 2


def sweep(jobs: int) -> Sweep:
    if not importlib.util.find_spec("tensorsocket"):
        raise UnavailableError("it is not installed; `make bench` installs it")
    try:
        isolated(leave_the_network)
    except TrialError as error:
        raise UnavailableError(f"it listens on every interface, and {error}") from error
    return Sweep(_consumer, jobs, server=_serve, prepare=_prepare)


def leave_the_network() -> None:
    """This process and its later children get a network that has only a loopback of their own."""
    unshare = ctypes.CDLL(None, use_errno=True).unshare
    if unshare(CLONE_NEWNET) and unshare(CLONE_NEWUSER | CLONE_NEWNET):
        raise TrialError(
            f"no network namespace can be made here ({os.strerror(ctypes.get_errno())}); that "
            "takes root, or the right to make user namespaces"
        )
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def _prepare() -> None:
    leave_the_network()
    logging.basicConfig()  # Or its import would have every library print its debugging.
    importlib.import_module("tensorsocket")


class _WholeEpochs:
    """The server drops an epoch's last batches as soon as it has loaded `len()` of them."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader) + 1

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._loader)


def _as_handles(batch: Batch) -> bytes:
    """By itself it sends handles only to a GPU's memory, and sends the host's bytes over TCP."""
    return bytes(ForkingPickler.dumps(batch))


def _serve(job: Job, jobs: int) -> None:
    from tensorsocket import TensorProducer

    producer = TensorProducer(
        _WholeEpochs(loaders.stock(job)), pack_fn=_as_handles, producer_batch_size=BATCHES_AT_ONCE
    )
    while len(producer.hb.consumers) < jobs:  # A job that came late would miss the first epoch.
        # Until it is polled, this socket has not subscribed, and loses the first acknowledgements.
        producer.ack_socket.poll(10)
    for _ in range(job.epochs):
        for _ in producer:
            pass


def _consumer(job: Job) -> Loader:
    from tensorsocket import TensorConsumer

    return TensorConsumer(unpack_fn=pickle.loads, batch_size=job.batch_size)

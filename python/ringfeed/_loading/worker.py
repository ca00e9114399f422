"""The life of a worker process."""

import contextlib
import faulthandler
import gc
import os
import pickle
import signal
import socket
import time
import traceback
from dataclasses import dataclass
from typing import Any

from .. import _native
from .._arrays import Array
from .._errors import BadType, BadValue, ReceiverGone, SenderAborted, SenderDied, Stopped
from .._exact import ForDevice, Reduce
from .._receiver import Receiver
from .._sender import Sender
from . import protocol
from .options import SnapshotInterval
from .position import Note, Position
from .protocol import ExactSender, Failure, Job
from .source import Source

_lane: Sender | None = None


def allocate(size: int) -> Array | None:
    """That many bytes in this worker's lane, if this is a worker and there is room."""
    return None if _lane is None else _lane._draft(size)


def use_lane(lane: Sender) -> None:
    global _lane
    _lane = lane


def path_of(descriptor: int) -> str:
    """As a channel's handle. Another process's /proc is closed after setuid, and this never is."""
    return f"/proc/self/fd/{descriptor}"


@dataclass(frozen=True)
class Setup:
    title: str
    trainer_pid: int
    prefetch: int
    most_requests: int
    snapshot_interval: SnapshotInterval
    reduce_for_device: Reduce | None


def run(
    setup: Setup,
    number: int,
    job: Job | bytes,
    position: Position,
    ends: tuple[socket.socket, socket.socket],
) -> None:
    # Ctrl-C goes to the whole process group, and is the trainer's to answer. Ignoring it outright
    # would be inherited by the programs that a dataset runs.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGTERM})
    _native.exit_after(setup.trainer_pid)
    _native.keep_freed_memory()
    gc.freeze()  # Or a collection would write to, and so copy, every page of the trainer's objects.
    ends[0].close()
    with ends[1] as trainer:
        trainer.setblocking(True)
        _, descriptors, *_ = socket.recv_fds(trainer, 1, 3)
    if not descriptors:
        return  # The trainer was interrupted, and does not know of this process.
    for each in descriptors:
        os.set_inheritable(each, False)
    replies, requests, log = descriptors

    faulthandler.register(protocol.DUMP_STACK, log)
    try:
        job = pickle.loads(job) if isinstance(job, bytes) else job
        with (
            contextlib.suppress(ReceiverGone, SenderDied, Stopped),
            Receiver(
                path_of(requests), depth=setup.most_requests, max_senders=4, allow_pickle=True
            ) as inbox,
            contextlib.closing(ExactSender(path_of(replies), lane=number)) as lane,
        ):
            use_lane(lane)
            lane._give((os.getpid(), protocol.HELLO, None, 0.0), [None])
            _Worker(setup, number, job, position, lane, log).serve(inbox)
    except BaseException as error:
        if not isinstance(error, SystemExit) or isinstance(error.code, str):
            os.write(log, traceback.format_exc().encode(errors="backslashreplace"))
        raise


class _Whole:
    """Makes a batch go through pickle, arrays and all."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def __reduce__(self) -> tuple[Any, ...]:
        return list.pop, ([self._batch],)


class _Worker:
    def __init__(
        self, setup: Setup, number: int, job: Job, position: Position, lane: Sender, log: int
    ) -> None:
        self._lane = lane
        self._ahead = max(setup.prefetch - 1, 1)
        self._where = f"in {setup.title} worker process {number}"
        self._iterable = job.iterable
        self._reduce_for_device = setup.reduce_for_device
        self._source = Source(job, setup.snapshot_interval, owns_random=True)
        self._start_failure: Failure | None = None
        try:
            faulthandler.disable()
            job.start(number)
            faulthandler.enable(log, all_threads=False)  # After torch's handlers, which it calls.
            self._source.restore(position)
        except Exception as error:
            self._start_failure = Failure.of(error, self._where)
        self._failure = self._start_failure
        self._pickles_all = job.has_own_array_reducer()

    def serve(self, inbox: Receiver) -> None:
        served = 0
        while True:
            start = time.perf_counter()
            try:
                ticket, kind, argument = inbox.receive()
            except SenderAborted as error:
                if error.reason == protocol.DISMISSED:
                    return
                continue  # The trainer was interrupted as it connected, and does so again.
            if ticket <= served:
                continue
            served = ticket
            self._lane._await_reuse(self._ahead)
            idle = time.perf_counter() - start
            # No name holds the batch, so that the tensors made in the lane need not be copied.
            box: list[Any] = [None]
            if kind == protocol.FETCH:
                outcome, note = self._fetch(argument, box)
            else:
                outcome, note, idle = protocol.BEGUN, self._begin(argument), 0.0
            try:
                self._lane._give((ticket, outcome, note, idle), box)
            except (BadType, BadValue) as error:
                failure = Failure.of(error, self._where)
                self._lane._give((ticket, protocol.FAILED, note, idle), [failure])

    def _begin(self, argument: Any) -> Note:
        self._source.exhausted = False
        self._failure = self._start_failure
        if self._failure is None:
            try:
                return self._source.begin(argument)
            except Exception as error:
                self._failure = Failure.of(error, self._where)
        return None

    def _fetch(self, indices: Any, box: list[Any]) -> tuple[int, Note]:
        source = self._source
        if source.exhausted:
            return protocol.EXHAUSTED, None
        if self._failure is not None:
            # An iterable source that could not start would otherwise fail for ever.
            source.exhausted = self._iterable
            box[0] = self._failure
            return protocol.FAILED, None
        try:
            batch = source.fetch(indices)
        except Exception as error:
            if source.exhausted:
                return protocol.EXHAUSTED, source.note(None)
            box[0] = Failure.of(error, self._where)
            return protocol.FAILED, source.note(None)
        if self._reduce_for_device is not None:
            box[0] = ForDevice(batch, self._reduce_for_device)
        else:
            box[0] = _Whole(batch) if self._pickles_all else batch
        return protocol.BATCH, source.note(batch)

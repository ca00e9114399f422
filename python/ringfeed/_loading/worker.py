"""The life of a worker process."""

import contextlib
import faulthandler
import os
import signal
import time
from dataclasses import dataclass
from typing import Any

from .. import _native
from .._arrays import Array
from .._errors import BadType, BadValue, EndOfSequence, LaneError, ReceiverGone, Stopped
from .._receiver import Receiver
from .._sender import Sender
from . import protocol
from .position import Snapshot, Source
from .protocol import ExactSender, Failure, Job

_lane: Sender | None = None


def allocate(size: int) -> Array | None:
    """That many bytes in this worker's lane, if this is a worker and there is room."""
    return None if _lane is None else _lane._draft(size)


@dataclass(frozen=True)
class Setup:
    job: Job
    title: str
    handle: str
    trainer_pid: int
    prefetch: int
    most_requests: int
    snapshot_interval: int | None


def run(setup: Setup, worker: int) -> None:
    global _lane
    # Ctrl-C goes to the whole process group, and is the trainer's to answer. Ignoring it outright
    # would be inherited by the programs that a dataset runs.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _native.exit_after(setup.trainer_pid)
    stack_file = os.memfd_create("stack")
    faulthandler.register(protocol.DUMP_STACK, stack_file)

    with (
        contextlib.suppress(EndOfSequence, LaneError, ReceiverGone, Stopped),
        Receiver(senders=1, depth=setup.most_requests, allow_pickle=True) as requests,
        ExactSender(setup.handle, lane=worker) as _lane,
    ):
        hello = os.getpid(), requests.handle, f"/proc/{os.getpid()}/fd/{stack_file}"
        _lane._give([(None, protocol.HELLO, hello, None, 0.0)], None, None, True)
        _Worker(setup, worker, _lane).serve(requests)


class _Worker:
    def __init__(self, setup: Setup, worker: int, lane: Sender) -> None:
        self._lane = lane
        self._ahead = max(setup.prefetch - 1, 1)
        self._where = f"in {setup.title} worker process {worker}"
        self._iterable = setup.job.iterable
        self._source = Source(setup.job, setup.snapshot_interval)
        self._exhausted = False
        self._start_failure: Failure | None = None
        try:
            setup.job.start(worker)
        except Exception as error:
            self._start_failure = Failure.of(error, self._where)
        self._failure = self._start_failure

    def serve(self, requests: Receiver) -> None:
        while True:
            start = time.perf_counter()
            ticket, kind, argument = requests.receive()
            self._lane._await_reuse(self._ahead)
            idle = time.perf_counter() - start
            answer = self._fetch if kind == protocol.FETCH else self._begin
            # No name holds the batch, so that the tensors made in the lane need not be copied.
            reply = [(ticket, *answer(argument), idle)]
            snapshot = reply[0][3]
            try:
                self._lane._give(reply, None, None, True)
            except (BadType, BadValue) as error:
                reply = [(ticket, protocol.FAILED, Failure.of(error, self._where), snapshot, idle)]
                self._lane._give(reply, None, None, True)

    def _begin(self, argument: Any) -> tuple[int, Any, Snapshot]:
        self._exhausted = False
        self._failure = self._start_failure
        if self._failure is None:
            try:
                return protocol.BEGUN, None, self._source.begin(*argument)
            except Exception as error:
                self._failure = Failure.of(error, self._where)
        return protocol.BEGUN, None, None

    def _fetch(self, indices: Any) -> tuple[int, Any, Snapshot]:
        if self._exhausted:
            return protocol.EXHAUSTED, None, None
        if self._failure is not None:
            # An iterable source that could not start would otherwise fail for ever.
            self._exhausted = self._iterable
            return protocol.FAILED, self._failure, None
        outcome: int = protocol.BATCH
        try:
            value = self._source.fetcher.fetch(indices)
        except Exception as error:
            self._exhausted = self._iterable and isinstance(error, StopIteration)
            outcome = protocol.EXHAUSTED if self._exhausted else protocol.FAILED
            value = None if self._exhausted else Failure.of(error, self._where)
        return outcome, value, self._source.after_fetch(self._exhausted)

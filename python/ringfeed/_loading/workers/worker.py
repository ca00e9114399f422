"""The life of a worker process."""

import contextlib
import faulthandler
import functools
import os
import signal
import socket
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from ... import _native
from ..._descriptors import path_of
from ..._errors import BadType, BadValue, ReceiverGone, SenderDied, Stopped
from ..._messaging import own_lane
from ..._messaging.sender import Sender
from ..._processes import forker, machine
from ..._processes.pickled_job import ReceivedJob, Unpickle
from ..._recipes import switch
from ..._values.exact import Reduce
from ..accounts import stages
from ..accounts.stages import BETWEEN, CARRYING, SNAPSHOT, START, WAITING, Row
from ..delivery.batch import Failure
from ..job import Job
from ..options import SnapshotInterval
from ..resume.position import FETCH, Position, StateNote
from ..source import Source
from .protocol import (
    AWAITED_CALL,
    BATCH,
    BEGUN,
    DUMP_STACK,
    EXHAUSTED,
    FAILED,
    HELLO,
    ExactSender,
    Outcome,
    Reply,
    Request,
    Role,
)

_MEMORY_READING_PARTS = 500  # Reading its own memory takes 1/500 of a worker's time.


@dataclass(frozen=True)
class Setup:
    title: str
    trainer_pid: int
    unpickle: Unpickle
    open_role: Callable[[int, Row], Role]
    snapshot_interval: SnapshotInterval
    reduce_for_device: Reduce | None
    memory_due: float
    """When the worker first reads its memory, which is too slow for the start of a short epoch."""


def run(
    job: Job | ReceivedJob | None,
    setup: Setup,
    number: int,
    position: Position,
    ends: tuple[socket.socket, socket.socket],
) -> None:
    forker.survive_ctrl_c()
    _native.exit_after(setup.trainer_pid)
    _native.keep_freed_memory()
    forker.freeze()  # Or a collection would write to, and so copy, every inherited page.
    ends[0].close()
    with ends[1] as trainer:
        trainer.setblocking(True)
        _, descriptors, *_ = socket.recv_fds(trainer, 1, 4)
    if not descriptors:
        return  # The trainer was interrupted, and does not know of this process.
    for each in descriptors:
        os.set_inheritable(each, False)
    replies, requests, log, rows = descriptors

    sources: list[Source] = []
    signal.signal(DUMP_STACK, lambda *_: _name_awaited_call(sources, log))
    faulthandler.register(DUMP_STACK, log, chain=True)
    try:
        row = Row(rows, number)
        switch.count = row.fused
        if isinstance(job, ReceivedJob):
            job = job.open(setup.unpickle)
        job = job or forker.inherited_job
        with (
            contextlib.suppress(ReceiverGone, SenderDied, Stopped),
            contextlib.closing(setup.open_role(requests, row)) as role,
            contextlib.closing(ExactSender(path_of(replies), lane=number)) as lane,
        ):
            own_lane.use(lane)
            Reply.send(lane, os.getpid(), HELLO)
            worker = _Worker(setup, number, job, role, lane, row)
            sources.append(worker.source)
            worker.start(position, log)
            worker.serve()
    except BaseException as error:
        if not isinstance(error, SystemExit) or isinstance(error.code, str):
            os.write(log, traceback.format_exc().encode(errors="backslashreplace"))
        raise
    finally:
        forker.begin_shutdown()
        while sources:
            sources.pop().close()


def _name_awaited_call(sources: list[Source], log: int) -> None:
    """Follows the stacks, which may be of hundreds of threads."""
    for each in sources:
        if text := each.overlapping and each.overlapping.describe_wait():
            os.write(log, f"{AWAITED_CALL}{text}".encode(errors="backslashreplace"))


class _AllPickled:
    """Makes a batch go through pickle, arrays and all."""

    def __init__(self, batch: object) -> None:
        self._batch = batch

    def __reduce__(self) -> tuple[object, ...]:
        return list.pop, ([self._batch],)


class _Worker:
    def __init__(
        self, setup: Setup, number: int, job: Job, role: Role, lane: Sender, row: Row
    ) -> None:
        self._number = number
        self._job = job
        self._role = role
        self._lane = lane
        self._row = row
        self._memory_due = setup.memory_due
        self._where = f"in {setup.title} worker process {number}"
        self._reduce_for_device = setup.reduce_for_device
        self.source = Source(
            job, setup.snapshot_interval, row.meter, row.overlapped, owns_random=True
        )
        self._start_failure: Failure | None = None
        self._epoch_failure: Failure | None = None
        self._pickles_all = False

    def start(self, position: Position, log: int) -> None:
        try:
            faulthandler.disable()
            self._job.start(self._number)
            faulthandler.enable(log, all_threads=False)  # After torch's handlers, which it calls.
            self.source.restore(position)
        except Exception as error:
            self._start_failure = self._epoch_failure = Failure.of(error, self._where)
        self._pickles_all = self._job.has_own_array_reducer()
        self._row.meter.lap(START)

    def serve(self) -> None:
        while (request := self._role.take(self._lane)) is not None:
            if request.kind == FETCH:
                self._serve_batch(request)
            else:
                self._begin_epoch(request)

    def _begin_epoch(self, request: Request) -> None:
        meter, note = self._row.meter, None
        meter.lap(BETWEEN)
        meter.forget_slowest()
        self.source.exhausted = False
        self._epoch_failure = self._start_failure
        if self._epoch_failure is None:
            try:
                note = self._role.begin(self.source, request)
            except Exception as error:
                self._epoch_failure = Failure.of(error, self._where)
        Reply.send(self._lane, request.ticket, BEGUN, note)
        meter.lap(START)

    def _serve_batch(self, request: Request) -> None:
        row, meter = self._row, self._row.meter
        meter.lap(WAITING)
        values: list[object] = []  # No name holds the batch: see Reply.send().
        outcome, note = self._fetch(request, values)
        if note is not None:
            meter.lap(SNAPSHOT)
        row.batches[0] += 1
        try:
            slowest = stages.newly_slowest(meter)
            Reply.send(self._lane, request.ticket, outcome, note, slowest, values)
        except (BadType, BadValue) as error:
            failure = Failure.of(error, self._where)
            Reply.send(self._lane, request.ticket, FAILED, note, None, [failure])
        if (now := meter.lap(CARRYING)) >= self._memory_due:
            row.private_bytes[0] = machine.private_bytes()
            self._memory_due = now + _MEMORY_READING_PARTS * (meter.lap(BETWEEN) - now)

    def _fetch(self, request: Request, values: list[object]) -> tuple[Outcome, StateNote]:
        source = self.source
        if source.exhausted:
            return EXHAUSTED, None
        if self._epoch_failure is not None:
            # An iterable dataset that could not start would otherwise fail for ever.
            source.exhausted = self._job.iterable
            values.append(self._epoch_failure)
            return FAILED, None
        try:
            batch = self._role.fetch(source, request)
        except Exception as error:
            if source.exhausted:
                return EXHAUSTED, source.note(None)
            values.append(Failure.of(error, self._where))
            return FAILED, source.note(None)
        value = _AllPickled(batch) if self._pickles_all else batch
        if reduce := self._reduce_for_device:
            value = _native.ForDevice(value, functools.partial(reduce, batch))
        values.append(value)
        return BATCH, source.note(batch)

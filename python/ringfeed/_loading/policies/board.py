"""Where a trainer posts tasks for whichever worker is free.

The board is a socket that all the workers read. The kernel gives each message whole to one worker,
and a worker that is killed leaves nothing locked. A batch is the same whoever makes it, so posting
a task twice does no harm.
"""

import collections
import contextlib
import hashlib
import io
import os
import pickle
import socket
import struct
import sys
from collections.abc import Callable
from functools import partial

from ... import _passes
from ..._descriptors import memory_file
from ..._messaging.sender import Sender
from ..accounts.ledger import Ledger
from ..accounts.stages import Row
from ..resume import checksums
from ..resume.position import BEGIN, FETCH, StateNote
from ..source import Source
from ..workers.protocol import NO_RANK, Key, Request, Task
from .dependence import Guard

_HEADER = struct.Struct("qqq")  # The ticket, how many batches to have ahead, and how many workers.
_LONGEST = 2048  # A longer request goes as a file, so that the socket has room for a hundred.
_ONE_FILE = socket.CMSG_LEN(struct.calcsize("i"))
_WAKE_UP = struct.pack("ll", 1, 0)  # A struct timeval.


def pack(task: Task) -> bytes:
    """Tasks for the same batch give the same bytes."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    if torch := sys.modules.get("torch"):  # A slice would be pickled with all of its storage.
        pickler.dispatch_table = {
            torch.Tensor: lambda each: (partial(torch.tensor, dtype=each.dtype), (each.tolist(),))
        }
    pickler.dump((task.argument, task.key))
    return file.getvalue()


class Board:
    """The trainer's end. `Dispatch` says what its methods do."""

    def __init__(self, ledger: Ledger, sizes: Callable[[], tuple[int, int]]) -> None:
        self._own, self._readers = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._own.setblocking(False)
        self._own.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        self._readers.setblocking(True)
        self._readers.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _WAKE_UP)
        self._ledger = ledger
        self._sizes = sizes
        self._unposted: collections.deque[tuple[int, bytes]] = collections.deque()
        self._must_repost = False
        self.unanswered: dict[int, Task] = {}
        self.guesses: dict[bytes, Task] = {}
        """Tasks that the next epoch will probably have, by their packed bytes."""

    def open(self, number: int) -> int:
        rows = self._ledger.rows
        rows["dismissed"][number] = rows["ticket"][number] = 0
        return self._readers.fileno()

    def greet(self, number: int) -> None:
        """The board needs no greeting."""

    def reaches(self, number: int) -> bool:
        return True

    def send(self, task: Task) -> None:
        if task.outcome is not None:
            return
        request = pack(task)
        guess = self.guesses.get(request)
        if guess is None:
            self.drop_guesses()
            self._post(task, request)
            return
        if guess.outcome is None:
            task.ticket = guess.ticket
            self.unanswered[task.ticket] = task
        else:
            task.answer(guess.outcome, None, guess.batch.content)
        del self.guesses[request]

    def guess(self, task: Task) -> None:
        request = pack(task)
        self._post(task, request)
        self.guesses[request] = task

    def drop_guesses(self) -> None:
        if self.guesses:
            wrong, self.guesses = self.guesses.values(), {}
            self._keep_only([each for each in self.unanswered.values() if each not in wrong])

    def forget_tasks(self) -> None:
        self._keep_only([each for each in self.guesses.values() if each.outcome is None])

    def flush(self, number: int | None = None) -> None:
        if self._must_repost and self.is_open():
            self._take_all_back()
            waiting = [each for each in self.unanswered.values() if self.worker_of(each) is None]
            requests = ((each.ticket, self._request_for(each)) for each in waiting)
            self._unposted = collections.deque(each for each in requests if each[1])
            self._must_repost = False
        while self._unposted and self.is_open() and self._try_to_post(*self._unposted[0]):
            self._unposted.popleft()

    def worker_of(self, task: Task) -> int | None:
        holders = (self._ledger.rows["ticket"] == task.ticket).nonzero()[0]
        return int(holders[0]) if len(holders) else None

    def tasks_of(self, number: int) -> list[Task]:
        task = self.unanswered.get(int(self._ledger.rows["ticket"][number]))
        return [] if task is None else [task]

    def dismiss(self, number: int) -> bool:
        self._ledger.rows["dismissed"][number] = 1
        return True

    def is_dismissed(self, number: int) -> bool:
        return bool(self._ledger.rows["dismissed"][number])

    def note_gone(self, number: int) -> None:
        """The worker may have died as it took a task, before it could say which task."""
        self._ledger.rows["ticket"][number] = 0
        self._must_repost = True

    def is_open(self) -> bool:
        return self._own.fileno() >= 0

    def dismiss_all(self) -> None:
        if self.is_open():
            self._own.shutdown(socket.SHUT_WR)  # Forked processes have copies of the descriptor.
            self._take_all_back()
            self._own.close()
        self._readers.close()

    def close(self) -> None:
        self.guesses = {}
        self.unanswered.clear()

    def _request_for(self, task: Task) -> bytes:
        """Empty if no worker need have the task."""
        return pack(task)

    def _post(self, task: Task, request: bytes) -> None:
        self.unanswered[task.ticket] = task
        if request:
            self._unposted.append((task.ticket, request))
        self.flush()

    def _keep_only(self, tasks: list[Task]) -> None:
        if len(tasks) != len(self.unanswered):
            self._must_repost = True
            self.unanswered = {each.ticket: each for each in tasks}
            self.flush()

    def _try_to_post(self, ticket: int, request: bytes) -> bool:
        header = _HEADER.pack(ticket, *self._sizes())
        try:
            if len(request) <= _LONGEST:
                self._own.send(header + request)
                return True
            with io.BufferedWriter(memory_file("indices")) as file:
                file.write(request)
                file.flush()
                socket.send_fds(self._own, [header], [file.fileno()])
                return True
        except BlockingIOError:
            return False

    def _take_all_back(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._readers.recv(1, socket.MSG_DONTWAIT):
                pass


class BoardReader:
    """The worker's end, which seeds each batch from its key. `Role` says what its methods do."""

    _guard: Guard

    def __init__(self, descriptor: int, row: Row) -> None:
        self._board = socket.socket(fileno=descriptor)
        self._board.setblocking(True)  # A default timeout would stop that for all the workers.
        self._row = row
        self._batches_ahead = self._workers = 1
        self._later: collections.deque[Request] = collections.deque()
        """Tasks whose reads have begun. The trainer may post them again, which does no harm."""
        self._has_begun = False
        self._epoch: tuple[int, int] | None = None

    def take(self, lane: Sender) -> Request | None:
        if not self._has_begun:  # The worker begins once, for all epochs, and no one awaits that.
            self._has_begun = True
            return Request(0, BEGIN, None)
        while self._later or not self._row.dismissed[0]:
            lane._await_reuse(self._batches_ahead)
            if self._later:
                self._row.ticket[0] = self._later[0].ticket
                return self._later.popleft()
            with contextlib.suppress(BlockingIOError):
                return self._receive(is_for_later=False)
        return None

    def begin(self, source: Source, request: Request) -> StateNote:
        source.begin(None)
        self._guard = Guard(source.reach)
        return None

    def fetch(self, source: Source, request: Request) -> object:
        if source.overlapping is not None:
            source.overlapping.share_limits(self._workers)
            if source.reads_ahead:
                self._read_ahead(source, request)
        self._seed(source, request)
        batch = source.fetch(request.argument)
        self._guard.check()
        return batch

    def _read_ahead(self, source: Source, request: Request) -> None:
        """Takes one more task, and more while calls can begin at once, up to this worker's share.
        A worker that took a long run of tasks would keep the trainer waiting for that run."""
        later = self._later
        for unstarted in (request, *later)[source.started :]:
            self._start(source, unstarted)
        with contextlib.suppress(BlockingIOError):
            while 1 + len(later) < self._batches_ahead and not self._row.dismissed[0]:
                if (each := self._receive(is_for_later=True)) is None:
                    break
                later.append(each)
                self._start(source, each)
                if not source.has_room_for_calls:
                    break

    def _start(self, source: Source, request: Request) -> None:
        self._seed(source, request)
        source.start(request.argument)

    def _seed(self, source: Source, request: Request) -> None:
        assert request.key is not None
        if request.key[:2] != self._epoch:
            self._row.meter.forget_slowest()
            if self._epoch is not None:
                _passes.begin()
            self._epoch = request.key[:2]
        source.seed_batch(_seed_of(request.key, request.argument))

    def _receive(self, is_for_later: bool) -> Request | None:
        """None once the board is closed. Not by recv_fds(), which ignores its flags."""
        flags = socket.MSG_DONTWAIT if is_for_later else 0
        request = None
        while request is None:
            try:
                message, extras, *_ = self._board.recvmsg(_HEADER.size + _LONGEST, _ONE_FILE, flags)
            except ConnectionError:
                return None
            if not message:
                return None
            ticket, self._batches_ahead, self._workers = _HEADER.unpack_from(message)
            files = [struct.unpack_from("i", data)[0] for _, _, data in extras]
            request = self._open(
                ticket, _read_whole(files[0]) if files else message[_HEADER.size :]
            )
        if not is_for_later:
            self._row.ticket[0] = request.ticket
        return request

    def _open(self, ticket: int, packed: bytes) -> Request | None:
        """None if the task is to be left to someone else."""
        return Request(ticket, FETCH, *pickle.loads(packed))

    def close(self) -> None:
        self._board.close()


def _seed_of(key: Key, indices: object) -> bytes:
    text = b"%d %d %d %d" % key
    if key[2] <= NO_RANK:
        text += b" %d" % checksums.of_indices(indices if type(indices) is list else [indices], 0)
    return hashlib.sha256(text).digest()


def _read_whole(descriptor: int) -> bytes:
    with open(descriptor, "rb") as file:
        file.seek(0, os.SEEK_SET)
        return file.read()

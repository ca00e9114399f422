"""How a pool's workers come to be, each with the same job.

| start method      | a worker is forked from                      | and its job is  |
| fork              | the trainer                                  | inherited       |
| fork, with "auto" | a fork of the trainer, made with the pool    | inherited       |
| spawn, forkserver | a clean process, kept for the trainer's life | pickled once    |
"""

import atexit
import contextlib
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from multiprocessing import connection, forkserver, popen_fork, reduction, resource_tracker, spawn
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, ClassVar

from .._errors import WorkerFailed
from . import machine, nursery
from .parcel import Parcel, dump_for_child, memory_file

UNKNOWN_EXIT = 255  # As multiprocessing gives when its fork server has died.

# Importing these starts no thread that a fork would lose, and opens no file or device.
_SAFE_TO_FORK = (
    "numpy.random",
    "torch",
    "ringfeed.torch",
    "PIL.Image",
    "torchvision",
    "torchvision.transforms.v2",
)
# What Python, the C library and those modules read as they start.
_READ_AT_START = re.compile(
    r"_*(PYTHON|LD_|GLIBC|MALLOC|LANG|LC_|TZ$|TMP|HOME$|XDG_|RINGFEED|NPY|NUMPY|PILLOW|(PY)?TORCH|C10"
    r"|ATEN|CUDA|HIP|ROC|G?OMP_|KMP|MKL|OPENBLAS|GOTO|BLIS|DNNL|ONEDNN|TRITON)"
)
_INHERITED = ("Umask", "Uid", "Gid", "Groups", "Cpus_allowed", "Mems_allowed", "SigIgn", "Cap")
_PROGRAM = (
    "import sys; sys.path[:] = {path!r}; from ringfeed._loading.nursery import run_clean; "
    "run_clean({requests}, sys.argv[1:])"
)


class Starter:
    """With `keeps_job`, a worker that starts late gets the job as the first ones did."""

    def __init__(self, context: Any, job: Any, keeps_job: bool) -> None:
        self._context = context or multiprocessing
        self._method = _method_of(self._context)
        self._job = job
        self._keeps_job = keeps_job
        self._parcel: Parcel | None = None
        self._template: _Template | None = None
        self._clean: _Clean | None = None
        self._surroundings: _Surroundings | None = None
        self.pickled_bytes = 0

    def make(self, target: Callable[..., None], arguments: tuple[Any, ...]) -> Any:
        """A process that will call `target` with the job, or what stands for it, and those."""
        if self._method is None or (self._method == "fork" and not self._keeps_job):
            return self._context.Process(target=target, args=(self._job, *arguments), daemon=True)
        if self._method == "fork":
            self._template = self._template or _Template(self._context, self._job)
            return _Process(self._template.requests, "fork", None, target, (None, *arguments))
        if not _is_frozen() and not (self._clean and self._clean.is_running()):
            self._clean = _Clean.suited_to_now(self._method)
            self._surroundings = self._surroundings or _Surroundings()
        if self._parcel is None:  # While that imports its modules.
            self._parcel = Parcel(self._job)
            self.pickled_bytes = self._parcel.size
        arguments = (self._parcel, *arguments)
        if self._clean is None:
            return self._context.Process(target=target, args=arguments, daemon=True)
        return _Process(self._clean.requests, self._method, self._surroundings, target, arguments)

    def start(self, process: Any) -> None:
        is_forked_here = self._method == "fork" and not self._keeps_job
        with _signals_held(signal.SIGINT, signal.SIGTERM) if is_forked_here else _signals_held():
            process.start()

    def note_all_started(self) -> None:
        if not self._keeps_job:
            self._parcel = None

    def close(self) -> None:
        self._parcel = self._clean = None
        if self._template is not None:
            self._template.close()


def prepare(context: Any) -> None:
    """Lets the heavy imports go on while the program builds its model."""
    method = _method_of(context or multiprocessing, may_choose=False)
    process = multiprocessing.current_process()
    may_have_children = not process.daemon and not getattr(process, "_inheriting", False)
    if method in ("spawn", "forkserver") and may_have_children and not _is_frozen():
        _Clean.suited_to_now(method)


def can_keep_job(context: Any) -> bool:
    return _method_of(context or multiprocessing) is not None and not _is_frozen()


def _is_frozen() -> bool:
    """Whether the program is packed into one executable, which runs no other Python code."""
    return getattr(sys, "frozen", False)


def _method_of(context: Any, may_choose: bool = True) -> str | None:
    """None for a context that is not the standard library's."""
    if context is not multiprocessing and not type(context).__module__.startswith(
        "multiprocessing."
    ):
        return None
    method: str | None = context.get_start_method(allow_none=not may_choose)
    return method or multiprocessing.get_all_start_methods()[0]


class _Template:
    def __init__(self, context: Any, job: Any) -> None:
        self.requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        arguments = theirs, os.getpid(), job
        self._process = context.Process(target=nursery.run_forked, args=arguments, daemon=True)
        try:
            with theirs, _signals_held(signal.SIGINT, signal.SIGTERM):
                self._process.start()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.requests.close()
        if self._process.pid is not None:
            self._process.kill()
            self._process.join(1)


class _Clean:
    """Once no one refers to it, its process ends with the last of its workers."""

    _latest: "_Clean | None" = None
    _sockets: ClassVar[weakref.WeakSet[socket.socket]] = weakref.WeakSet()
    _processes: ClassVar[list[subprocess.Popen[bytes]]] = []
    _lock = threading.RLock()

    def __init__(self, circumstances: Any, modules: list[str]) -> None:
        self._made_for = circumstances, modules
        self.requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._sockets.add(self.requests)
        weakref.finalize(self, self.requests.close)
        path = spawn.get_preparation_data("")["sys_path"]
        program = _PROGRAM.format(
            path=[each for each in path if isinstance(each, str)],
            requests=theirs.fileno(),
        )
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        command = [spawn.get_executable(), *flags, "-c", program, *modules]
        with theirs, _signals_held(signal.SIGINT):
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )
            self._processes.append(self._process)

    @classmethod
    def suited_to_now(cls, method: str) -> "_Clean":
        """The one that is kept, unless a new interpreter would now start otherwise than it did."""
        modules = [each for each in _SAFE_TO_FORK if each in sys.modules]
        if method == "forkserver":  # The user has said that these are safe.
            named = forkserver._forkserver._preload_modules  # type: ignore[attr-defined]
            modules += [each for each in named if each != "__main__"]
        now = _circumstances()
        with cls._lock:
            cls._processes[:] = [each for each in cls._processes if each.poll() is None]
            kept = cls._latest
            if not (kept and kept.is_running() and kept._made_for == (now, modules)):
                kept = cls._latest = cls(now, modules)
            return kept

    @classmethod
    def end_all(cls) -> None:
        if not multiprocessing.active_children():  # Or they have exit codes yet to give.
            for each in cls._processes:
                each.kill()
                each.wait()

    @classmethod
    def disown_all(cls) -> None:
        for requests in cls._sockets:
            requests.close()
        for each in cls._processes:
            each.returncode = 0
        cls._latest, cls._processes, cls._lock = None, [], threading.RLock()

    def is_running(self) -> bool:
        return self._process.poll() is None


atexit.register(_Clean.end_all)
os.register_at_fork(after_in_child=_Clean.disown_all)


def _circumstances() -> Any:
    """What a process is given at its start and a worker cannot simply take up afterwards."""
    own = Path("/proc/thread-self")
    status = machine.text_of(own / "status").splitlines()
    return (
        spawn.get_executable(),
        {name: value for name, value in os.environ.items() if _READ_AT_START.match(name)},
        [line for line in status if line.startswith(_INHERITED)],
        [machine.text_of(own / name) for name in ("limits", "cgroup")],
        os.getpriority(os.PRIO_PROCESS, 0),
    )


class _Process(BaseProcess):
    """One that a nursery forks."""

    def __init__(
        self,
        requests: socket.socket,
        method: str,
        surroundings: "_Surroundings | None",
        target: Callable[..., None],
        args: Any,
    ) -> None:
        super().__init__(target=target, args=args, daemon=True)
        self.name = self.name.replace("_Process", f"{method.title()}Process")
        self._start_method = method
        self._for_popen = requests, surroundings

    def _Popen(self, _: BaseProcess) -> "_Popen":
        return _Popen(self, *vars(self).pop("_for_popen"))

    def _after_fork(self) -> None:
        """It drops the finalizers that there are, and those of a spawned process are its own."""
        if self._start_method == "fork":
            super()._after_fork()  # type: ignore[misc]


class _Popen(popen_fork.Popen):
    DupFd = nursery.Descriptor

    def __init__(self, process: _Process, requests: socket.socket, surroundings: Any) -> None:
        self._requests = requests
        self._preparation = surroundings or {}
        self._descriptors: list[int] = []
        super().__init__(process)

    def duplicate_for_child(self, fd: int) -> int:
        self._descriptors.append(fd)
        return len(self._descriptors) - 1

    def _launch(self, process: Any) -> None:
        with memory_file("start") as pickles:
            self.duplicate_for_child(pickles.fileno())
            for each in (self._preparation, process):
                dump_for_child(self, reduction.ForkingPickler(pickles), each)
            pickles.seek(0)
            self._status, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            try:
                self._await_fork(theirs)
            except BaseException:
                self._status.close()
                raise
        self.sentinel = self._status.fileno()
        self.finalizer = multiprocessing.util.Finalize(self, self._status.close)

    def _await_fork(self, theirs: socket.socket) -> None:
        self._status.setblocking(True)
        with theirs, contextlib.suppress(ConnectionError):
            socket.send_fds(self._requests, [b"."], [theirs.fileno()], socket.MSG_NOSIGNAL)
        if not (answer := self._status.recv(32)):
            raise WorkerFailed(
                "the process that starts the workers has died, or cannot fork; look at its "
                "standard error, `dmesg` and the limit on processes, then iterate again"
            )
        self.pid = int(answer)
        left = self._descriptors
        with contextlib.suppress(ConnectionError):  # The pool will find that it has died.
            while left:
                some, left = left[: nursery.MOST_DESCRIPTORS], left[nursery.MOST_DESCRIPTORS :]
                socket.send_fds(self._status, [nursery.MORE if left else nursery.LAST], some)

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        timeout = 0 if flag == os.WNOHANG else None
        if self.returncode is None and connection.wait([self._status], timeout):
            # It is left there, for an interrupted call or another thread. With the nursery dead,
            # there is only the end of the socket, once the worker has gone too.
            with contextlib.suppress(ConnectionError):
                self.returncode = int(self._status.recv(32, socket.MSG_PEEK) or UNKNOWN_EXIT)
        return self.returncode


class _Surroundings:
    """Arrives as the data that `spawn` prepares a process by."""

    def __init__(self) -> None:
        self._environment = dict(os.environ)
        self._rest = spawn.get_preparation_data("Worker")
        self._rest["sys_argv"] = list(sys.argv)

    def __reduce__(self) -> tuple[Any, ...]:
        outputs = {n: reduction.DupFd(n) for n in (1, 2) if os.path.exists(f"/proc/self/fd/{n}")}
        tracker = reduction.DupFd(resource_tracker.getfd())  # type: ignore[arg-type]
        return nursery.take_surroundings, (self._environment, outputs, tracker, self._rest)


@contextlib.contextmanager
def _signals_held(*signals: int) -> Iterator[None]:
    """Until a child has set its own handlers, it has the trainer's or Python's."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

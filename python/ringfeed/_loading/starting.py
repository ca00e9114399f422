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
from collections.abc import Callable, Iterator
from multiprocessing import connection, forkserver, popen_fork, reduction, resource_tracker, spawn
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from .._errors import WorkerFailed
from . import machine, nursery
from .parcel import Parcel, dump_for_child, memory_file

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
        self.pickled_bytes = 0

    def make(self, target: Callable[..., None], arguments: tuple[Any, ...]) -> Any:
        """A process that will call `target` with the job, or what stands for it, and those."""
        if self._method is None or (self._method == "fork" and not self._keeps_job):
            return self._context.Process(target=target, args=(self._job, *arguments), daemon=True)
        if self._method == "fork":
            self._template = self._template or _Template(self._context, self._job)
            return _Process(self._template.requests, "fork", target, (None, *arguments))
        kept = None if getattr(sys, "frozen", False) else _Clean.suited_to_now(self._method)
        if self._parcel is None:  # While that imports its modules.
            self._parcel = Parcel(self._job)
            self.pickled_bytes = self._parcel.size
        arguments = (self._parcel, *arguments)
        if kept is None:
            return self._context.Process(target=target, args=arguments, daemon=True)
        return _Process(kept.requests, self._method, target, arguments)

    def start(self, process: Any) -> None:
        is_forked_here = self._method == "fork" and not self._keeps_job
        with _signals_held(signal.SIGINT, signal.SIGTERM) if is_forked_here else _signals_held():
            process.start()

    def note_all_started(self) -> None:
        if not self._keeps_job:
            self._parcel = None

    def close(self) -> None:
        self._parcel = None
        if self._template is not None:
            self._template.close()


def prepare(context: Any) -> None:
    """Lets the heavy imports go on while the program builds its model."""
    method = _method_of(context or multiprocessing, may_choose=False)
    process = multiprocessing.current_process()
    may_have_children = not process.daemon and not getattr(process, "_inheriting", False)
    if method in ("spawn", "forkserver") and may_have_children and not getattr(sys, "frozen", 0):
        _Clean.suited_to_now(method)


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
    _kept: "list[_Clean]" = []  # noqa: RUF012 - The last is in use. Others may still have workers.
    _lock = threading.RLock()

    def __init__(self, circumstances: Any, modules: list[str]) -> None:
        self._circumstances, self._modules = circumstances, modules
        self.requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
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
            self._kept.append(self)

    @classmethod
    def suited_to_now(cls, method: str) -> "_Clean":
        """The one that is kept, unless a new interpreter would now start otherwise than it did."""
        modules = [each for each in _SAFE_TO_FORK if each in sys.modules]
        if method == "forkserver":  # The user has said that these are safe.
            named = forkserver._forkserver._preload_modules  # type: ignore[attr-defined]
            modules += [each for each in named if each != "__main__"]
        now = _circumstances()
        with cls._lock:
            cls._kept[:] = [each for each in cls._kept if each._is_running()]
            for each in cls._kept:
                if each._circumstances == now and each._modules == modules:
                    return each
                each._retire()
            return cls(now, modules)

    @classmethod
    def end_all(cls) -> None:
        for each in cls._kept:
            each._retire()
            if not multiprocessing.active_children():  # Or it has their exit codes yet to give.
                each._process.kill()
                each._process.wait()

    @classmethod
    def disown_all(cls) -> None:
        for each in cls._kept:
            each.requests.close()
            each._process.returncode = 0
        cls._kept, cls._lock = [], threading.RLock()

    def _is_running(self) -> bool:
        if self._process.poll() is not None:
            self.requests.close()
        return self._process.returncode is None

    def _retire(self) -> None:
        """It ends once its workers have."""
        self._circumstances = None
        self.requests.shutdown(socket.SHUT_RDWR)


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
        self, requests: socket.socket, method: str, target: Callable[..., None], args: Any
    ) -> None:
        super().__init__(target=target, args=args, daemon=True)
        self.name = self.name.replace("_Process", f"{method.title()}Process")
        self._start_method = method
        self._requests = requests

    def _Popen(self, _: BaseProcess) -> "_Popen":
        return _Popen(self, vars(self).pop("_requests"))


class _Popen(popen_fork.Popen):
    DupFd = nursery.Descriptor

    def __init__(self, process: _Process, requests: socket.socket) -> None:
        self._requests = requests
        self._descriptors: list[int] = []
        super().__init__(process)

    def duplicate_for_child(self, fd: int) -> int:
        self._descriptors.append(fd)
        return len(self._descriptors) - 1

    def _launch(self, process: Any) -> None:
        with memory_file("start") as pickles:
            self.duplicate_for_child(pickles.fileno())
            is_forked = process._start_method == "fork"
            preparation: Any = {} if is_forked else _Surroundings(process.name)
            for each in (preparation, process):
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
                "the process that starts the workers has died; its standard error, or `dmesg` for "
                "a lack of memory, says why. Iterate over the loader again"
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
                self.returncode = int(self._status.recv(32, socket.MSG_PEEK) or 255)
        return self.returncode


class _Surroundings:
    """Arrives as the data that `spawn` prepares a process by."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> tuple[Any, ...]:
        outputs = {n: reduction.DupFd(n) for n in (1, 2) if os.path.exists(f"/proc/self/fd/{n}")}
        tracker = reduction.DupFd(resource_tracker.getfd())  # type: ignore[arg-type]
        rest = spawn.get_preparation_data(self._name)
        return nursery.take_surroundings, (dict(os.environ), outputs, tracker, rest)


@contextlib.contextmanager
def _signals_held(*signals: int) -> Iterator[None]:
    """Until a child has set its own handlers, it has the trainer's or Python's."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

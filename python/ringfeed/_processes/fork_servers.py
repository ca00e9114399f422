"""The trainer's handles on fork servers: processes that only fork workers. See forker.py."""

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
from collections.abc import Iterator
from multiprocessing import util
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import ClassVar

from .. import _native
from .._foreign import in_process_start
from . import forker, machine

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
    "import sys; sys.path[:] = {path!r}; from ringfeed._processes.forker import run_fresh; "
    "run_fresh({requests}, sys.argv[1:])"
)


class ForkedServer:
    """A fork of the trainer, which keeps the job as it was at that moment."""

    def __init__(self, job: object) -> None:
        self.requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        arguments = theirs, os.getpid(), job
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=forker.run_forked, args=arguments, daemon=True)
        # Ctrl-C may come before anyone has this object to close.
        util.Finalize(self, _end, (self.requests, self._process))
        try:
            with theirs, signals_held(signal.SIGINT, signal.SIGTERM):
                self._process.start()
        except BaseException:
            self.close()
            raise
        self.pid = self._process.pid

    def exit_code(self, wait: float = 0) -> int | None:
        self._process.join(wait)
        return self._process.exitcode

    def close(self) -> None:
        _end(self.requests, self._process)


def _end(requests: socket.socket, server: BaseProcess) -> None:
    requests.close()
    if server.pid is not None:
        server.kill()
        server.join(1)


class FreshServer:
    """A new Python that has imported the heavy modules. Once nothing refers to this object, the
    process ends with the last of its workers."""

    _latest: "FreshServer | None" = None
    _sockets: ClassVar[weakref.WeakSet[socket.socket]] = weakref.WeakSet()
    _processes: ClassVar[list[subprocess.Popen[bytes]]] = []
    _lock = threading.RLock()

    def __init__(self, circumstances: object, modules: list[str]) -> None:
        self._made_for = circumstances, modules
        self.requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._sockets.add(self.requests)
        weakref.finalize(self, self.requests.close)
        program = _PROGRAM.format(path=in_process_start.module_path(), requests=theirs.fileno())
        command = [*in_process_start.interpreter_command(), "-c", program, *modules]
        with theirs, signals_held(signal.SIGINT):
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )
            self._processes.append(self._process)
        self.pid = self._process.pid

    @classmethod
    def current(cls, method: str) -> "FreshServer":
        """The kept server, or a new one if a new Python would now start differently."""
        modules = [each for each in _SAFE_TO_FORK if each in sys.modules]
        if method == "forkserver":  # The user has said that these are safe.
            modules += in_process_start.preloaded_modules()
        now = _circumstances()
        with cls._lock:
            cls._processes[:] = [each for each in cls._processes if each.poll() is None]
            kept = cls._latest
            if not (kept and kept.exit_code() is None and kept._made_for == (now, modules)):
                kept = cls._latest = cls(now, modules)
            return kept

    @classmethod
    def end_all(cls) -> None:
        if not multiprocessing.active_children():  # Else the servers have exit codes to report.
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

    def exit_code(self, wait: float = 0) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(wait)
        return self._process.returncode


atexit.register(FreshServer.end_all)
os.register_at_fork(after_in_child=FreshServer.disown_all)


def environment() -> dict[str, str]:
    """The C library's variables, which a new program gets. The first of two of a name counts."""
    entries = (each.partition("=") for each in reversed(_native.environment_entries()))
    return {name: value for name, equals, value in entries if name and equals}


def _circumstances() -> object:
    """What a process is given at its start and a worker cannot simply take up afterwards."""
    own = Path("/proc/thread-self")
    status = machine.text_of(own / "status").splitlines()
    return (
        in_process_start.interpreter_command(),
        {name: value for name, value in environment().items() if _READ_AT_START.match(name)},
        [line for line in status if line.startswith(_INHERITED)],
        [machine.text_of(own / name) for name in ("limits", "cgroup")],
        os.getpriority(os.PRIO_PROCESS, 0),
    )


@contextlib.contextmanager
def signals_held(*signals: int) -> Iterator[None]:
    """Until a child has set its own handlers, it has the trainer's or Python's."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

"""One worker, as its trainer sees it."""

import collections
import contextlib
import os
import signal
import time
from pathlib import Path
from typing import Any

from .._errors import Error, ReceiverGone
from . import protocol, worker


class WorkerProcess:
    def __init__(self, context: Any, setup: worker.Setup, number: int) -> None:
        self.number = number
        self.process = context.Process(target=worker.run, args=(setup, number), daemon=True)
        self.process.start()
        self.pid: int = self.process.pid
        self.greeted = False
        self.left_lane = False
        self._title = setup.title
        self._requests: protocol.ExactSender | None = None
        self._unsent: collections.deque[Any] = collections.deque()
        self._stack_path: Path | None = None

    def greet(self, pid: int, handle: str, stack_path: str) -> None:
        if pid != self.pid:
            return  # From the one that this has replaced.
        self._stack_path = Path(stack_path)
        try:
            self._requests = protocol.ExactSender(handle, lane=0, timeout=0)
        except Error as error:
            if not isinstance(error, ReceiverGone) and self.process.is_alive():
                raise
        self.greeted = True
        self.flush()

    def request(self, message: Any) -> None:
        self._unsent.append(message)
        self.flush()

    def flush(self) -> None:
        """Never waits, as the worker may be waiting for the trainer."""
        while self._unsent and self._requests is not None:
            try:
                self._requests.send(self._unsent[0], 0)
            except (TimeoutError, ReceiverGone):
                return
            self._unsent.popleft()

    def is_dead(self) -> bool:
        return self.left_lane or not self.process.is_alive()

    def obituary(self) -> str:
        """In torch's words, which people search for."""
        self.process.join(1)
        status = self.process.exitcode
        start = f"{self._title} worker (pid(s) {self.pid}) exited unexpectedly"
        if status is None or status >= 0:
            code = "" if status is None else f" with exit code {status}"
            return f"{start}{code}. It was worker {self.number}"
        names = {each.value: each.name for each in signal.Signals}
        hint = "; the kernel sends that when memory runs out" if -status == signal.SIGKILL else ""
        return (
            f"{start}: {self._title} worker (pid {self.pid}) is killed by signal: "
            f"{signal.strsignal(-status)} ({names.get(-status, -status)}{hint}). "
            f"It was worker {self.number}"
        )

    def stack(self) -> str:
        """Written by a signal handler in the worker, which needs no GIL."""
        if self._stack_path is None:
            return "(it has not finished starting)"
        with contextlib.suppress(OSError), self._stack_path.open("rb") as file:
            file.seek(0, os.SEEK_END)
            os.kill(self.pid, protocol.DUMP_STACK)
            text = b""
            for _ in range(20):
                time.sleep(0.05)
                more = file.read()
                if text and not more:
                    return text.decode(errors="backslashreplace")
                text += more
        return "(it did not answer: it is stopped, or waits in the kernel)"

    def dismiss(self) -> None:
        if self._requests is not None:
            self._requests.close()
            self._requests = None

    def reap(self, deadline: float) -> None:
        """Ends it by force if it is still there at `deadline`."""
        self.process.join(max(deadline - time.monotonic(), 0) if self.greeted else 0)
        for end in (self.process.terminate, self.process.kill):
            if self.process.is_alive():
                end()
                self.process.join(1)

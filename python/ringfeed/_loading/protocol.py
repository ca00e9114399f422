"""What a trainer and its workers say to each other.

Each worker has a lane of the trainer's channel, and a small channel of its own for requests. A
request is `(ticket, kind, argument)`. Each gets one reply, in order, which is `(ticket, outcome,
value, snapshot, seconds idle)`.
"""

import contextlib
import pickle
import signal
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final, NoReturn, Protocol

from .._sender import Sender

# Requests.
FETCH: Final = 0  # With the indices of a batch.
BEGIN: Final = 1  # An epoch, with the job's argument and the Position to go on from.

# Outcomes.
BATCH: Final = 0
FAILED: Final = 1  # With a Failure.
EXHAUSTED: Final = 2  # This worker's copy of an iterable source has ended.
BEGUN: Final = 3
HELLO: Final = (
    4  # Unasked, and first: the pid, the handle for requests, the path of the stack file.
)

DUMP_STACK: Final = signal.SIGRTMAX - 3


class ExactSender(Sender):
    _exact = True


class Fetcher(Protocol):
    """One epoch of a source. One of an iterable source also has `dataset_iter` and `ended`."""

    def fetch(self, indices: Any, /) -> Any:
        """Raises StopIteration when an iterable source has ended."""


class Job(Protocol):
    """What a worker does. It is pickled unless the worker is forked."""

    dataset: Any
    iterable: bool

    def start(self, worker: int) -> None:
        """Seeds and sets up the process."""

    def make_fetcher(self, epoch_argument: Any) -> Fetcher: ...

    def get_random(self) -> Any:
        """The state of the process's random generators, as something that == compares."""

    def set_random(self, state: Any) -> None: ...


@dataclass
class Failure:
    """An exception in a worker. Only its class and its text travel, so pickling cannot fail."""

    kind: type[BaseException]
    message: str

    @classmethod
    def of(cls, error: BaseException, where: str) -> "Failure":
        trace = "".join(traceback.format_exception(error))
        message = f"Caught {type(error).__name__} {where}.\nOriginal {trace}"
        return cls(next(_picklable(type(error).__mro__)), message)

    def reraise(self) -> NoReturn:
        try:
            error = self.kind(_Verbatim(self.message) if self.kind is KeyError else self.message)
        except Exception:
            raise RuntimeError(self.message) from None
        raise error


class _Verbatim(str):
    """KeyError prints the repr of its argument, which would put a traceback on one line."""

    __repr__ = str.__str__


def _picklable(classes: tuple[Any, ...]) -> Iterator[Any]:
    for each in classes:
        with contextlib.suppress(Exception):
            if issubclass(each, BaseException) and pickle.dumps(each):
                yield each

"""A feed with no workers."""

import pickle
from collections.abc import Callable, Iterator
from typing import Any

from .._receiver import Receiver
from .position import REPLAY, Position, Source
from .protocol import ExactSender, Job


class Mover:
    """Takes batches to a device when there are no workers, the same way as when there are."""

    def __init__(self, device: str, receiver_class: type[Receiver] = Receiver) -> None:
        self._receiver = receiver_class(device=device, max_dataset=2**62, allow_pickle=True)
        self._sender = ExactSender(self._receiver.handle)

    def __call__(self, batch: Any) -> Any:
        self._sender.send(batch)
        return self._receiver.receive()


class InlineFeed:
    """Fetches each batch when it is asked for. Nothing is ahead, so a snapshot can wait until
    someone wants the state."""

    def __init__(self, job: Job, finish: Callable[[Any], Any] | None) -> None:
        self._finish = finish
        self.closed = False
        self._source = Source(job, None)
        self._job = job
        self._position = Position()
        self._sampler: Iterator[Any] = iter(())
        self.finished = False

    def begin(self, sampler: Iterator[Any], argument: Any, state: Any = None) -> None:
        if state is None:
            self._position = Position(pickle.dumps({"random": self._job.get_random()}))
            self._source.begin(argument, Position())
        else:
            # The generators are the caller's own, and only borrowed for the replay.
            random = self._job.get_random()
            self._position = Position.from_state(state["workers"][0])
            self._source.begin(argument, self._position)
            self._job.set_random(random)
        self._sampler = sampler
        self.finished = False

    def state(self) -> dict[str, Any]:
        if self._source.is_stateful:
            self._position.advance(None, self._source.snapshot(), self._job.iterable)
        return {"workers": [self._position.to_state()]}

    def take(self) -> Any:
        try:
            indices = next(self._sampler)
            if self._job.iterable:
                self._position.advance(indices, REPLAY, True)
            batch = self._source.fetcher.fetch(indices)
        except StopIteration:
            self.finished = True
            self._position.replay.clear()
            raise
        return batch if self._finish is None else self._finish(batch)

    def close(self) -> None:
        self.closed = True

"""A thread between a channel and its trainer, for work on each batch that must not hold it up."""

import collections
import queue
import threading
from collections.abc import Callable
from typing import Any

from .._errors import Error, LaneError
from .._receiver import Receiver
from . import protocol

Finisher = Callable[[Any], Any]


class Relay:
    """Stands in for the Receiver. Like one with a drain, it gives what comes next in any lane."""

    def __init__(self, receiver: Receiver, finish: Finisher) -> None:
        self._done: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(
            target=_relay, args=(receiver, finish, self._done), name="ringfeed-relay", daemon=True
        ).start()

    def _receive_into(
        self, inbox: collections.deque[Any], timeout: float | None, lane: int | None
    ) -> bool:
        try:
            arrival = self._done.get(timeout=timeout)
        except queue.Empty:
            return False
        if isinstance(arrival, Error):
            raise arrival
        inbox.append(arrival)
        return True


def _relay(receiver: Receiver, finish: Finisher, done: queue.SimpleQueue[Any]) -> None:
    inbox: collections.deque[Any] = collections.deque()
    while True:
        try:
            receiver._receive_into(inbox, None, None)
        except Error as error:
            done.put(error)
            if not isinstance(error, LaneError):
                return
        else:
            done.put(_finished(finish, *inbox.popleft()))


def _finished(finish: Finisher, lane: int, message: Any) -> tuple[int, Any]:
    if isinstance(message, BaseException):
        return lane, message
    (ticket, outcome, value, *rest), copied = message
    if outcome == protocol.BATCH:
        try:
            value = finish(value)
        except Exception as error:
            outcome, value = protocol.FAILED, protocol.Failure.of(error, "in pin memory thread")
    return lane, ((ticket, outcome, value, *rest), copied)

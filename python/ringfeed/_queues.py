"""Work queues, with the interface of multiprocessing's."""

import atexit
import copyreg
import operator
import os
import types
import weakref
from multiprocessing import context, reduction
from typing import Any

from . import _native
from ._errors import BadType, BadValue
from ._items import ItemReducer, ItemRestorer
from ._options import count_option, size_option

_LONG_WAIT = 5.0
"""Seconds after which a put to a queue with no maxsize warns."""
_USUAL_REDELIVERIES = 2


class Queue(_native.Queue):
    """In place of `multiprocessing.Queue`. Any process or thread puts, and any gets.

    Large arrays and tensors in an item are copied into shared memory once, and lent from there. No
    process that is killed or stopped holds up another.

    Args:
        maxsize: The most items that may wait. 0 or less: only the capacity bounds it.
        name: Opens the queue with this name or `handle`, or creates it. A name lasts while any
            process has the queue open, or items are left in it.
        capacity: The most bytes that may wait, like "1GiB". None: a share of the memory. Pages are
            taken only when used.
    """

    _joinable = False

    def __init__(
        self, maxsize: int = 0, *, name: str | None = None, capacity: int | str | None = None
    ) -> None:
        self._open(name, maxsize, capacity)

    def _open(
        self,
        name: str | None,
        maxsize: int = 0,
        capacity: int | str | None = None,
        redeliveries: int = 0,
    ) -> None:
        if name is not None and not isinstance(name, str):
            raise BadType(f"the queue's name is {name!r}; give a str, or None")
        if name == "":
            raise BadValue("the queue's name is empty; give None for an unnamed queue")
        _native.Queue.__init__(
            self,
            name or "",
            min(max(operator.index(maxsize), 0), 2**62),
            size_option("capacity", capacity),
            self._joinable,
            redeliveries,
            ItemReducer(),
            ItemRestorer(allow_pickle=True),
            _LONG_WAIT,
        )
        if self._is_named:
            _named[id(self)] = self

    @property
    def _is_named(self) -> bool:
        return "/" not in self.handle

    def put_nowait(self, obj: Any) -> None:
        """The same as put(obj, False)."""
        self.put(obj, False)

    def get_nowait(self) -> Any:
        """The same as get(False)."""
        return self.get(False)

    def empty(self) -> bool:
        """Whether no item waits."""
        return self.qsize() == 0

    def join_thread(self) -> None:
        """Returns at once, as there is no feeder thread. Call close() first."""
        if not self._closed:
            raise AssertionError(f"Queue {self!r} not closed")

    def cancel_join_thread(self) -> None:
        """Does nothing: a process never has to wait for what it has put."""

    def __class_getitem__(cls, item: Any) -> types.GenericAlias:
        return types.GenericAlias(cls, item)

    def __reduce__(self) -> tuple[Any, ...]:
        # A process that is being spawned gets a descriptor, so this one need not outlive its start.
        is_spawning = context.get_spawning_popen() is not None
        passed = reduction.DupFd(self._descriptor) if is_spawning else None
        return _reopen, (type(self), self.handle, passed), vars(self) or None


def _reopen(kind: type[Queue], handle: str, passed: Any) -> Queue:
    queue = kind.__new__(kind)
    if passed is None:
        queue._open(handle)
        return queue
    descriptor = passed.detach()
    try:
        queue._open(f"/proc/self/fd/{descriptor}" if "/" in handle else handle)
    finally:
        os.close(descriptor)
    return queue


def _reduce_method(method: Any) -> tuple[Any, ...]:
    """For `Process(target=queue.put)`. Every module that nanobind made has this type of method."""
    if not isinstance(method.__self__, Queue):
        raise TypeError(f"cannot pickle {method!r}")
    return getattr, (method.__self__, method.__name__)


copyreg.pickle(type(_native.Queue.put.__get__(Queue)), _reduce_method)


class JoinableQueue(Queue):
    """In place of `multiprocessing.JoinableQueue`: a Queue that knows when its items are done.

    Args:
        redeliver: If the thread or process that got an item ends before task_done(), the item goes
            to another, as it was put and out of its order: twice more at most, or this many times.
    """

    _joinable = True

    def __init__(
        self,
        maxsize: int = 0,
        *,
        name: str | None = None,
        capacity: int | str | None = None,
        redeliver: bool | int = False,
    ) -> None:
        times = _USUAL_REDELIVERIES if redeliver is True else count_option("redeliver", redeliver)
        self._open(name, maxsize, capacity, times or 0)

    def task_done(self) -> None:
        """Says that an item has been dealt with, or raises ValueError if none is owed.

        With `redeliver`, it is the oldest that this thread got. Without, any thread or process may
        say so.
        """
        self._task_done()

    def join(self, timeout: float | None = None) -> None:
        """Waits until every item that was put is done, or raises TimeoutError.

        Raises DatasetLost if one never will be. Call it again to wait for the rest.
        """
        if not self._join(timeout):
            raise TimeoutError("some items were not done in time")


_named: weakref.WeakValueDictionary[int, Queue] = weakref.WeakValueDictionary()


@atexit.register
def _give_up_names() -> None:
    for reference in _named.valuerefs():
        if (queue := reference()) is not None:
            queue._leave()

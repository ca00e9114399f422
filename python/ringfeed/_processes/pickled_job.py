"""A job that is pickled once, for any number of workers that are not forked from the trainer."""

import gc
import mmap
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from multiprocessing import context, reduction
from typing import Any

from .. import _native
from . import notebook
from .forker import PassedDescriptor

_Reduce = Callable[[Any], Any]
Unpickle = Callable[[mmap.mmap], Any]

# In a worker, while it unpickles its job.
_descriptors: list[int] = []
_apart: list[object] = []


class _Descriptor(PassedDescriptor):
    """Its place is among the job's own descriptors."""

    def detach(self) -> int:
        return _descriptors[self._place]


class PickledJob:
    """The job in a memory file. Sent to a process that is starting, this becomes a ReceivedJob."""

    DupFd = _Descriptor  # multiprocessing asks a starting process for this and duplicate_for_child.

    def __init__(self, job: object) -> None:
        self._descriptors: list[int] = []
        self._apart: list[object] = []
        weakref.finalize(self, _close_all, self._descriptors)
        self._descriptors.append(_native.memory_file("dataset"))
        with open(self._descriptors[0], "wb", closefd=False) as file:
            pickler = reduction.ForkingPickler(file)
            self._set_tensors_apart(pickler.dispatch_table)
            if notebook.has_main_file():
                dump_for_child(self, pickler, job)
            else:
                dump_for_child(self, *notebook.with_definitions(job, file, pickler.dispatch_table))
            self.size = file.tell()

    def duplicate_for_child(self, descriptor: int) -> int:
        self._descriptors.append(os.dup(descriptor))
        return len(self._descriptors) - 1

    def __reduce__(self) -> tuple[object, ...]:
        apart = bytes(reduction.ForkingPickler.dumps(self._apart))
        return ReceivedJob, (list(map(reduction.DupFd, self._descriptors)), apart)

    def _set_tensors_apart(self, reducers: dict[type, _Reduce]) -> None:
        """torch counts the users of shared and device memory as it pickles, so such tensors are
        pickled anew for each worker."""
        if (torch := sys.modules.get("torch")) is None:
            return

        def set_apart(value: object) -> object:
            self._apart.append(value)
            return _take_apart, (len(self._apart) - 1,)

        def unless_on_cpu(reduce: _Reduce) -> _Reduce:
            return lambda tensor: reduce(tensor) if tensor.is_cpu else set_apart(tensor)

        reducers[torch.UntypedStorage] = set_apart
        for kind in reducers.keys() & {torch.Tensor, torch.nn.Parameter}:
            reducers[kind] = unless_on_cpu(reducers[kind])


class ReceivedJob:
    """The job, still pickled, so that a running worker can report why unpickling fails."""

    def __init__(self, descriptors: list[PassedDescriptor], apart: bytes) -> None:
        self._descriptors = descriptors
        self._apart = apart

    def open(self, unpickle: Unpickle) -> Any:
        _descriptors[:] = [each.detach() for each in self._descriptors]
        collects = gc.isenabled()
        gc.disable()  # The collector would search the growing dataset again and again.
        try:
            _apart[:] = pickle.loads(self._apart)
            with mmap.mmap(_descriptors[0], 0, prot=mmap.PROT_READ) as data:
                return unpickle(data)
        finally:
            os.close(_descriptors[0])
            _apart.clear()
            if collects:
                gc.enable()


def dump_for_child(starter: Any, pickler: pickle.Pickler, value: object) -> None:
    """Locks, queues and descriptors can be pickled only while a process is starting."""
    before = context.get_spawning_popen()
    try:
        context.set_spawning_popen(starter)
        pickler.dump(value)
    finally:
        context.set_spawning_popen(before)


def _take_apart(place: int) -> object:
    return _apart[place]


def _close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())

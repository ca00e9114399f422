"""A torch accelerator for a machine that has none.

Its tensors are CPU tensors in an arena that the stand-in for the CUDA driver takes for a GPU's
memory. As torch's allocator does, it gives a freed block out again at once on the same stream,
while that stream's kernels may have yet to run; and the stand-in runs them as late as it may.
"""

import contextlib
import ctypes
import functools
import math
import sys
import threading
import types
import weakref

import numpy as np
import torch
from helpers import BUILD, FORK

OutOfMemoryError = torch.cuda.OutOfMemoryError


def in_its_own_process(test):
    """The stand-in cannot be unloaded, and would show as a GPU in other tests."""

    @functools.wraps(test)
    def run(*arguments, **options):
        child = FORK.Process(target=test, args=arguments, kwargs=options)
        child.start()
        child.join()
        assert child.exitcode == 0

    return run


class Driver:
    """The functions of tests/device/fake_cuda/c_control.cpp."""

    def __init__(self):
        self._library = ctypes.CDLL(str(BUILD / "tests/device/fake_cuda/libcuda.so.1"))

    def __getattr__(self, name):
        function = getattr(self._library, f"fake_{name}")
        function.restype = ctypes.c_size_t
        return lambda *arguments: function(
            *(each.encode() if type(each) is str else ctypes.c_size_t(each) for each in arguments)
        )


class Stream:
    def __init__(self, gpu, handle):
        self.gpu, self.cuda_stream = gpu, handle

    def read_later(self, tensor):
        """Queues a kernel, and returns what it will have read once the stream is synchronized."""
        seen = torch.zeros_like(tensor)
        self.gpu.kept.append(seen)
        self.gpu.driver.launch_read(
            self.cuda_stream or 1, seen.data_ptr(), tensor.data_ptr(), tensor.nbytes
        )
        return seen

    def synchronize(self):
        self.gpu.driver.synchronize(self.cuda_stream or 1)

    def record_event(self):
        return self

    def wait_event(self, event):
        event.synchronize()


class Gpu:
    """`kind` is "cuda", "rocm", "xpu" or "npu". `name` is what torch then calls it."""

    def __init__(self, kind="cuda"):
        self.driver = Driver()
        self.name = "cuda" if kind == "rocm" else kind
        self.default_stream = Stream(self, 0)
        self.limit = self.allocated = self.peak = 0
        self.kept, self.threads_on_side_streams = [], set()
        self._arena = np.zeros(256 << 20, np.uint8)
        self._used, self._free, self._recorded = 0, {}, {}
        self._thread = threading.local()
        self.driver.adopt(self._arena.ctypes.data, self._arena.nbytes)
        self._become(kind)

    def new_stream(self, *_):
        return Stream(self, self.driver.make_stream())

    def current_stream(self, *_):
        return getattr(self._thread, "stream", self.default_stream)

    @contextlib.contextmanager
    def stream(self, stream):
        self.threads_on_side_streams.add(threading.current_thread().name)
        before, self._thread.stream = self.current_stream(), stream
        yield
        self._thread.stream = before

    def holds(self, tensor):
        return 0 <= tensor.data_ptr() - self._arena.ctypes.data < self._arena.nbytes

    def _become(self, kind):
        calls = {
            "is_available": lambda: True,
            "current_device": lambda: 0,
            "set_device": lambda _: None,
            "current_stream": self.current_stream,
            "Stream": self.new_stream,
            "stream": self.stream,
        }
        if kind == "npu":
            torch.utils.rename_privateuse1_backend(kind)
            torch.npu = sys.modules["torch.npu"] = types.ModuleType("torch.npu")
            calls |= {"_is_in_bad_fork": lambda: True, "manual_seed_all": lambda _: None}
        vars(getattr(torch, self.name)).update(calls)
        torch.version.hip = "6.0" if kind == "rocm" else None
        torch.accelerator = types.SimpleNamespace(
            is_available=lambda: True, current_accelerator=lambda: torch.device(self.name)
        )
        torch.empty = functools.partial(self._empty, torch.empty)
        torch.Tensor.record_stream = lambda tensor, stream: self._recorded[
            tensor.untyped_storage().data_ptr()
        ].add(stream)

    def _empty(self, on_cpu, *size, device=None, **options):
        if device is None or torch.device(device).type != self.name:
            return on_cpu(*size, device=device, **options)
        shape, dtype = size[0], options["dtype"]
        length = math.prod(shape) * dtype.itemsize
        if length == 0:
            return on_cpu(shape, dtype=dtype)
        if self.limit and self.allocated + length > self.limit:
            raise OutOfMemoryError("the simulated GPU is full")
        free = self._free.setdefault((self.current_stream(), length), [])
        if not free:
            free.append(self._used)
            self._used += -(-length // 512) * 512
        block = self._arena[(start := free.pop()) : start + length]
        self._recorded[block.ctypes.data] = streams = set()
        self.allocated += length
        self.peak = max(self.peak, self.allocated)
        weakref.finalize(block, self._release, free, start, length, streams)
        return torch.from_numpy(block).view(dtype).view(shape)

    def _release(self, free, start, length, streams):
        for stream in streams:
            stream.synchronize()
        self.allocated -= length
        free.append(start)

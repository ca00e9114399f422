"""The contenders. Each loses nothing, and makes a sender wait at about `stream.depth` messages."""

import ctypes
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import faster_fifo
import iceoryx2
import numpy as np
import torch.multiprocessing
from spdl.pipeline import SharedMemorySegmentPool
from spdl.pipeline._arena import _Arena

import ringfeed
from bench.arrays.stream import Stream
from bench.isolation import FORK

Send = Callable[[np.ndarray], object]
Receive = Callable[[], np.ndarray]
"""The array need only last until the next call."""


class Transport(Protocol):
    """It is made before the fork. Then the receiver opens its end, and the sender after it."""

    def receiver(self) -> Receive: ...
    def sender(self) -> Send: ...


class Ringfeed:
    def __init__(self, stream: Stream) -> None:
        self.rx = ringfeed.Receiver()
        self.handle = self.rx.handle

    def receiver(self) -> Receive:
        return self.rx.receive

    def sender(self) -> Send:
        return ringfeed.Sender(self.handle).send


class StandardQueue:
    """Raw bytes, which pickle in less time than an array does."""

    def __init__(self, stream: Stream) -> None:
        self.queue = FORK.Queue(stream.depth)

    def receiver(self) -> Receive:
        return lambda: np.frombuffer(self.queue.get(), np.int64)

    def sender(self) -> Send:
        return lambda array: self.queue.put(array.tobytes())


class TorchBuffers:
    """Shared tensors that the receiver hands back for reuse, as PyTorch's best practices advise.

    Only their numbers travel: a tensor in a queue would pass a file descriptor each time.
    """

    def __init__(self, stream: Stream) -> None:
        pool = torch.empty(stream.depth, stream.size // 8, dtype=torch.int64).share_memory_()
        self.buffers = list(pool.numpy())
        context = torch.multiprocessing.get_context("fork")
        self.filled, self.free = context.SimpleQueue(), context.SimpleQueue()
        for number in range(stream.depth):
            self.free.put(number)

    def receiver(self) -> Receive:
        def arrays() -> Iterator[np.ndarray]:
            while True:
                number = self.filled.get()
                yield self.buffers[number]
                self.free.put(number)

        return arrays().__next__

    def sender(self) -> Send:
        def send(array: np.ndarray) -> None:
            number = self.free.get()
            self.buffers[number][...] = array
            self.filled.put(number)

        return send


class FasterFifo:
    """Raw bytes in place of pickles, and `get_many`."""

    def __init__(self, stream: Stream) -> None:
        without_copy = (ctypes.c_char * stream.size).from_buffer
        self.queue = faster_fifo.Queue(
            stream.depth * (stream.size + 8),  # Each message follows its length.
            dumps=np.ndarray.tobytes if stream.small else without_copy,
            loads=lambda message: np.frombuffer(message, np.int64),
        )

    def receiver(self) -> Receive:
        def arrays() -> Iterator[np.ndarray]:
            while True:
                yield from self.queue.get_many()

        return arrays().__next__

    def sender(self) -> Send:
        return self.queue.put


def iceoryx2_node(prefix: str) -> Any:
    config = iceoryx2.config.default()
    config.global_cfg.root_path = iceoryx2.Path.new(tempfile.gettempdir())
    config.global_cfg.prefix = iceoryx2.FileName.new(prefix)
    return (
        iceoryx2.NodeBuilder.new()
        .config(config)
        .signal_handling_mode(iceoryx2.SignalHandlingMode.Disabled)
        .create(iceoryx2.ServiceType.Ipc)
    )


class Iceoryx2:
    """Loaned samples of a fixed size, filled and read in place. The subscriber polls."""

    def __init__(self, stream: Stream) -> None:
        class Payload(ctypes.Structure):
            _fields_ = (("words", ctypes.c_int64 * (stream.size // 8)),)

        self.payload, self.depth = Payload, stream.depth
        self.prefix = f"iox2_{os.getpid()}_"  # By which `isolated` knows the trial's files.
        # Samples come from a pool, so the array over each is made only once.
        self.array_at = functools.cache(
            lambda address: np.frombuffer(Payload.from_address(address), np.int64)
        )

    def receiver(self) -> Receive:
        subscriber = self._service().subscriber_builder().buffer_size(self.depth).create()

        def arrays() -> Iterator[np.ndarray]:
            receive, array_at = subscriber.receive, self.array_at
            while True:
                if (sample := receive()) is not None:
                    yield array_at(sample.payload_ptr)
                    sample.delete()

        return arrays().__next__

    def sender(self) -> Send:
        builder = self._service().publisher_builder().max_loaned_samples(1)
        wait = iceoryx2.BackpressureStrategy.RetryUntilDelivered
        loan, array_at = builder.backpressure_strategy(wait).create().loan_uninit, self.array_at

        def send(array: np.ndarray) -> None:
            sample = loan()
            array_at(sample.payload_ptr)[...] = array
            sample.assume_init().send()

        return send

    def _service(self) -> Any:
        self.node = iceoryx2_node(self.prefix)
        return (
            self.node.service_builder(iceoryx2.ServiceName.new("arrays"))
            .publish_subscribe(self.payload)
            .payload_alignment(iceoryx2.Alignment.new(64))
            .max_publishers(1)
            .max_subscribers(1)
            .history_size(0)
            .subscriber_max_buffer_size(self.depth)
            .subscriber_max_borrowed_samples(1)
            .enable_safe_overflow(False)
            .open_or_create()
        )


class Spdl:
    """Its pool of segments, which are read in place, and a queue for what describes them.

    These are the steps of `iterate_in_subprocess`, which would start a sender of its own.
    """

    def __init__(self, stream: Stream) -> None:
        depth = min(stream.depth, 256)  # Each segment takes two descriptors.
        self.arena = _Arena(SharedMemorySegmentPool(stream.size, depth + 2))
        self.queue = FORK.Queue(depth)

    def receiver(self) -> Receive:
        return lambda: self.arena.restore(self.queue.get())

    def sender(self) -> Send:
        return lambda array: self.queue.put(self.arena.offload(array))


TRANSPORTS: dict[str, Callable[[Stream], Transport]] = {
    "ringfeed": Ringfeed,
    "multiprocessing.Queue": StandardQueue,
    "torch.multiprocessing": TorchBuffers,
    "faster-fifo": FasterFifo,
    "iceoryx2": Iceoryx2,
    "SPDL": Spdl,
}

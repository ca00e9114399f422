from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

version: str

class RawTensor:
    def __init__(self, dtype: str, shape: Sequence[int], data: NDArray[Any]) -> None: ...

class LaneMemory: ...
class ReceivedMemory: ...

class DeviceMemory:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def device(self) -> str: ...
    @property
    def dlpack_device(self) -> tuple[int, int] | None: ...
    def export_dlpack(self) -> Any: ...
    def record_stream(self, stream: int) -> None: ...
    def read(self) -> NDArray[np.uint8]: ...

class ReceiverOptions:
    senders: int | None
    depth: int | None
    capacity: int | None
    ordered: bool
    max_dataset: int
    max_senders: int
    mode: int
    receivers: int
    take_over: bool

class DrainOptions:
    pin: bool
    cpu: int | None
    prefetch: int
    device_memory: int | None

class Receiver:
    def __init__(
        self,
        name: str,
        options: ReceiverOptions,
        device: str | None,
        drain_options: DrainOptions,
        restorer: object,
    ) -> None: ...
    def receive(self, timeout: float | None = None, *, lane: int | None = None) -> Any:
        """The next dataset, of any lane or of `lane`, in the structure that it was sent in."""
    def receive_many(
        self, n: int, timeout: float | None = None, *, at_least: int = 1
    ) -> tuple[Any, NDArray[np.int64]]:
        """Up to `n` datasets stacked along a new first axis, and an array of their lanes."""
    def fileno(self) -> int:
        """A descriptor that polls as readable when receive(timeout=0) is worth calling."""
    def size(self) -> int:
        """The datasets that wait in all lanes."""
    def clear(self) -> int:
        """Drops the datasets that wait, up to any ending, and returns how many."""
    def stop(self) -> None:
        """Makes every sender raise Stopped, and receive() too once it has given all."""
    @property
    def handle(self) -> str: ...
    @property
    def device(self) -> str | None: ...
    @property
    def closed(self) -> bool: ...
    @property
    def last_lane(self) -> int | None: ...
    @property
    def last_sequence(self) -> int | None: ...
    @property
    def last_name(self) -> str | None: ...
    def _receive_into(self, inbox: Any, timeout: float | None, lane: int | None) -> bool: ...
    def _stats(self) -> dict[str, int]: ...
    def _close(self) -> None: ...

class Sender:
    def __init__(
        self,
        channel: str,
        lane: int | None,
        timeout: float | None,
        await_restart: float | None,
        reducer: object,
    ) -> None: ...
    def send(self, value: Any, timeout: float | None = None, *, name: str | None = None) -> None:
        """Copies in one dataset: an array, or containers of arrays and plain values."""
    def finish(self, timeout: float | None = None) -> None:
        """Ends this lane's epoch. The sender may go on with the next."""
    def stop(self) -> None:
        """Makes this sender's calls, waiting or later, raise Stopped."""
    def close(self) -> None:
        """Leaves the lane. That is an abort unless it has finished."""
    def size(self) -> int:
        """The datasets in this lane that have not been received."""
    @property
    def lane(self) -> int: ...
    @property
    def closed(self) -> bool: ...
    @property
    def _finished(self) -> bool: ...
    @property
    def _copied_bytes(self) -> int: ...
    def _give(
        self, holder: list[Any], timeout: float | None, name: str | None, counted: bool
    ) -> None: ...
    def _draft(self, size: int) -> NDArray[np.uint8] | None: ...
    def _await_room(self, sizes: Sequence[int], timeout: float | None) -> None: ...
    def _abort(self, reason: bytes) -> None: ...

def decode(
    data: NDArray[np.uint8], restorer: object
) -> tuple[Literal["tensors", "end", "abnormal"], list[Any], Any, str, str]: ...
def encode(value: Any, reducer: object, name: str, aligned: bool) -> bytes: ...
def exit_after(pid: int) -> None: ...
def import_dlpack(source: Any) -> tuple[NDArray[Any], str]: ...
def list_devices() -> list[str]:
    """The names of the devices that are present, the best first."""

def pack_strings(strings: Sequence[bytes]) -> bytes: ...
def parse_size(text: str) -> int: ...
def seal(array: Any) -> bool: ...
def use_torch(
    tensor_type: type, to_dlpack: Callable[[Any], Any], from_numpy: Callable[[Any], Any]
) -> None: ...

"""`device=` and `pin_memory=`."""

import threading
from typing import Any

import torch
from torch.utils.data._utils import pin_memory

from .. import _native
from .._device_tensor import DeviceTensor
from .._errors import BadValue
from .._loading.options import Finisher
from .._receiver import Receiver
from .._values import Restorer


def check_device(device: Any) -> None:
    if device is not None and str(device).partition(":")[0] not in ("auto", "cpu", "host", "cuda"):
        raise BadValue(f'a DataLoader cannot deliver to {device!r}; use "cuda", "cuda:N" or "auto"')


def drain_device(device: Any) -> str | None:
    """ringfeed's name for a loader's device, or None if batches are to stay where they arrive."""
    name = "cpu" if device is None else str(device)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and torch.cuda.is_available():
        name = f"cuda:{torch.cuda.current_device()}"
    return None if name.startswith("cpu") else name


class _DeviceRestorer(Restorer):
    def restore_device(self, memory: _native.DeviceMemory, as_torch: bool) -> Any:
        tensor = DeviceTensor(memory)
        # Only tensors are for the device. An array has been there with them, and comes back.
        return torch.from_dlpack(tensor) if as_torch else tensor.numpy()


class TorchReceiver(Receiver):
    _restorer_class = _DeviceRestorer


def pinner(device_type: str | None) -> Finisher:
    """Copies a batch into torch's own pinned memory, the only kind that torch keeps from reuse
    during `.to(non_blocking=True)`. It runs on a thread of its own."""
    accelerator: Any = getattr(torch, "accelerator", None)
    index = accelerator.current_device_index() if accelerator else torch.cuda.current_device()
    thread = threading.local()

    def pin(batch: Any) -> Any:
        if not hasattr(thread, "ready"):
            torch.set_num_threads(1)
            (accelerator.set_device_index if accelerator else torch.cuda.set_device)(index)
            thread.ready = True
        return pin_memory.pin_memory(batch, device_type)

    return pin

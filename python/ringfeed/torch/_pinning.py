"""`pin_memory=`."""

import threading
from typing import Any

import torch
from torch.utils.data._utils import pin_memory

from .._loading.options import Finisher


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

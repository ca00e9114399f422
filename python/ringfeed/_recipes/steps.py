"""torchvision's pointwise steps, and a signature of all that their result depends on."""

import collections
import sys
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch

from .._foreign import in_torch, in_torchvision

Step = Callable[[object], object]

# For each module, the classes that work on each byte alone.
_NAMES = {
    "torchvision.transforms": "ToTensor PILToTensor ConvertImageDtype Normalize",
    "torchvision.transforms.v2": (
        "ToTensor PILToTensor ToImage ConvertImageDtype ToDtype Normalize ToPureTensor"
    ),
}
_EMPTY_IN_A_MODULE = {dict, collections.OrderedDict, set}  # Its hooks, parameters and buffers.
_ATOMS = {bool, int, str, type(None), torch.dtype}
_MOST_NUMBERS = 4

pointwise: set[type] = set()


class _NotPlain(Exception):
    """A step holds something other than a few numbers."""


def learn_classes(module: str) -> None:
    for kind in (getattr(sys.modules[module], name, None) for name in _NAMES[module].split()):
        if isinstance(kind, type) and kind.__module__.startswith("torchvision."):
            pointwise.add(kind)


def parameters_of(steps: Sequence[Step]) -> tuple[object, ...] | None:
    """The steps' attributes by value. None if a step has a hook, or anything else unknown."""
    try:
        return tuple(
            [
                (nth, name, _frozen(each))
                for nth, step in enumerate(steps)
                for name, each in vars(step).items()
                if type(each) not in _EMPTY_IN_A_MODULE or each
            ]
        )
    except _NotPlain:
        return None


def _frozen(value: object, is_inner: bool = False) -> Hashable:
    """Refuses a mean or a deviation that could vary along a row or a column."""
    if type(value) is float:
        return value.hex()
    if type(value) in _ATOMS or (isinstance(value, type) and issubclass(value, torch.Tensor)):
        return type(value), value
    if (type(value) is list or type(value) is tuple) and not is_inner:
        return type(value), *[_frozen(each, True) for each in value]
    if type(value) is dict and not is_inner:  # ToDtype's dtype for each class.
        return dict, *[(_frozen(key, True), _frozen(each, True)) for key, each in value.items()]
    if type(value) is torch.Tensor and not (value.is_cpu and not value.requires_grad):
        raise _NotPlain
    if type(value) is torch.Tensor or type(value) is np.ndarray or isinstance(value, np.number):
        shape = tuple(value.shape)
        is_by_channel = shape[1:] in ((), (1, 1)) and shape[:1] <= (_MOST_NUMBERS,)
        if is_by_channel and not (is_inner and shape):
            return value.dtype, shape, _frozen(value.flatten().tolist())
    raise _NotPlain


def settings() -> tuple[object, ...] | None:
    """torch's settings that a step depends on. None if torch's calls are watched or altered."""
    fresh = torch.empty(0)
    if (
        torch.overrides.has_torch_function((fresh,))  # As with torch.set_default_device().
        or not fresh.is_cpu
        or torch.jit.is_tracing()
        or in_torch.is_autocasting()
        or in_torchvision.has_dispatch_mode()
        or in_torchvision.has_global_hooks()
        or in_torchvision.returns_tv_tensors()
    ):
        return None
    return fresh.dtype, torch.is_grad_enabled(), torch.is_inference_mode_enabled()

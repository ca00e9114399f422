"""What decides how torchvision's transforms run. Call these only once it has been imported."""

import functools
import sys
from collections.abc import Sized

from .probes import probe

_INSTEAD = "an image's last transforms run one by one, which is slower"


@functools.cache
def _global_hooks() -> list[Sized]:
    members = vars(sys.modules["torch.nn.modules.module"])
    return [
        each for name, each in members.items() if name.startswith("_global_") and "hooks" in name
    ]


def has_global_hooks() -> bool:
    """Whether a hook is registered for all of torch's modules."""
    return any(_global_hooks())


def has_dispatch_mode() -> bool:
    return bool(sys.modules["torch"]._C._len_torch_dispatch_stack())


def returns_tv_tensors() -> bool:
    """Whether `tv_tensors.set_return_type("TVTensor")` is in force."""
    helpers = sys.modules.get("torchvision.tv_tensors._torch_function_helpers")
    return helpers is not None and bool(getattr(helpers, "_must_return_subclass", lambda: True)())


@probe("torch's hooks and modes", _INSTEAD)
def modes_are_seen() -> bool:
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    modules = torch.nn.modules.module
    for register in modules.register_module_forward_hook, modules.register_module_forward_pre_hook:
        with register(lambda *_: None):
            if not has_global_hooks():
                return False
    with TorchDispatchMode():
        if not has_dispatch_mode():
            return False
    if (tv_tensors := sys.modules.get("torchvision.tv_tensors")) is None:
        return True
    with tv_tensors.set_return_type("TVTensor"):
        return returns_tv_tensors()


@probe("torchvision's Compose", _INSTEAD)
def compose_is_a_loop() -> bool:
    """Whether each Compose only passes one input through its list `transforms`, in order."""
    for name in "torchvision.transforms", "torchvision.transforms.v2":
        if name in sys.modules:
            compose = sys.modules[name].Compose([lambda each: (each, 1)])
            compose.transforms.append(lambda each: [each, 2])
            if compose(0) != [(0, 1), 2]:
                return False
    return True


def is_under_dynamo() -> bool:
    """Whether `torch.compile` would trace the next call. `is_compiling()` is false until then."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    return bool(getattr(frames, "get_eval_frame_callback", bool)())


def kernels_of(function: object) -> dict[type, object]:
    """For each class of input, the function that one of v2's functions passes its work to."""
    helpers = sys.modules.get("torchvision.transforms.v2.functional._utils")
    kernels: dict[type, object] = getattr(helpers, "_KERNEL_REGISTRY", {}).get(function, {})
    return kernels


@probe("torchvision's kernels", _INSTEAD)
def kernels_are_seen() -> bool:
    functional = sys.modules.get("torchvision.transforms.v2.functional")
    return functional is None or bool(kernels_of(functional.normalize))

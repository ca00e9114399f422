"""What torch keeps for each thread, like no_grad and autocast. Each sample must have its own."""

import contextlib
import sys
from typing import NamedTuple

from .._foreign import in_torch


class Modes(NamedTuple):
    has_grad: bool
    is_inference: bool
    autocasts: tuple[in_torch.Autocast, ...]
    stacks: in_torch.ModeStacks


def now() -> Modes | None:
    """None if the program has not imported torch."""
    if (torch := sys.modules.get("torch")) is None:
        return None
    flags = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return Modes(*flags, in_torch.autocasts(), in_torch.mode_stacks())


def enter(
    wanted: Modes | None, present: Modes | None = None
) -> contextlib.AbstractContextManager[object]:
    """Gives this thread those modes, until the result's block ends. `present` saves a now()."""
    present = present or (wanted and now())
    if wanted is None or present is None or wanted == present:
        return _NOTHING
    torch = sys.modules["torch"]
    with contextlib.ExitStack() as undo:
        undo.callback(in_torch.set_mode_stacks, present.stacks)
        in_torch.set_mode_stacks(wanted.stacks)
        if wanted.is_inference != present.is_inference:
            undo.enter_context(torch.inference_mode(wanted.is_inference))
        undo.enter_context(torch.set_grad_enabled(wanted.has_grad))
        for autocast in set(wanted.autocasts) - set(present.autocasts):
            undo.enter_context(torch.autocast(*autocast))
        return undo.pop_all()


_NOTHING = contextlib.nullcontext()

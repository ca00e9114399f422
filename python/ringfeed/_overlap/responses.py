"""A response that is left unread keeps its connection until its sample's turn. If a pool has no
more, the call that is needed first may wait for one of those for ever."""

import io
import re
import types
from collections.abc import Sequence

from .._duck_typing import attribute

_WAITS_FOR_POOL = re.compile(r"_?(get_conn(ection)?|do_get|wait_for_\w*connection\w*)")
_INNERMOST = 4
_DATA = bytes, str, io.BytesIO, types.NoneType


def is_unread(result: object) -> bool:
    """boto3 gives the stream in a dict, and requests in an attribute."""
    if isinstance(result, _DATA):
        return False
    if type(result) is dict or type(result) is tuple:
        parts = result.values() if isinstance(result, dict) else result
        return len(result) < 64 and any(map(_is_open, parts))
    return _is_open(result) or _is_open(attribute(result, "raw"))


def _is_open(value: object) -> bool:
    if isinstance(value, _DATA) or not hasattr(type(value), "read"):
        return False
    return not (attribute(value, "closed") or attribute(value, "is_closed"))


def waits_for_pool(frames: Sequence[types.FrameType]) -> bool:
    return any(_WAITS_FOR_POOL.fullmatch(each.f_code.co_name) for each in frames[-_INNERMOST:])

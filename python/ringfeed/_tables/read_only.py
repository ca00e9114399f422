"""Items that refuse writes.

Each read of a shared container makes its item anew, so a write to that would be lost. An item's
objects are therefore of subclasses that raise, and that pass for the original classes otherwise.
"""

import collections
import copyreg
import enum
import functools
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from .. import _native
from .._errors import BadType

_OPERATORS = "setitem delitem iadd imul ior iand isub ixor"
_METHODS = (
    "append appendleft add extend extendleft insert pop popleft popitem remove discard clear "
    "update setdefault sort reverse rotate move_to_end resize difference_update "
    "intersection_update symmetric_difference_update"
)
WRITES = [*(f"__{name}__" for name in _OPERATORS.split()), *_METHODS.split()]

_BASES: tuple[type, ...] = (
    *(collections.OrderedDict, collections.defaultdict, dict, list, set, collections.deque),
    *(bytearray, types.SimpleNamespace, object),
)
_OWN_PICKLING = ("__reduce_ex__", "__reduce__", "__getnewargs__", "__getnewargs_ex__")
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, enum.Enum)
_HEAP_TYPE = 1 << 9
_ORIGINALS: dict[int, type] = {}  # By the id of a read-only class, as that equals its original.


def refuse(*_: Any, **__: Any) -> NoReturn:
    raise BadType(
        "this is shared by ringfeed.share, and so is read-only; copy the item first, with "
        "copy.deepcopy(item), or keep its container out with share(dataset, exclude=...)"
    )


class _PassesForItsBase(type):
    """For code that asks `type(x) == list`, as pycocotools does, or looks type(x) up in a dict, as
    torchvision's transforms do to find the images and boxes in a sample."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __ne__(cls, other: object) -> bool:
        return not cls == other

    def __hash__(cls) -> int:
        return hash(cls.__base__)


def guard(value: Any, memo: dict[int, Any] | None = None) -> Any:
    """`value`, which no one else has, as one that refuses writes at any depth."""
    memo = {} if memo is None else memo
    kind: Any = type(value)
    guarder = _guarder(kind)
    if guarder is None:
        return value
    if id(value) not in memo:
        memo[id(value)] = guarder(value, memo)
    return memo[id(value)]


def can_guard(kind: Any) -> bool:
    """Whether a write to such an object is refused, or cannot be made at all."""
    is_value = kind.__hash__ not in (None, object.__hash__) and not hasattr(kind, "__setitem__")
    return is_value or issubclass(kind, _CODE) or _guarder(kind) is not None


@functools.lru_cache(maxsize=1024)
def _guarder(kind: type) -> Callable[[Any, dict[int, Any]], Any] | None:
    torch = sys.modules.get("torch")
    if torch is not None and issubclass(kind, torch.Tensor):
        return _guard_tensor
    if issubclass(kind, np.ndarray | np.void):
        return _guard_array
    if issubclass(kind, tuple):
        is_made_by_tuple = kind is tuple or hasattr(kind, "_fields")
        return _guard_tuple if is_made_by_tuple else None
    if issubclass(kind, _CODE) or kind is object:
        return None
    base = _base_of(kind)
    if base is None or _notices_subclasses(kind):
        return None
    # One that says how to pickle it may have state that is not in its attributes.
    if base is object and any(
        getattr(kind, name, None) is not getattr(object, name, None) for name in _OWN_PICKLING
    ):
        return None
    is_a_librarys = kind.__module__.partition(".")[0] in ("PIL", "pandas", "scipy", "uuid", "torch")
    return None if is_a_librarys else _guard_object


def _notices_subclasses(kind: type) -> bool:
    hooked = (each for each in kind.__mro__ if "__init_subclass__" in vars(each))
    has_hook = any(each.__module__ not in ("builtins", "typing") for each in hooked)
    return has_hook or type(kind).__module__ not in ("builtins", "abc", "typing", __name__)


def _base_of(kind: type) -> Any:
    """The built-in class that lays out its objects, if that is one of those known here."""
    base = next(each for each in kind.__mro__ if each in _BASES)
    others = kind.__mro__[: kind.__mro__.index(base)]
    is_python = all(each.__flags__ & _HEAP_TYPE for each in others)
    try:
        return base if is_python and base.__new__(kind) is not None else None  # type: ignore[call-overload]
    except TypeError:
        return None


def _guard_tensor(tensor: Any, _: dict[int, Any]) -> Any:
    """torch has no read-only flag, but refuses to change one that was made in inference mode."""
    torch = sys.modules["torch"]
    with torch.inference_mode():
        if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided:
            is_usual = not (tensor.is_quantized or tensor.is_nested)
            if is_usual and not (tensor.is_conj() or tensor.is_neg()):
                return tensor.new_empty(0).set_(tensor)
        return tensor.clone()


def _guard_array(array: Any, memo: dict[int, Any]) -> Any:
    if isinstance(array, np.void):
        return _guard_array(np.array(array), memo)[()]
    memo[id(array)] = array
    if array.dtype == object:
        for index, each in np.ndenumerate(array.copy()):
            array[index] = guard(each, memo)
            memo[-id(each)] = each  # So that its id is not used again.
    if hasattr(array, "_mask"):
        array._mask = _guard_array(np.array(np.ma.getmaskarray(array)), {})
    array.flags.writeable = False
    return array


def _guard_tuple(value: tuple[Any, ...], memo: dict[int, Any]) -> Any:
    return tuple.__new__(type(value), [guard(each, memo) for each in value])


def _guard_object(value: Any, memo: dict[int, Any]) -> Any:
    kind = _ORIGINALS.get(id(type(value)), type(value))
    base = _layout_of(kind)
    twin = memo[id(value)] = base.__new__(_read_only_class(kind))
    return _fill(twin, value, kind, lambda each: guard(each, memo))


def _fill(twin: Any, value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """Without calling any method of the user's."""
    base = _layout_of(kind)
    if issubclass(base, dict):
        for key, each in base.items(value):
            base.__setitem__(twin, key, convert(each))
        if base is collections.defaultdict:
            object.__setattr__(twin, "default_factory", value.default_factory)
    elif base is collections.deque:
        base.__init__(twin, map(convert, base.__iter__(value)), value.maxlen)
    elif base in (list, set, bytearray):
        base.__init__(twin, [convert(each) for each in base.__iter__(value)])
    if kind.__dictoffset__:
        attributes = object.__getattribute__(value, "__dict__")
        if attributes is value:  # A dict whose keys are its attributes too.
            object.__setattr__(twin, "__dict__", twin)
        else:
            vars(twin).update({name: convert(each) for name, each in attributes.items()})
    for name in copyreg._slotnames(kind):  # type: ignore[attr-defined]
        if hasattr(value, name):
            object.__setattr__(twin, name, convert(getattr(value, name)))
    return twin


_layout_of = functools.lru_cache(maxsize=1024)(_base_of)


@functools.cache
def _read_only_class(kind: type) -> type:
    base = _layout_of(kind)

    def ordinary(self: Any) -> Any:
        return _fill(base.__new__(kind), self, kind, lambda each: each)

    def set_attribute(self: Any, name: str, value: Any) -> None:
        # An object may keep what it has worked out, as that can be worked out again.
        if not name.startswith("_") or getattr(self, name, None) is not None:
            refuse()
        kind.__setattr__(self, name, value)  # type: ignore[call-arg]

    members: dict[str, Any] = {name: refuse for name in WRITES if hasattr(base, name)}
    members |= {
        "__slots__": (),
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__class__": property(lambda _: kind),
        "__setattr__": set_attribute,
        "__delattr__": refuse,
        # All that is made from one is ordinary: by type(item)(...), copy or pickle.
        "__new__": lambda _, *arguments, **keywords: kind(*arguments, **keywords),
        "__reduce_ex__": lambda self, protocol: ordinary(self).__reduce_ex__(protocol),
    }
    if base is collections.defaultdict:
        members["__missing__"] = lambda self, key: guard(ordinary(self)[key])
    if kind in (set, types.SimpleNamespace):  # A subclass of these shows its name.
        members["__repr__"] = lambda self: repr(ordinary(self))
    maker = _PassesForItsBase if type(kind) is type else type(kind)
    made = maker(kind.__name__, (kind,), members)
    _ORIGINALS[id(made)] = kind
    return made


_native.use_read_only(_read_only_class(dict), _read_only_class(list))

"""Arrays, tensors and other buffers: by their contents, or by the file that they map."""

import contextlib
import ctypes
import functools
import mmap
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._foreign import in_torch, names
from . import file_systems, handles, instances
from .bytecode import MUTATORS, WHOLE, Reads
from .fingerprint import Place
from .walk import Scope, Walk, join

if TYPE_CHECKING:
    from torch import Tensor

_Array = NDArray[np.generic]
_MOST_WATCHED = 65536  # Bytes.
_MOST_OBJECTS = 256
_MOST_READ_FROM_A_FILE = 256 << 20
_BYTES_PER_COST = 8  # Hashing this many bytes costs the watch one unit.


def small_array(value: _Array) -> bytes | None:
    """A quick digest, as a list may hold a million arrays. None if array() must do the work."""
    owner = value if value.base is None else value.base
    if type(owner) is not np.ndarray or owner.base is not None or value.dtype.kind not in "biufc":
        return None
    if value.nbytes > _MOST_WATCHED:
        return None
    return b"%b %r %b" % (value.dtype.str.encode(), value.shape, value.tobytes())


def small_tensor(value: "Tensor") -> bytes | None:
    try:
        is_plain = value.is_cpu and value.is_contiguous() and not value.is_shared()
        if not is_plain or value.nbytes > _MOST_WATCHED or value.is_quantized or vars(value):
            return None
        if value.is_conj() or value.is_neg():
            return None
        contents = ctypes.string_at(value.data_ptr(), value.nbytes)
        return b"%r %r %b" % (value.dtype, tuple(value.shape), contents)
    except RuntimeError:  # The tensor is sparse or nested.
        return None


def array(walk: Walk, value: _Array, place: Place, reads: Reads) -> bytes:
    if type(value) not in (np.ndarray, np.memmap):
        return instances.instance(walk, value, place, WHOLE)
    layout = repr((value.dtype, value.shape)).encode()
    walk.note_mutation(place, reads)
    if value.dtype.hasobject and (Scope.NO_BULK in walk.scope and value.size > _MOST_OBJECTS):
        return walk.note(place, layout)
    if value.dtype.hasobject:
        walk.cannot_watch()
        return join(layout, walk.visit((value.tolist(),), place))
    owner: object = value
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj

    def contents() -> object:
        return np.ascontiguousarray(value).reshape(-1).view(np.uint8)

    if isinstance(owner, mmap.mmap) and (mapped := _mapped(walk, value, owner, place, contents)):
        return join(layout, repr(value.strides).encode(), mapped)
    is_shared = owner is not None and (not hasattr(owner, "is_shared") or owner.is_shared())
    if is_shared and _is_in_shared_map(walk, value):
        _note_shared(walk, place, value.nbytes, contents)
    return _contents(walk, place, layout, value.nbytes, contents, is_shared)


def buffer(walk: Walk, value: Any, place: Place, reads: Reads) -> bytes:
    """A bytearray, a memory map and the like."""
    if type(value) is bytearray or hasattr(value, "typecode"):  # A view would block a resize.
        walk.note_mutation(place, reads)
        layout = getattr(value, "typecode", "").encode()
        return _contents(walk, place, layout, memoryview(value).nbytes, lambda: value, False)
    if isinstance(value, mmap.mmap):
        mapped = _mapped(walk, np.frombuffer(value, np.uint8), value, place, lambda: value)
        walk.found.handles.add(place)
        if mapped:
            return mapped
    with memoryview(value) as view:
        layout = repr((view.format, view.shape)).encode()
        size, is_dense = view.nbytes, view.contiguous
        if view.c_contiguous and size and _is_in_shared_map(walk, np.frombuffer(view, np.uint8)):
            _note_shared(walk, place, size, lambda: value)
    return _contents(walk, place, layout, size, lambda: value if is_dense else bytes(value), True)


def scalar(walk: Walk, value: np.generic, place: Place, _: Reads) -> bytes:
    return walk.note(place, join(value.dtype.str.encode(), value.tobytes()))


def tensor(walk: Walk, value: "Tensor", place: Place, reads: Reads) -> bytes:
    is_strided = "strided" in str(value.layout)
    if not is_strided or value.is_quantized or value.is_nested:
        return instances.instance(walk, value, place, WHOLE)
    walk.note_mutation(place, {path for path in reads if path and path[0] not in MUTATORS})
    walk.found.code.names.add(f"torch:{type(value).__name__}")
    own = vars(value)
    if walk.is_of_result:  # MONAI's history of a sample has the id() of each transform.
        own = {name: each for name, each in own.items() if name != names.MONAI_HISTORY}
    members = walk.visit(own, place) if own else b""
    layout = repr((type(value).__name__, value.dtype, value.shape, value.device)).encode()
    size = value.numel() * value.element_size()

    def contents() -> object:
        # numpy() would forbid resizing the tensor ever after.
        dense = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
        memory = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
        vars(memory)["owner"] = dense
        return memory if dense.nbytes else b""

    if size > _MOST_WATCHED or not value.is_cpu:
        size = max(size, _MOST_WATCHED + 1)
        if not value.is_inference() and Scope.WORKER_STATE not in walk.scope:
            walk.poll(functools.partial(in_torch.write_count, value), 50)
    if value.is_shared():
        _note_shared(walk, place, size, contents)
    return join(members, _contents(walk, place, layout, size, contents, value.is_shared(), 6000))


def _is_in_shared_map(walk: Walk, value: _Array) -> bool:
    if Scope.WORKER_STATE in walk.scope or walk.is_of_result:  # No one asks, and the maps are slow.
        return False
    address = value.__array_interface__["data"][0]
    return any(each.start <= address < each.end for each in walk.writable_shared_maps)


def _note_shared(walk: Walk, place: Place, size: int, contents: Callable[[], object]) -> None:
    digest = None if size > _MOST_WATCHED else lambda: _native.hash_of(contents())
    walk.found.shared_memory.append((place, digest))


def _contents(
    walk: Walk,
    place: Place,
    layout: bytes,
    size: int,
    contents: Callable[[], object],
    is_shared: bool,
    cost: int = 600,
) -> bytes:
    walk.found.watch.reaches_outside |= is_shared
    is_left_out = Scope.NO_BULK in walk.scope and size > _MOST_WATCHED
    if is_left_out or walk.is_skipping or (is_shared and Scope.WORKER_STATE in walk.scope):
        return walk.note(place, layout)

    def digest() -> bytes:
        return _native.hash_of(contents())

    if size > _MOST_WATCHED:
        walk.cannot_watch()
        return walk.note(place, layout + digest())
    return walk.note(place, layout + walk.poll(digest, cost + size // _BYTES_PER_COST))


def _mapped(
    walk: Walk, value: _Array, whole: mmap.mmap, place: Place, contents: Callable[[], object]
) -> bytes | None:
    """The digest of a mapped array by its file. None if the file may not show its contents."""
    address = value.__array_interface__["data"][0]
    mapping = next(each for each in walk.mappings if each.start <= address < each.end)
    if not os.path.isfile(mapping.path):
        return None
    with memoryview(whole) as view:
        is_writable = not view.readonly
    # A write to a map need not change the file's times.
    if is_writable and value.nbytes <= _MOST_READ_FROM_A_FILE:
        return None
    if Scope.NO_BULK not in walk.scope:  # So that another map's next write moves the file's times.
        with contextlib.suppress(OSError), open(mapping.path, "rb", 0) as file:
            _native.clean_pages(file.fileno())
    offset = mapping.offset + address - mapping.start
    digest = join(b"%d %d" % (offset, value.nbytes), handles.file_at(walk, mapping.path, place))
    status = os.stat(mapping.path)
    if is_writable or status.st_ino != mapping.inode:
        return join(digest, walk.opaque(whole, place))
    # To read past the end of a file that has shrunk would be a bus error.
    if file_systems.may_change_unseen(status) and status.st_size >= mapping.offset + len(whole):
        return join(digest, _contents(walk, place, b"", value.nbytes, contents, True))
    return digest

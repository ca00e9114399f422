"""Things that are opened or filled on first use: files, locks, connections and memos."""

import functools
import gc
import io
import os
import time
from typing import TYPE_CHECKING, Any

from .. import _native
from . import libraries
from .bytecode import WRITE, Reads
from .fingerprint import Place
from .generators import Generator, is_generator
from .walk import Scope, Walk, join

if TYPE_CHECKING:
    import sqlite3
    import threading

    from .._foreign.in_cpython import LruCache

_MOST_WALKED = 4  # A memo this small holds settings or handles, which may be changed in place.
_MOST_FILLS = 4096  # A memo larger than this has an entry, and so files, for each sample.
_COST_OF_A_STAT = 2000
_TICK = 0.011  # Seconds, of the coarsest clock that Linux stamps files with.

BY_TYPE = {
    "threading": "Condition Semaphore Barrier Thread",
    "multiprocessing": "SemLock Condition Barrier ThreadPool",
    "concurrent": "Executor",
    "asyncio": "AbstractEventLoop",
    "logging": "Logger LoggerAdapter Handler",
    "loguru": "Logger",
    "tqdm": "tqdm",
    "ssl": "SSLContext",
}
"""By package, the classes whose state changes no value."""


def by_type(walk: Walk, value: object, place: Place, _: Reads) -> bytes:
    return walk.handle(place, type(value).__name__.encode())


def lock(walk: Walk, value: "threading.Lock", place: Place, reads: Reads) -> bytes:
    if not walk.in_library:
        walk.found.locks.append((place, value))
    return by_type(walk, value, place, reads)


def file_at(
    walk: Walk,
    path: str | bytes,
    place: Place,
    opened_as: str | None = None,
    is_writable: bool = True,
) -> bytes:
    """`opened_as` is a path that leads to the open file even if `path` has been replaced."""
    name = os.fsencode(path)
    if Scope.WORKER_STATE in walk.scope:  # There, only what a worker could change counts.
        walk.found.watch.reaches_outside |= is_writable
        return walk.handle(place, name)
    walk.found.watch.reaches_outside = True
    walk.found.files.add(name)
    get = functools.partial(_native.stamp_of, os.fsencode(opened_as or path))
    if get() == _native.TOO_FRESH:
        time.sleep(_TICK)
    stamp = walk.poll(get, _COST_OF_A_STAT)
    if stamp == _native.TOO_FRESH:
        walk.watch(bool, True)  # Never true, so the next call walks again.
        return walk.opaque(object(), place)
    return walk.handle(place, join(name, b"%d" % stamp))


def file_of(walk: Walk, handle: object, path: str, place: Place) -> bytes:
    """For a handle that tells only the path by which it was opened."""
    digest = file_at(walk, path, place)
    is_replaced = os.fsencode(os.path.realpath(path)) in walk.removed_files
    return join(digest, walk.opaque(handle, place)) if is_replaced else digest


def file(walk: Walk, value: io.IOBase, place: Place, reads: Reads) -> bytes:
    if isinstance(value, io.BytesIO | io.StringIO):
        walk.cannot_watch()
        digest = walk.visit(value.getvalue(), place)
    elif value.closed or not value.readable():
        return by_type(walk, value, place, reads)
    else:
        link = f"/proc/self/fd/{value.fileno()}"
        if not os.path.isfile(link):
            return walk.opaque(value, place)
        opened = file_at(walk, os.readlink(link), place, link, value.writable())
        digest = join(type(value).__name__.encode(), opened)
    called = {path[0] for path in reads if path}
    if called & {"read", "readline", "readinto", "readlines"} and "seek" not in called:
        walk.found.cursors.append(place)
    return digest


def hdf5(walk: Walk, value: Any, place: Place, reads: Reads) -> bytes:
    if not value:
        return by_type(walk, value, place, reads)
    if value.file.driver == "core" or not os.path.isfile(value.file.filename):
        return walk.opaque(value, place)
    unseen = (*place, "writes")  # HDF5 keeps writes in its own cache for a while.
    if value.file.mode != "r" and walk.scope is Scope.FULL and not walk.is_ignored(unseen):
        walk.found.cursors.append(unseen)
    return join(walk.visit(value.name, place), file_of(walk, value, value.file.filename, place))


def lmdb(walk: Walk, value: Any, place: Place, _: Reads) -> bytes:
    if os.path.isdir(path := value.path()):
        path = os.path.join(path, "data.mdb")
    return file_of(walk, value, path, place)


def sqlite(walk: Walk, value: "sqlite3.Connection", place: Place, _: Reads) -> bytes:
    connection = getattr(value, "connection", value)  # The value may be a cursor.
    paths = [row[2] for row in connection.execute("PRAGMA database_list")]
    changes = walk.poll(functools.partial(getattr, connection, "total_changes"), 50)
    files = [each + end for each in paths if each for end in ("", "-wal")]
    digests = [file_of(walk, connection, each, place) for each in files]
    if changes or not all(paths):
        digests += [walk.opaque(connection, place), walk.visit(changes, place)]
    return join(*digests)


def opencv_algorithm(walk: Walk, value: object, place: Place, _: Reads) -> bytes:
    """Its state is native, but each parameter has a getter, such as CLAHE's getClipLimit()."""
    digests = [walk.opaque(value, place)]
    for name in dir(type(value)) if Scope.WORKER_STATE not in walk.scope else ():
        get = getattr(value, name) if name.startswith("get") else None
        is_getter = get is not None and str(get.__doc__).startswith(f"{name}() ->")
        if get and is_getter and isinstance(get(), int | float | tuple):
            digests.append(walk.visit((walk.poll(get, 20),), (*place, name)))
    return join(*digests)


def event(walk: Walk, value: "threading.Event", place: Place, _: Reads) -> bytes:
    walk.found.watch.reaches_outside = True
    walk.found.shared_memory.append((place, lambda: b"%d" % value.is_set()))
    if Scope.WORKER_STATE in walk.scope:
        return b""
    return walk.visit(walk.poll(value.is_set, 2000), place)


def synchronized(walk: Walk, value: Any, place: Place, reads: Reads) -> bytes:
    """A multiprocessing.Value or Array."""
    if any(WRITE in path for path in reads) and not walk.in_library:
        walk.found.code.writes.add(place)
    return walk.visit(value.get_obj(), place)


def proxy(walk: Walk, value: Any, place: Place, _: Reads) -> bytes:
    """What a multiprocessing.Manager holds."""
    walk.found.watch.reaches_outside = True
    walk.found.shared_memory.append((place, None))
    if walk.scope is not Scope.FULL:
        return b""
    walk.cannot_watch()
    contents = value._getvalue()
    if not hasattr(value, "__len__") or len(value) <= 64:  # Each check is a round trip.
        walk.watch(value._getvalue, contents, cost=1)
    return walk.visit((contents,), place)


def lru_cache(walk: Walk, value: "LruCache", place: Place, _: Reads) -> bytes:
    def fills(most: int) -> int:
        info = value.cache_info()
        return info.misses if info.currsize <= most else -1

    inner = (*place, "cache")
    walk.found.memos.append(lambda: fills(_MOST_FILLS))
    walk.found.refilled.add(inner)
    entries = _entries_of(value) if walk.poll(lambda: fills(_MOST_WALKED), 400) >= 0 else []
    if fills(_MOST_WALKED) < 0 and libraries.is_users(str(value.__module__)):
        walk.found.large_memos.append((place, functools.partial(_entries_of, value)))
    if entries:
        walk.found.lazy.append((inner, value.__wrapped__))
    digests = [walk.visit(each, (*inner, str(nth))) for nth, each in enumerate(entries)]
    return join(walk.visit(value.__wrapped__, place), *digests)


def _entries_of(memo: "LruCache") -> list[object]:
    """The keys and results of an lru_cache, which only the garbage collector can show."""
    entries = []
    for each in gc.get_referents(memo):
        if each is memo.__wrapped__ or each is vars(memo) or isinstance(each, type):
            continue
        if type(each) is dict and memo.cache_info().maxsize is None:
            entries += [part for entry in each.items() for part in entry]
        elif type(each) is not object and not _is_index(each):
            entries.append(each)
    return entries


def _is_index(value: object) -> bool:
    return type(value) is dict and all("lru_list" in type(each).__name__ for each in value.values())


def thread_local(walk: Walk, value: object, place: Place, _: Reads) -> bytes:
    """Each thread sees different contents, so the contents cannot go into a digest."""
    walk.found.memos.append(lambda: [id(each) for each in vars(value).values()])

    def own_generators() -> list[tuple[Place, Generator]]:
        members = vars(value).items()
        return [((*place, name), each) for name, each in members if is_generator(type(each))]

    walk.found.generators += walk.poll(own_generators, 500)
    return walk.opaque(value, place)

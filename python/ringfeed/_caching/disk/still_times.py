"""Files that can change while their times, and so their stamps, stay the same.

A write through a memory map moves no time while the page is dirty, so a file's pages are cleaned
before it is read. In tmpfs no page is ever clean. And in an image or an archive, the times are
whatever its maker chose. Such files count by their contents too.
"""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator

from ... import _native
from ..._fingerprint.file_systems import IN_MEMORY, kind_of_device
from ..value_table import ValueTable

_IMAGES = b"squashfs", b"erofs", b"iso9660", b"udf", b"cramfs", b"romfs"
_SERVERS = b"lustre", b"nfs", b"nfs4"  # Their ctimes are real, though they may be whole seconds.
_PIECE = 1 << 20  # A larger file is read once in a job.


def needs_contents(path: bytes) -> bool:
    """A ctime of whole seconds gives an image away under an overlay or FUSE, or in any format."""
    try:
        status = os.stat(path)
    except OSError:
        return False
    system = kind_of_device(status.st_dev)
    is_image = system in _IMAGES or (status.st_ctime_ns % 10**9 == 0 and system not in _SERVERS)
    if stat.S_ISREG(status.st_mode):
        return is_image or system in IN_MEMORY
    return is_image and path.endswith(b"/")  # A folder that a call has listed.


def contents_of(path: bytes, marks: ValueTable | None = None) -> bytes:
    """A digest. `marks` is the job's table, which remembers those of large files."""
    stamp = _native.stamp_of(path)
    key = b"#contents %d %b" % (stamp, _native.hash_of(path))  # Two images may have one stamp.
    if marks is not None and isinstance(known := marks.read_mark(key), bytes):
        return known
    try:
        if path.endswith(b"/"):
            return _native.hash_of(b"/".join(sorted(os.listdir(path))))
        with _opened(path) as file:
            starts = range(0, os.fstat(file).st_size, _PIECE)
            pieces = [_native.hash_of(os.pread(file, _PIECE, each)) for each in starts]
    except OSError:
        return os.urandom(16)
    digest = _native.hash_of(b"".join(pieces))
    if marks is not None and len(pieces) > 1 and stamp > _native.TOO_FRESH:
        marks.mark(key, digest)
    return digest


def settle(paths: Iterable[bytes]) -> list[bytes]:
    """For files that are open or mapped already. Gives the digests of those that need any."""
    digests = []
    for path in sorted(paths):
        if needs_contents(path):
            digests.append(contents_of(path))
        elif os.path.isfile(path):
            with contextlib.suppress(OSError), _opened(path) as file:
                _native.clean_pages(file)
    return digests


@contextlib.contextmanager
def _opened(path: bytes) -> Iterator[int]:
    """Borrows any descriptor that the process has: closing another would release SQLite's locks."""
    status = os.stat(path)
    descriptors = map(int, os.listdir("/proc/self/fd"))
    borrowed = next((each for each in descriptors if _can_read(each, status)), None)
    file = os.open(path, os.O_RDONLY) if borrowed is None else borrowed
    try:
        yield file
    finally:
        if borrowed is None:
            os.close(file)


def _can_read(descriptor: int, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), status) and not os.pread(descriptor, 0, 0)
    except OSError:
        return False

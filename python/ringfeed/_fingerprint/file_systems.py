"""Which kind of file system a file is on."""

import functools
import os
import stat

IN_MEMORY = b"tmpfs", b"ramfs", b"hugetlbfs", b"devtmpfs"


@functools.cache
def kind_of_device(device: int) -> bytes:
    number = b"%d:%d" % (os.major(device), os.minor(device))
    with open("/proc/self/mountinfo", "rb") as lines:
        rows = (line.split() for line in lines)
        return next((row[row.index(b"-") + 1] for row in rows if row[2] == number), b"")


def may_change_unseen(status: os.stat_result) -> bool:
    """In memory, a write through a map need never move a file's times."""
    is_writable = status.st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)
    return bool(is_writable) and kind_of_device(status.st_dev) in IN_MEMORY

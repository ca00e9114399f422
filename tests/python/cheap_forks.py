"""The tests start thousands of workers, each a fork of a process that has imported torch."""

import ctypes
import os
import re
import resource
import sys
import types
from pathlib import Path

_MADV_COLLAPSE = 25  # Since Linux 6.1. Where the call fails, the tests only take longer.
_HUGE_PAGE = 2 << 20
_FORKS_BETWEEN_MERGES = 20  # A write after a fork splits a huge page again.
_PRIVATE_MAPPING = re.compile(
    r"^(\w+)-(\w+) rw-p \S+ \S+ 0 +(?:\[heap\])?\n(?:.+\n)+?Rss: +(\d+) kB", re.MULTILINE
)


class Heap:
    """Keeps the imports' memory in huge pages, as a fork and an exit pay for each page."""

    def __init__(self):
        self._madvise = ctypes.CDLL(None).madvise
        self._madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
        self._pages = list(_huge_pages_in_use())
        self._forks = 0
        os.register_at_fork(after_in_parent=self._count_fork)

    def merge_if_due(self):
        if self._forks >= _FORKS_BETWEEN_MERGES:
            self._forks = 0
            for page in self._pages:
                self._madvise(page, _HUGE_PAGE, _MADV_COLLAPSE)

    def _count_fork(self):
        self._forks += 1


def _huge_pages_in_use():
    for low, high, kib in _PRIVATE_MAPPING.findall(Path("/proc/self/smaps").read_text()):
        start, end = int(low, 16), int(high, 16)
        if 1024 * int(kib) > (end - start) / 2:  # Not a thread's stack, nor ASan's shadow.
            yield from range(start + -start % _HUGE_PAGE, end - _HUGE_PAGE + 1, _HUGE_PAGE)


def faulted_bytes():
    """An estimate of a forked worker's own memory. For the true figure the kernel visits each page
    that the worker has inherited, which takes as long as the fork."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt * resource.getpagesize()


def seed_without_stack_traces():
    """torch.manual_seed formats the stack for each kind of device, to show if seeding that fails.

    Under pytest's deep stack, that is a third of what a short-lived worker does.
    """
    for name in ("torch.cuda", "torch.xpu", "torch.mtia"):
        if traceback := getattr(sys.modules.get(name), "traceback", None):
            sys.modules[name].traceback = types.SimpleNamespace(
                **vars(traceback) | {"format_stack": list}
            )

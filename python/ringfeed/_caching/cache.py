"""One cache in one process. A hit is what the call would have given."""

import contextlib
import functools
import multiprocessing
import os
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable
from multiprocessing import reduction, util
from typing import Any, NamedTuple, TypeVar

from .. import _passes
from .._errors import Error
from .._fingerprint import Fingerprint, Place, Reads
from .._fingerprint.effects import CallTrace, DrawDetector, Files
from .._foreign import in_multiprocessing
from .._native import FileTrace, Table, stamp_of
from .._recipes.packing import pack, unpack
from .._tables import storing
from .._tables.storing import MISSING
from . import errors, table_slot
from .checker import Checker
from .disk.tier import DiskTier
from .keys import Key, KeyReducer
from .table_finder import Options, TableFinder
from .table_slot import CallSite, TableInfo, TableSlot
from .value_table import ValueTable, are_equal

_Value = TypeVar("_Value")

# To catch what no fingerprint can see, some hits are made again and compared: the job's first few,
# the first in each process, and then one at intervals.
_FIRST_HITS = 5
_BETWEEN_COMPARISONS = 4096
# A cache fails if impure calls >= max(_FEWEST_TO_JUDGE, _NEARLY_ALL * calls).
_FEWEST_TO_JUDGE = 16
_NEARLY_ALL = 0.9


def _yes() -> bool:
    return True


class Inputs(NamedTuple):
    """What a value was made from."""

    fingerprint: Fingerprint
    files: Files
    seconds: float = 0  # To make one sample. Only a cache on disk times its calls.


class Cache:
    """`lock` is held while the fingerprint or the table changes. A hit does not take the lock."""

    source: object
    """The function or dataset. The wrapper sets this."""

    def __init__(
        self,
        options: Options,
        reads: Reads,
        site: CallSite | None = None,
        slot: TableSlot | None = None,
    ) -> None:
        self.options, self.version = options, options.version
        self.keys = KeyReducer()
        self.lock = threading.RLock()
        self._reads = reads
        self._finder = TableFinder(options, slot or TableSlot())
        self._site = site
        self._disk = DiskTier(options) if options.folder else None
        self._checker = Checker(reads, options.ignored)
        # What the values belong to. The checker's latest differs only by handles opened since.
        self._fingerprint = Fingerprint()
        self._values: ValueTable | None = None
        self._sent: tuple[bytes, ValueTable] | None = None  # Kept open for a queue's receiver.
        self._detector = DrawDetector(self._fingerprint, options.ignored)
        # Files that one call read for all later calls. If None, they are unknown: nothing is kept.
        self._common_files: Files | None = {}
        self._failure: errors.RepeatedError | None = None
        self._pid = 0
        self._calls = self._impure_calls = self._uncounted_misses = 0
        self._hits_to_comparison = 0
        self._walks_after_call = True
        if site is not None:
            table_slot.by_site().setdefault(site, self._finder.slot)
        _caches.add(self)
        _passes.has_caches = True
        FileTrace().finish()  # Hooks the libraries, which each epoch's workers would do otherwise.

    def get(
        self,
        key: Key,
        make: Callable[[], _Value],
        arguments: Iterable[object],
        key_again: Callable[[], Key] | None = None,
    ) -> _Value:
        """`key_again` shows whether the call has changed its arguments."""
        if not self.prepare(key):
            return self.bypass(make)
        value: _Value = self.find(key)
        if value is MISSING:
            start = time.perf_counter()
            is_as_given = _yes if key_again is None else lambda: key_again() == key
            value, inputs = self.make(make, arguments, is_as_given=is_as_given)
            if inputs is not None and "arguments" not in self.options.ignored and not is_as_given():
                inputs, self._impure_calls = None, self._impure_calls + 1
                self._fail_if_mostly_impure([("arguments",)])
            self.keep(key, value, inputs)
            if self._disk is not None and inputs is not None and self._disk.is_full():
                self._disk.payoff.note_wasted_miss(time.perf_counter() - start, inputs.seconds)
        elif self.is_comparison_due():
            return self.compare(key, value, make, arguments)
        return value

    def prepare(self, key: Key) -> bool:
        """Whether the cache may be used for this call."""
        disk = self._disk
        if disk is not None and not disk.payoff.is_using_hits:
            return False
        if self._failure is not None or not self._checker.holds_for(key):
            with self.lock:
                is_checked = self._check(key)
            if self._failure is not None:
                self._failure.raise_again()
            if self._failure is not None or not is_checked:
                return False
        values = self._values
        if values is None or values.is_retired():
            with self.lock:
                values = self._values = self._find_table()
        if disk is None or values is None:
            return True
        if not disk.is_current(values):
            with self.lock:
                if values is self._values:
                    disk.open(values, self._finder.slot)
        if disk.failure:
            self.fail(disk.failure)
        return disk.payoff.is_using_hits and not disk.failure

    def find(self, key: Key) -> Any:
        self._calls += 1
        values, disk = self._values, self._disk
        if values is None:
            return MISSING
        value = MISSING if disk is None else disk.find(key)
        if value is MISSING:
            value = values.find(key)
        elif disk is not None and self._hits_to_comparison != 0:
            disk.note_served()
        if value is not MISSING:
            values.table.count(True)
            self._hits_to_comparison -= 1
        return unpack(value)

    def bypass(self, make: Callable[[], _Value], samples: int = 1) -> _Value:
        """Makes a value that is neither looked for nor kept."""
        with self.lock:
            self._count_miss()
        if (disk := self._disk) is not None:
            if not disk.payoff.is_using_hits:
                make = functools.partial(disk.call_unused, make, samples)
            if disk.payoff.is_paused:
                self._checker.needs_walk |= self._walks_after_call
                return make()
            make = disk.watched(self._checker.latest, make, (), samples, False) or make
        start, generators = time.monotonic(), self._detector.state_mark()
        try:
            value = make()
        finally:
            self._checker.add_credit(time.monotonic() - start)
            self._checker.needs_walk |= self._walks_after_call
        if self._failure is None and (draws := self._detector.draws_since(generators)):
            self._calls, self._impure_calls = self._calls + 1, self._impure_calls + 1
            self._fail_if_mostly_impure(draws)
        return value

    def make(
        self,
        make: Callable[[], _Value],
        arguments: Iterable[object],
        samples: int = 1,
        is_as_given: Callable[[], bool] = _yes,
        is_miss: bool = True,
    ) -> tuple[_Value, Inputs | None]:
        """Makes a value and watches the call. With no Inputs, the value must not be kept.
        `is_as_given` tells whether the arguments are unchanged, so that a repeat is safe."""
        disk, latest = self._disk, self._checker.latest
        first = None if disk is None else disk.watched(latest, make, arguments, samples, is_miss)
        if disk is None or first is None:
            return self._make(make, arguments, samples)[:2]
        value, inputs, is_pure = self._make(first, arguments, samples)
        again = None
        if is_pure and (first.is_suspect or (first.has_imported and not inputs)) and is_as_given():
            again = disk.watched(self._checker.latest, make, arguments, samples, is_miss)
        if again is not None:
            value, inputs, _ = self._make(again, arguments, 0)
        with self.lock:
            disk.learn(first, again)
        if disk.failure:
            self.fail(disk.failure)
        if (again or first).has_had_a_fault:
            return value, None
        return value, inputs and inputs._replace(seconds=(again or first).seconds / first.samples)

    def _make(
        self, make: Callable[[], _Value], arguments: Iterable[object], samples: int
    ) -> tuple[_Value, Inputs | None, bool]:
        """Also tells whether the call was pure: whether it drew nothing and changed nothing."""
        fingerprint, call = self._fingerprint, CallTrace(self._detector, arguments)
        try:
            value = make()
        finally:
            call.finish()
        with self.lock:
            changed = self._changes_by(call)
        if changed or call.draws:
            self._impure_calls += samples
            self._fail_if_mostly_impure(call.draws + changed)
            return value, None, False
        return value, None if call.files is None else Inputs(fingerprint, call.files), True

    def keep(self, key: Key, value: object, inputs: Inputs | None) -> None:
        with self.lock:
            # Another thread may have seen a change meanwhile.
            fingerprint, common_files = self._fingerprint, self._common_files
            if inputs and inputs.fingerprint is fingerprint and common_files is not None:
                values = self._values = self._values or self._finder.open(fingerprint)
                disk, is_confirmed = self._disk, self._checker.latest.watch.is_whole
                is_on_disk = disk is not None and (
                    disk.is_full()
                    or disk.keep(
                        key, pack(value), inputs.files, common_files, inputs.seconds, is_confirmed
                    )
                )
                if not is_on_disk and not values.would_refuse() and values.depend_on(common_files):
                    values.offer(key, pack(value), inputs.files, is_confirmed)
            self._count_miss()

    def is_comparison_due(self) -> bool:
        return self._hits_to_comparison < 0

    def compare(
        self, key: Key, cached: object, make: Callable[[], _Value], arguments: Iterable[object] = ()
    ) -> _Value:
        """Makes a hit's value again, and returns the fresh value. A difference is an error."""
        values = self._values
        if values is not None and values.table.stats()["hits"] >= _FIRST_HITS:
            self._hits_to_comparison = _BETWEEN_COMPARISONS  # Other hits come while this is made.
        fresh, inputs = self.make(make, arguments, is_miss=False)
        if inputs is not None and values is not None and values is self._values:
            if are_equal(cached, fresh) is False:
                self._fail_if_still_a_hit(key, values)
            self._finder.slot.compared_in = os.getpid()
        if values is not None and values.table.stats()["hits"] < _FIRST_HITS:
            self._hits_to_comparison = 0
        elif self._disk is None:
            self._hits_to_comparison = _BETWEEN_COMPARISONS
        elif inputs is None:
            self._hits_to_comparison = 0
        else:
            gap = self._disk.hits_until_comparison(inputs.seconds, _BETWEEN_COMPARISONS)
            self._hits_to_comparison = gap
        return fresh

    def fail(self, text: str) -> None:
        """Raises now, and in every later call until the source changes."""
        self._failure, self._checker.needs_walk = errors.RepeatedError(text), False
        self._failure.raise_again()

    def stats(self) -> dict[str, int]:
        self._enter_process()
        stats = self._finder.stats()
        stats["misses"] += self._uncounted_misses
        current = self._disk and self._finder.current()
        if self._disk and current and (on_disk := self._disk.stats(current[1])):
            stats |= {
                name: each + stats[name] * (name != "capacity") for name, each in on_disk.items()
            }
        return stats

    def remarks(self) -> list[str]:
        """What a loader's report is to say of this cache."""
        current = self._disk and self._finder.current()
        return self._disk.remarks(current[1]) if self._disk and current else []

    def has_marked(self) -> bool:
        """Whether the source leads to a function that `overlap` has marked."""
        return self._checker.latest.has_marked

    def is_full(self) -> bool:
        current = self._finder.current()
        return current is not None and current[1].is_full()

    def clear(self) -> None:
        self._failure = None
        if self._disk is not None:
            with self.lock:
                self._enter_process()
                self._walk()
                current = self._finder.current()
                self._disk.clear(current and current[1])
        if self.options.name and self.prepare(b"") and self._values is not None:
            self._values.retire()
        self._finder.clear()
        self._values = self._sent = None

    def check_for_children(self) -> bool:
        """Checks the fingerprint. Returns whether children forked now may skip their own check."""
        with self.lock:
            self._check(b"")
        return not self._checker.latest.watch.reaches_outside

    def trust_parent(self) -> None:
        self._enter_process()
        self._checker.pass_number = _passes.number

    def before_fork(self) -> None:
        """Children agree on an unknown object only if the parent's fingerprint has pinned that
        object. And they could not free a table that the parent held open."""
        latest = self._checker.latest
        if not latest.digest or not latest.is_unchanged() or self._has_unconfirmed():
            self._walk()
        if self._disk is not None:
            self._disk.before_fork()
        self._close_table()

    def at_exit(self) -> None:
        """Confirms this process's last values, if another process may want them."""
        is_of_use = self.options.name or self._disk or multiprocessing.parent_process()
        if is_of_use and self._has_unconfirmed():
            self._walk()

    def _fail_if_still_a_hit(self, key: Key, values: ValueTable) -> None:
        """A change since the last check would explain a difference."""
        with self.lock:
            self._walk()
            if values.are_common_files_changed():
                values.retire()
            if values is not self._values or values.is_retired():
                return
            if (disk := self._disk) is not None:
                disk.open(values, self._finder.slot)
                if disk.find(key) is not MISSING:
                    disk.distrust()
                    return self.fail(disk.failure) if disk.failure else None
            if values.find(key) is not MISSING:
                self.fail(errors.DIFFERS)

    def _check(self, key: Key) -> bool:
        """Brings the fingerprint up to date. Returns False if a walk cannot be afforded now."""
        checker = self._checker
        self._enter_process()
        if checker.pass_number != _passes.number:
            if not checker.holds_in_new_pass():
                self._walk()
            if self._common_files or (self._values and self._values.has_common_files()):
                self._close_table()  # Opening the table again checks those files.
        elif checker.can_afford_walk():
            self._walk(is_charged=True)
        else:
            checker.is_first_use(key)
            return False
        checker.begin_pass(key)
        return True

    def _walk(self, is_charged: bool = False) -> None:
        """Takes the fingerprint again, between calls."""
        found = self._checker.walk(self.source, is_charged)
        if found.digest != self._checker.latest.digest:
            self._start_afresh(found)
            if not self._checker.needs_walk:  # Otherwise the cached calls may have made the change.
                self._failure, self._calls, self._impure_calls = None, 0, 0
        self._accept(found)

    def _start_afresh(self, found: Fingerprint) -> None:
        values = self._values
        self._checker.invalidate()
        # Values made since the last walk may have been made after the change.
        if values is not None and values.unconfirmed and not values.path:
            values.retire()
        if values is not None and self._disk is not None and self._disk.has_unconfirmed():
            values.retire()
        if self._fingerprint.digest:
            self._hits_to_comparison = 0
        # An lru_cache may still hold what it read. A handle's own stamp is in the new fingerprint.
        files = (self._common_files or {}).items()
        self._common_files = {path: stamp for path, stamp in files if stamp_of(path) == stamp}
        self._values = self._sent = None
        self._adopt(found)
        self._walks_after_call = True

    def _adopt(self, found: Fingerprint) -> None:
        if self._disk is not None:
            by_type = functools.partial(self._checker.walk_by_type, self.source, found)
            self._disk.adopt(found, by_type, self.source, self)
        self._fingerprint = found

    def _accept(self, found: Fingerprint) -> None:
        if self._values is not None:
            self._values.confirm()
        if self._disk is not None:
            self._disk.confirm()
        self._detector = self._detector.renewed(found)
        self._checker.accept(found)

    def _changes_by(self, call: CallTrace) -> list[Place]:
        """A large container can hide a change from the watch. So a full walk follows a process's
        first call, the call after any change, and every call of code that writes to containers."""
        before = self._checker.latest
        changed: list[Place] = []
        is_understood = call.files is not None and not call.draws
        has_opened = call.has_filled_a_memo
        saw_a_change = not before.is_unchanged()
        if saw_a_change or (self._walks_after_call and not before.watch.is_whole):
            found = self._checker.walk(self.source, is_charged=self._calls > 1)
            changed = found.changes_since(before)
            is_same = found.digest == before.digest
            has_opened |= not is_same
            if changed or not (is_same or is_understood):
                self._start_afresh(found)
                has_opened = call.has_filled_a_memo and is_understood
            self._walks_after_call = bool(changed) or not found.code.writes.isdisjoint(
                found.watch.gaps
            )
            self._accept(found)
            may_repeat = (saw_a_change and is_same) or self._walks_after_call
            self._checker.needs_walk = may_repeat and not self._checker.can_afford_walk()
        if has_opened and self._common_files is not None:
            self._common_files = self._common_files | (call.files or {}) if is_understood else None
        return changed

    def _fail_if_mostly_impure(self, changed: list[Place]) -> None:
        if self._impure_calls < max(_FEWEST_TO_JUDGE, _NEARLY_ALL * self._calls):
            return
        text = errors.changes_things(changed, self.options.ignored)
        if not self._detector.does_another_thread_draw():
            self.fail(text)
        warnings.warn(f"another thread may be to blame, but {text}", RuntimeWarning, 1)
        self._impure_calls = -(2**62)  # Never warn again.

    def _find_table(self) -> ValueTable | None:
        """Creates no table, as a first call often changes its owner, and so the fingerprint. But a
        cache on disk needs the table in memory for its first hit."""
        if any(stamp_of(path) != stamp for path, stamp in (self._common_files or {}).items()):
            # This process still holds what it read from the old file, unless it has opened it anew.
            if self._checker.latest.digest == self._fingerprint.digest:
                self._common_files = None
            else:
                self._adopt(self._checker.latest)
                self._common_files = {}
        if self._common_files is None:
            return None
        values = self._finder.find(self._fingerprint)
        if values is None and self.options.name and not self._fingerprint.unknown:
            values = self._finder.join(self._fingerprint)
        if values is not None and values.are_common_files_changed():
            values.retire()
            values = None
        return self._finder.open(self._fingerprint) if values is None and self._disk else values

    def _count_miss(self) -> None:
        """The caller holds the lock."""
        self._uncounted_misses += 1
        if (values := self._values) is not None:
            for _ in range(self._uncounted_misses):
                values.table.count(False)
            self._uncounted_misses = 0

    def _enter_process(self) -> None:
        if self._pid == os.getpid() or in_multiprocessing.is_importing_main():
            return
        if self._site is not None:
            slot = table_slot.by_site().setdefault(self._site, self._finder.slot)
            self._finder, self._site = TableFinder(self.options, slot), None
        self._pid, self._values, self._sent = os.getpid(), None, None
        self._calls = self._impure_calls = self._uncounted_misses = 0
        self._walks_after_call = True
        is_compared = self._finder.slot.compared_in == self._pid
        is_early = self._finder.stats()["hits"] < _FIRST_HITS
        self._hits_to_comparison = _BETWEEN_COMPARISONS if is_compared and not is_early else 0
        _register_at_exit(self._pid)

    def _close_table(self) -> None:
        if not self._has_unconfirmed():
            self._values = None
            if self._disk is not None:
                self._disk.close()

    def _has_unconfirmed(self) -> bool:
        if self._disk is not None and self._disk.has_unconfirmed():
            return True
        return self._values is not None and bool(self._values.unconfirmed)

    def __del__(self) -> None:
        if vars(self).get("_disk") and self._pid == os.getpid() and not sys.is_finalizing():
            self.at_exit()

    def __reduce__(self) -> tuple[object, ...]:
        """A copy starts empty, unless the cache has a name or a folder."""
        return Cache, (self.options, self._reads)

    def _reduce_for_process(self) -> tuple[Callable[..., "Cache"], tuple[object, ...]]:
        """A new process gets the slot. A queue cannot carry that, and gets the table's handle."""
        self._enter_process()
        if storing.is_spawning():
            return Cache, (self.options, self._reads, None, self._finder.slot)
        with self.lock:
            self.before_fork()
            digest = self._fingerprint.digest
            if self._sent is None or self._sent[0] != digest or self._sent[1].is_retired():
                self._sent = digest, self._finder.open(self._fingerprint)
            values, job = self._sent[1], self._finder.slot.job
        return _reopen, (self.options, self._reads, digest, values.path, values.table.handle(), job)


def _reopen(options: Options, reads: Reads, *table: Hashable) -> Cache:
    return Cache(options, reads, None, _slot_with(*table))


@functools.lru_cache(maxsize=4)  # Each task of a Pool brings the cache again, to the same process.
def _slot_with(digest: bytes, path: bytes, handle: str, job: bytes) -> TableSlot:
    """The slot is empty if the table's sender has gone."""
    slot = TableSlot(job)
    with contextlib.suppress(Error):
        if "/" in handle:
            slot.replace(TableInfo(digest, path), Table(handle))
    return slot


@functools.cache
def _register_at_exit(pid: int) -> None:
    """Not by atexit, which multiprocessing's workers do not run."""
    util.Finalize(None, _for_each_cache, (Cache.at_exit,), exitpriority=0)


def _for_each_cache(action: Callable[[Cache], None]) -> None:
    for cache in list(_caches):
        if "source" in vars(cache):  # A cache that is still being unpickled has no source.
            with cache.lock:
                action(cache)


def _unlock_in_child() -> None:
    for cache in list(_caches):
        cache.lock = threading.RLock()


_caches: weakref.WeakSet[Cache] = weakref.WeakSet()
reduction.register(Cache, Cache._reduce_for_process)
os.register_at_fork(
    before=lambda: _for_each_cache(Cache.before_fork), after_in_child=_unlock_in_child
)

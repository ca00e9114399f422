"""The part of one process's cache that is on disk.

A value is stored with a label, which has all that a later run needs to judge it:

    the id of its libraries' conditions, and of its other conditions (conditions.py)
    its span: zeros, or a token that a note confirms once a walk has found the source unchanged
    the seconds that it took to make (payoff.py)
    hash(its files and their stamps), and the files. For some files, see _with_contents()

The job's table in memory still counts the hits, carries marks from one process to the others, and
takes the values that may not go on disk.
"""

import inspect
import itertools
import os
import struct
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from typing import TypeVar

from ... import _native, _passes
from ..._errors import Error, is_interruption
from ..._fingerprint import Fingerprint
from ..._fingerprint.effects import Files
from ..._tables.storing import MISSING, RESTORER
from ..keys import Key
from ..table_finder import Options
from ..table_slot import TableSlot
from ..value_table import ValueTable
from . import conditions, folder, still_times, watcher
from .folder import OpenTable
from .payoff import Pause, Payoff
from .read_ahead import ReadAhead
from .watcher import WatchedCall, Watcher

_Value = TypeVar("_Value")

_CONFIRMED = bytes(8)
_SECONDS = struct.Struct("<f")
_SECONDS_AT, _STAMPS_AT, _FILES_AT = 40, 44, 61  # In a label.
_BY_CONTENTS = b"="
_SECONDS_OPEN = 10.0  # Then the table is opened again, for its last use and for new files.
_FEWEST_STALE = 16
_MOST_FOLLOWERS = 256
_COMPARING_SHARE = 0.02  # Of the time that hits take.
_DIFFERS = (
    "a value in {} was made again and came out different, so the values there are removed: they "
    "depend on something that ringfeed cannot see. If that is the order of a set of strings, sort "
    "the set or set PYTHONHASHSEED. If it is the time, a server or a library's own state, give "
    "cache a new version= each time that changes. clear() lets the table be filled again"
)
_UNSEEN = (
    "ringfeed cannot see {}, so a later run could not tell whether a value is still right; give "
    "cache a version=, and change that whenever the values would change"
)


class DiskTier:
    """The cache's lock is held in all methods but find(), watched() and those for the payoff."""

    def __init__(self, options: Options) -> None:
        self.failure = ""
        """What the cache is to raise."""
        self.payoff = Payoff()
        self._options = options
        self._watcher = Watcher(options.ignored, bool(options.version))
        self._read_ahead = ReadAhead()
        self._name = self._earlier_name = self._about = ""
        self._unseen = ""  # In the fingerprint. The table is then neither read nor written.
        self._may_keep = True
        self._table: OpenTable | None = None
        self._marks: ValueTable | None = None
        self._job = b""
        self._pass_number, self._due = -1, 0.0
        self._span: tuple[bytes, OpenTable] | None = None
        self._accepted: dict[bytes, bool] = {}  # By the start of a label, until the next opening.
        self._verdicts: dict[bytes, str] = {}  # Likewise, by the id of conditions.
        self._library_verdicts: dict[bytes, str] = {}  # Loaded code does not change.
        self._stale = self._fresh = 0
        self._has_served = False
        self._stored_seconds = 0.0  # Of the latest hit.

    def adopt(
        self, found: Fingerprint, by_type: Callable[[], Fingerprint], source: object, cache: object
    ) -> None:
        """For a new fingerprint. In `by_type()`, each unknown object counts by its type alone."""
        options = self._options
        self._earlier_name = self._earlier_name or self._name
        self._name, self._span, self.failure = "", None, ""
        self.close()
        self._watcher.begin_fingerprint(found)
        self._unseen = "" if options.version else watcher.unseen_part(found, options.ignored, cache)
        if not self._unseen:
            inner = [each.version for each in found.caches]
            stable = by_type() if found.unknown else found
            contents = [] if "files" in options.ignored else still_times.settle(found.files)
            self._name = folder.table_name(stable, options.name, options.version, inner, contents)
            self._about = _about(source, options)

    def is_current(self, marks: ValueTable) -> bool:
        is_same_pass = self._pass_number == _passes.number
        return marks is self._marks and is_same_pass and time.monotonic() < self._due

    def open(self, marks: ValueTable, slot: TableSlot) -> None:
        """`marks` is the job's table in memory."""
        self._marks, self._job, self._pass_number = marks, slot.job, _passes.number
        self._due = time.monotonic() + _SECONDS_OPEN
        self._accepted, self._verdicts = {}, {}
        if self._unseen:
            return self._refuse(_UNSEEN.format(self._unseen))
        try:
            table = self._open_table(self._name)
        except Error as error:
            return self._refuse(str(error))
        if table.read_note(b"#differs"):
            return self._refuse(_DIFFERS.format(self._options.folder))
        if (descriptor := table.sign_in(slot.job)) >= 0:
            slot.hold(descriptor)  # The table stays in use from one epoch's workers to the next's.
        marks.mark(b"#disk", self._name)
        self._watcher.libraries.move_to(table)
        self._watcher.conditions.move_to(table)
        if isinstance(usual := table.read_note(b"#usual files"), dict):
            self._watcher.held.usual = usual | self._watcher.held.usual
        if self._earlier_name:
            self._link_from(self._earlier_name)
        if pauses := _pauses_in(marks):
            self.payoff.join(pauses[-1])
        self._table = table
        if self._may_keep and (reason := self._watcher.check_files(marks)):
            self._stop_keeping(reason)

    def before_fork(self) -> None:
        """Workers that fill a new table must each list the libraries, unless their parent has."""
        if self._name and not os.path.isdir(folder.path_of(self._options.folder, self._name)):
            self._watcher.libraries.update()

    def close(self) -> None:
        self._table = self._marks = None

    def find(self, key: Key) -> object:
        if (table := self._table) is None:
            return MISSING
        start = time.perf_counter()
        if (batch := _passes.batch) is not None:
            self._read_ahead.note(table.files, key, batch)
        try:
            value = table.files.find(key, self._accepts, RESTORER, MISSING)
        except Exception as error:  # A pickle may name a class that has gone.
            if is_interruption(error):
                raise
            return MISSING
        if value is not MISSING:
            self._fresh += 1
            if batch is not None:
                self._read_ahead.finish(table.files)
            self.payoff.note_hit(time.perf_counter() - start, self._stored_seconds)
        return value

    def watched(
        self,
        fingerprint: Fingerprint,
        make: Callable[[], _Value],
        arguments: Iterable[object],
        samples: int,
        is_miss: bool,
    ) -> WatchedCall[_Value] | None:
        """None if nothing that the call reads could matter any more."""
        if not self._name:
            return None
        return WatchedCall(self._watcher, fingerprint, make, arguments, samples, is_miss)

    def learn(self, first: WatchedCall[_Value], again: WatchedCall[_Value] | None) -> None:
        """After a call, and any repeat of it."""
        held = self._watcher.held
        if again and held.compare(first.files, again.files, first.samples) and self._table:
            self._table.write_note(b"#usual files", held.usual)
        if first.has_imported:  # The import may have made a condition hold.
            self._accepted, self._verdicts = {}, {}
        if self._may_keep and self._watcher.unseen and not self._options.version:
            self._stop_keeping(_UNSEEN.format(self._watcher.unseen), self._watcher.is_surely_unseen)
        if self._watcher.is_surely_unseen and not self._options.version:
            self._fail_if_asked_for(_UNSEEN.format(self._watcher.unseen))

    def keep(
        self,
        key: Key,
        value: object,
        files: Files,
        common_files: Files,
        seconds: float,
        is_confirmed: bool,
    ) -> bool:
        """Whether the value is for the disk, be there room or not. If not, it is for memory."""
        table, marks = self._table, self._marks
        if table is None or marks is None or not self._may_keep:
            return False
        if self._watcher.unseen and not self._options.version:
            return False
        if reason := self._watcher.update(common_files, marks):
            self._stop_keeping(reason)
            return False
        libraries, others = (
            self._watcher.libraries.store(table),
            self._watcher.conditions.store(table),
        )
        if libraries is None or others is None:
            table.note_failure()
        else:
            self._library_verdicts[libraries] = ""
            span = _CONFIRMED if is_confirmed else self._open_span(table, marks)
            listing = b"\0".join([b"", *files])
            stamps = (
                _native.key_by_stamps(listing, list(files.values())) + listing if files else b""
            )
            if any(map(still_times.needs_contents, files)):
                stamps = _with_contents(stamps[: -len(listing)], listing, marks) + listing
            label = libraries + others + span + _SECONDS.pack(seconds) + stamps
            # Room that old values take is this table's to give back, before any other table's.
            is_mostly_stale = self._stale > max(self._fresh, _FEWEST_STALE)
            may_empty = is_mostly_stale and not table.may_serve_another_job(self._job)
            if table.put(key, label, value, may_evict=not may_empty):
                self._read_ahead.finish(table.files)
                return True
            if may_empty:
                self._stale = 0
                table.folder.remove(self._name, by_force=True)
                marks.retire()  # Each of the job's processes then opens the table again.
        if table.is_removed:
            self._due = 0.0
        else:
            marks.mark_full()
        return True

    def is_full(self) -> bool:
        table = self._table
        return table is not None and table.is_full()

    def has_unconfirmed(self) -> bool:
        return self._span is not None

    def confirm(self) -> None:
        """Called when a walk has found the fingerprint unchanged."""
        span, self._span = self._span, None
        if span is not None:
            span[1].write_note(b"#confirmed" + span[0], True)

    def note_served(self) -> None:
        """A hit is being given without a comparison."""
        if not self._has_served and self._marks is not None:
            self._has_served = self._marks.mark(b"#served")

    def hits_until_comparison(self, seconds: float, most: int) -> int:
        """After a comparison, whose call took `seconds`. The number is random, so that runs with
        the same order compare other keys."""
        self.payoff.note_comparison(seconds, self._stored_seconds)
        cost = min(seconds, self.payoff.stored_seconds) / max(self.payoff.hit_seconds, 1e-6)
        mean = min(max(cost, 1) / _COMPARING_SHARE, most)
        return time.perf_counter_ns() % int(2 * mean)

    def distrust(self) -> None:
        """A hit has differed from a fresh value. No run may use this table again."""
        table, marks, text = self._table, self._marks, _DIFFERS.format(self._options.folder)
        if table is None or marks is None:
            return
        table.folder.remove(self._name, by_force=True)
        self._open_table(self._name).write_note(b"#differs", True)
        self._refuse(text)
        if marks.read_mark(b"#served"):
            self.failure = f"some batches so far may have been wrong: {text}"
        marks.retire()

    def call_unused(self, make: Callable[[], _Value], samples: int) -> _Value:
        """Makes and times a value, while hits do not pay."""
        self._may_keep &= not self.payoff.is_paused  # Calls are then not watched.
        start = time.perf_counter()
        value = make()
        pause = self.payoff.note_call(time.perf_counter() - start, samples)
        if pause is not None and (marks := self._marks) is not None:
            marks.mark(b"#pause %d" % len(_pauses_in(marks)), tuple(pause))
        return value

    def clear(self, marks: ValueTable | None) -> None:
        used = marks and marks.read_mark(b"#disk")
        names = [each for each in (self._name, used) if each and isinstance(each, str)]
        for name in names:
            table = self._open_table(name)
            names += [each for each in _followers_of(table) if each not in names]
            if not table.folder.remove(name, by_force=True) and table.stats()["entries"]:
                raise Error(f"{table.path} cannot be cleared; make it writable, or give a version=")
        self._span, self.failure = None, ""
        self.close()

    def stats(self, marks: ValueTable) -> dict[str, int]:
        """Of the table that the job uses, which this process may never have opened."""
        name = marks.read_mark(b"#disk")
        try:
            return self._open_table(name).stats() if isinstance(name, str) else {}
        except Error:
            return {}

    def remarks(self, marks: ValueTable) -> list[str]:
        """For a loader's report."""
        start, found = f"The cache in {self._options.folder}", []
        if reason := marks.read_mark(b"#not kept"):
            found.append(f"{start} keeps values only in memory: {reason}.")
        if changed := marks.read_mark(b"#changed"):
            found.append(f"{start} has had to make values again, because of {changed}.")
        for pause in _pauses_in(marks)[-1:]:
            times = pause.hit_seconds * 1e3, pause.make_seconds * 1e3
            tense = "is not being used" if time.monotonic() < pause.until else "has been paused"
            found.append(
                f"{start} {tense}, as it does not pay: a call took {times[0]:.3g} ms with it, "
                f"and {times[1]:.3g} ms without. Cache smaller values, or use a quicker disk."
            )
        return found

    def _open_table(self, name: str) -> OpenTable:
        options = self._options
        return OpenTable(
            options.folder, name, self._about, options.folder_capacity, options.capacity
        )

    def _link_from(self, name: str) -> None:
        """A first call often changes the fingerprint. A later run's clear() must still find the
        values, from the table of the fingerprint that it has before any call."""
        self._earlier_name = ""
        if name != self._name:
            followers = _followers_of(earlier := self._open_table(name))
            if self._name not in followers:
                earlier.write_note(b"#followers", [self._name, *followers][:_MOST_FOLLOWERS])

    def _open_span(self, table: OpenTable, marks: ValueTable) -> bytes:
        token = self._span[0] if self._span else os.urandom(len(_CONFIRMED))
        if self._span is None:
            marks.mark(b"#span" + token)  # Until it is confirmed, only this job trusts the span.
        self._span = token, table
        return token

    def _accepts(self, label: bytes) -> bool:
        start = label[:_SECONDS_AT]
        is_right = self._accepted.get(start)
        if is_right is None:
            is_right = self._accepted[start] = self._holds(start[:16], start[16:32], start[32:])
        if is_right and len(label) > _STAMPS_AT:
            stored, listing = label[_STAMPS_AT:_FILES_AT], label[_FILES_AT:]
            stamps = _native.key_by_stamps(listing)
            if stored.startswith(_BY_CONTENTS):
                stamps = _with_contents(stamps, listing, self._marks)
            is_right = stamps == stored
        self._stale += not is_right
        (self._stored_seconds,) = _SECONDS.unpack_from(label, _SECONDS_AT)
        return is_right

    def _holds(self, libraries: bytes, others: bytes, span: bytes) -> bool:
        table, marks = self._table, self._marks
        if table is None or marks is None:
            return False
        is_ours = span == _CONFIRMED or marks.read_mark(b"#span" + span)
        if not is_ours and not table.read_note(b"#confirmed" + span):
            return False
        broken = ""
        if not marks.read_mark(b"#holds" + libraries):  # One process checks them for the job.
            broken = conditions.broken_condition(table, libraries, self._library_verdicts, marks)
            if not broken:
                marks.mark(b"#holds" + libraries)
        if broken := broken or conditions.broken_condition(table, others, self._verdicts, marks):
            marks.mark(b"#changed", broken)
        return not broken

    def _refuse(self, reason: str) -> None:
        """The table is not to be used at all."""
        self._table = None
        self._fail_if_asked_for(reason)
        if not self.failure:
            self._warn(reason)

    def _stop_keeping(self, reason: str, is_error: bool = False) -> None:
        """What the table has is still right."""
        self._may_keep = False
        if not (is_error and self._options.is_folder_asked_for):
            self._warn(reason)

    def _fail_if_asked_for(self, reason: str) -> None:
        if self._options.is_folder_asked_for:
            self.failure = f"these values cannot be kept on disk: {reason}"

    def _warn(self, reason: str) -> None:
        if (marks := self._marks) is not None and not marks.read_mark(b"#not kept"):
            marks.mark(b"#not kept", reason)
            warnings.warn(f"a cache keeps values only in memory: {reason}", RuntimeWarning, 1)


def _with_contents(stamps: bytes, listing: bytes, marks: ValueTable | None) -> bytes:
    """Takes the place of `stamps`, and is as long."""
    paths = filter(still_times.needs_contents, listing.split(b"\0")[1:])
    contents = (still_times.contents_of(each, marks) for each in paths)
    return _BY_CONTENTS + _native.hash_of(b"".join([stamps, *contents]))


def _followers_of(table: OpenTable) -> list[str]:
    names = table.read_note(b"#followers")
    return names if isinstance(names, list) else []


def _pauses_in(marks: ValueTable) -> list[Pause]:
    every = (marks.read_mark(b"#pause %d" % nth) for nth in itertools.count())
    return [Pause(*each) for each in itertools.takewhile(bool, every) if isinstance(each, tuple)]


def _about(source: object, options: Options) -> str:
    """What `ringfeed cache` shows. The command's arguments are left out: they may hold secrets."""
    named = source if inspect.isroutine(source) or inspect.isclass(source) else type(source)
    module = str(getattr(named, "__module__", "")).replace("__mp_main__", "__main__")
    lines = {
        "source": f"{module}.{getattr(named, '__qualname__', '')}",
        "program": str(getattr(sys.modules.get("__main__"), "__file__", "")),
        "name": options.name,
        "version": options.version,
    }
    return "".join(f"{field}: {ascii(text)[1:-1]}\n" for field, text in lines.items() if text)

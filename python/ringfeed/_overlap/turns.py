"""The order in which samples run. It depends on the program alone.

Starting a batch runs each sample as far as its first marked call. Finishing the batch runs the rest
of each sample, in order, with the random states that torch's loader would have there.

A sample that draws before its first call is not in its turn. So it gets states of its own, and
keeps them. Nothing says which of a sample's calls is its last. But once one sample has gone from a
call to the next without drawing, the samples behind it are brought on too, so that their next calls
overlap. A sample that draws instead is made again in its turn. Whether a sample is made again never
depends on the values that it drew, or the draws would be biased.

If a local copy may decide whether a sample makes its call, the copy would also decide which draws
come before the call. So there, every sample that draws out of turn is made again in its turn.
"""

import collections
import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .._errors import BadValue
from . import responses, scratch, stand_ins
from .hazards import Verdict
from .lending import Own, Seeds, States
from .sample import Sample, Shared

_POLL_SECONDS = 0.1  # A signal that goes to another thread interrupts no wait.
_SWEEP_SECONDS = 0.001
_STUCK_SECONDS = 5.0
_POOL_SECONDS, _SILENT_SECONDS = 2.0, 30.0  # With no call ending, while responses lie unread.
_SCALARS = str, bytes, int, float


class Label(NamedTuple):
    """What the dataset is asked for: one index, or through `__getitems__`, a batch of them."""

    asked: object
    is_batch: bool


@dataclass
class Work:
    """For one sample."""

    label: Label
    make: Callable[[], object]
    may_wait: bool


@dataclass
class Batch:
    indices: object
    seeds: Seeds
    labels: list[Label] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    first_tries: dict[int, Sample] = field(default_factory=dict)
    leads_on: dict[object, bool] = field(default_factory=dict)
    """For each site that has been tried, whether the next call comes before any draw."""


class Turns:
    def __init__(self) -> None:
        stand_ins.prepare()
        scratch.watch()
        self.shared = Shared()
        self.started: collections.deque[Batch] = collections.deque()
        self.may_repeat = False
        """Whether a sample may be made again, as making it changes nothing."""
        self.waited = self.waited_with_room = 0.0
        """Seconds with nothing to do but wait; and those of them in which more calls could run."""
        self._lender = self.shared.lender
        self._numbers = itertools.count(1)
        self._awaiting: tuple[Label, Sample] | None = None
        self._verdict = Verdict()
        self._replaced: set[int] = set()  # Which of the verdict's attributes have been set up.
        self._warned: set[str] = set()

    def follow(self, verdict: Verdict) -> None:
        """Once samples run one at a time, they go on so."""
        verdict.hazard = self._verdict.hazard or verdict.hazard
        self._verdict = verdict
        self._replaced = {at for at, each in enumerate(verdict.set_up) if each.is_done}

    def start(self, indices: object, works: Sequence[Work], seeds: Seeds) -> None:
        batch, number, lender = Batch(indices, seeds), next(self._numbers), self._lender
        self.started.append(batch)
        for at, work in enumerate(works):
            batch.labels.append(work.label)
            seed = seeds, (at, work.label)
            batch.samples.append(Sample(self.shared, seed, (number, at), work.make))
        files, verdict = self.shared.files, self._verdict
        has_company = len(works) > 1 or len(self.started) > 1
        if verdict.writes_in_c and verdict.hazard is None and has_company:
            files.trace = files.trace or scratch.Trace()
        marks: list[object] | None = None
        first: States = {}
        try:
            for at, (work, sample) in enumerate(zip(works, batch.samples, strict=True)):
                if not work.may_wait:
                    continue
                if self._verdict.hazard is not None:
                    self._warn_once(f"reads do not overlap, as {self._verdict.hazard}")
                    break
                if marks is None:
                    lender.lend_fresh(seeds, at)
                    marks, first = lender.marks(), lender.states()
                self._advance_out_of_turn(sample)
                if sample.has_looked or lender.marks() != marks:
                    sample.own, marks = Own(first, lender.states()), None
                    if sample.error is None and (sample.is_done or self._verdict.may_skip_call):
                        self._put_off(batch, at)
                elif sample.is_done and sample.error is None:
                    self._check_early_end(sample)
                if sample.error is not None:
                    break
                sample.send()
        except scratch.Clash:
            pass  # finish() meets the clash again.
        except BaseException:
            self.close()
            raise
        finally:
            lender.give_back()

    @property
    def _can_make_again(self) -> bool:
        return self.may_repeat and self._verdict.changed is None

    def _is_another_suspended(self, sample: Sample) -> bool:
        others = (each for batch in self.started for each in batch.samples if each is not sample)
        return any(each.has_begun and not each.is_done for each in others)

    def _advance(self, sample: Sample, will_end: bool = False) -> None:
        """Raises if an attribute that seemed to be set up on first use is replaced again."""
        watched = self._verdict.set_up
        before = [each.get() for each in watched]
        sample.writer.check()
        sample.advance(will_end)
        for at, old in enumerate(before):
            new = watched[at].get()
            if new is old or (type(new) is type(old) and type(new) in _SCALARS and new == old):
                continue
            if at in self._replaced and self._is_another_suspended(sample):
                raise BadValue(
                    f"a sample replaces {watched[at].name}, which other samples use on the other "
                    "side of a marked call; keep the value in a local variable"
                )
            self._replaced.add(at)

    def _advance_out_of_turn(self, sample: Sample) -> None:
        """The verdict holds only for the ways to a marked call that it has foreseen."""
        self._advance(sample)
        if sample.is_done or (name := self._verdict.unforeseen_in(sample.frame)) is None:
            return
        reason = (
            f"{name}() leads to a marked call in a way that its code does not show; call the "
            "marked function through an attribute, a global or an argument"
        )
        if self._is_another_suspended(sample):
            raise BadValue(f"the samples cannot be checked for what they share, as {reason}")
        self._verdict.hazard = reason

    def _check_early_end(self, sample: Sample) -> None:
        """The verdict takes it that a loop of marked calls is not empty."""
        if (name := self._verdict.changed_late) and self._is_another_suspended(sample):
            sample.error = BadValue(
                f"the sample made no marked call, and so may have changed {name} before its turn; "
                "call the marked function in every sample"
            )

    def _put_off(self, batch: Batch, at: int) -> None:
        """For a sample that drew, and that makes no call or might make none, as with a local copy.
        Its draws must not depend on the copy, so it is made again in its turn."""
        sample = batch.samples[at]
        what = "before a marked call that it may skip" if not sample.is_done else None
        remedy = "call the marked function in every sample, and look for a local copy inside that"
        if what is not None:
            self._drop([sample])
        if name := self._verdict.counted:  # So that no other sample is counted twice.
            self._verdict.hazard = f"a sample that adds to {name} draws before its turn; {remedy}"
        elif not self._can_make_again:
            sample.is_done, sample.error = (
                True,
                BadValue(
                    f"the sample drew random numbers {what or 'and made no marked call'}, and it "
                    "cannot be made again in its turn, as it changes "
                    f"{self._verdict.changed or 'the dataset'}; {remedy}"
                ),
            )
            return
        batch.samples[at] = sample.again()
        if self._verdict.hazard is not None:
            self._warn_once(f"reads do not overlap, as {self._verdict.hazard}")
        elif what is not None:
            self._warn_once(f"reads do not overlap where a sample draws {what}; {remedy}")
        if what is None and not self._verdict.may_skip_call:
            batch.first_tries[at] = sample

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(text, RuntimeWarning, stacklevel=1)

    def finish(self) -> Batch:
        """Of the batch that was started first. Its samples end with the first that failed."""
        batch, states = self.started[0], self._lender.states()
        try:
            try:
                return self._finish_batch(batch)
            except scratch.Clash as clash:
                reason = str(clash)
            self._start_over(reason, states)
            return self._finish_batch(batch)
        except BaseException:
            self.close()
            raise
        finally:
            self._lender.give_back()

    def _finish_batch(self, batch: Batch) -> Batch:
        for at in range(len(batch.samples)):
            sample = self._finish_sample(batch, at)
            sample.writer.check()
            if sample.own is not None:
                self._lender.go_on_from(sample.own)
            if sample.error is not None:
                self._drop(batch.samples[at + 1 :])
                del batch.samples[at + 1 :]
                break
        self.started.popleft()
        self._end_idle_trace()
        return batch

    def _end_idle_trace(self) -> None:
        """What the trainer writes between batches is no sample's."""
        if not self.started:
            self.shared.files.trace = None

    def _start_over(self, reason: str, states: States) -> None:
        """Prepares to make all the started samples again, one at a time, from those states."""
        self._verdict.hazard, self.shared.files.trace = reason, None
        for batch in self.started:
            self._drop(batch.samples)
            batch.samples, batch.first_tries = [each.again() for each in batch.samples], {}
        self.shared.callers.await_idle(math.inf)  # A dropped call may still write the file.
        self.shared.files.clash = None
        self.shared.files.writers.clear()  # Such a call may have put its sample back there.
        if not self._can_make_again:
            raise BadValue(reason)
        self._warn_once(f"reads do not overlap, as {reason}")
        self._lender.go_on_from(Own({}, states))

    def drop_last(self) -> None:
        self._drop(self.started.pop().samples)
        self._end_idle_trace()
        self._lender.give_back()

    def drop_all(self) -> None:
        while self.started:
            self.drop_last()
        self._lender.give_back()

    def close(self) -> None:
        """It can be used again."""
        self.drop_all()
        self.shared.callers.rest()

    def describe_wait(self) -> tuple[Label, str] | None:
        """The sample that holds up the others, and what it waits for."""
        if self._awaiting is None or (awaited := self._awaiting[1].awaited) is None:
            return None
        return self._awaiting[0], awaited.describe()

    def _finish_sample(self, batch: Batch, at: int) -> Sample:
        sample, lender = batch.samples[at], self._lender
        sample.is_alone = self._verdict.hazard is not None and not sample.has_begun
        while not sample.is_done:
            self._await(batch, at, at)
            site, has_begun = sample.site, sample.has_begun
            has_drawn = False
            if sample.own is not None:
                self._advance_early(batch, at)
            else:
                lender.give_back()
                will_end = has_begun and self._verdict.calls_once
                marks = None if will_end else lender.marks()
                self._advance(sample, will_end)
                sample.send()
                has_drawn = not sample.is_done and (sample.has_looked or lender.marks() != marks)
            if has_drawn and not has_begun and at in batch.first_tries:
                # A draw decides whether there is a call, so a second chance would be a bias.
                self._drop([sample])
                sample = batch.samples[at] = batch.first_tries[at]
            elif has_begun and not sample.is_done and not has_drawn:
                batch.leads_on.setdefault(site, True)
                self._bring_on(batch, at, site)
        return sample

    def _bring_on(self, batch: Batch, front: int, site: object) -> None:
        """Takes the samples behind the front that wait at `site` to their next calls."""
        marks = None
        for at in range(front + 1, len(batch.samples)):
            sample = batch.samples[at]
            if sample.site != site or not self._may_go_early(batch, sample):
                continue
            # An await that is not marked may be for a semaphore that an earlier sample holds.
            if sample.awaited is None or sample.awaited.is_marked:
                self._await(batch, at, None)
                marks = self._advance_early(batch, at, marks)

    def _may_go_early(self, batch: Batch, sample: Sample) -> bool:
        if sample.is_done or not sample.has_begun or sample.site not in batch.leads_on:
            return False
        if sample.own is not None:
            return self._verdict.changed_late is None
        return self._can_make_again and batch.leads_on[sample.site]

    def _advance_early(
        self, batch: Batch, at: int, marks: list[object] | None = None
    ) -> list[object] | None:
        """Runs a sample out of turn. Returns the generators' marks, for the next such call."""
        sample, lender = batch.samples[at], self._lender
        if sample.own is not None:
            lender.lend(sample.own.latest)
            self._advance_out_of_turn(sample)
            sample.send()
            sample.own = sample.own._replace(latest=lender.states())
            return lender.marks()
        if marks is None:
            lender.lend_fresh(batch.seeds, -1)
            marks = lender.marks()
        site = sample.site
        self._advance_out_of_turn(sample)
        if not sample.has_looked and lender.marks() == marks:
            sample.send()
            return marks
        batch.leads_on[site] = False
        self._drop([sample])
        batch.samples[at] = sample.again()
        return None

    def _await(self, batch: Batch, at: int, front: int | None) -> None:
        sample, lender = batch.samples[at], self._lender
        awaited = sample.awaited
        if awaited is None or (awaited.is_marked and awaited.wait(0)):
            return
        self._awaiting = batch.labels[at], sample
        began = time.monotonic()
        quiet_since, calls = began, self.shared.callers.calls
        sweeps = front is not None and not awaited.is_marked
        while True:
            if sweeps:
                is_stuck = awaited.is_for_lock or time.monotonic() - began > _STUCK_SECONDS
                self._sweep(batch, at, is_stuck and not awaited.wait(0))
            has_room = self.shared.callers.has_room()  # Before the wait, as its end makes room.
            marks, start = lender.marks(), time.monotonic()
            is_over = awaited.wait(_SWEEP_SECONDS if sweeps else _POLL_SECONDS)
            seconds = time.monotonic() - start
            self.waited += seconds
            self.waited_with_room += seconds * has_room
            if (now := lender.marks()) != marks:
                _warn_of_draws(zip(lender.generators, marks, now, strict=True))
            if is_over:
                break
            self.shared.files.poll()
            if calls != self.shared.callers.calls:
                quiet_since, calls = time.monotonic(), self.shared.callers.calls
            elif (quiet := time.monotonic() - quiet_since) > _POOL_SECONDS:
                self._check_pools(sample, quiet)
        self._awaiting = None

    def _check_pools(self, awaited: Sample, quiet_seconds: float) -> None:
        """Raises if the calls wait for connections that the suspended samples hold."""
        if awaited.pending_call is None or not self.shared.callers.have_left_responses_unread:
            return
        samples = (each for batch in self.started for each in batch.samples)
        calls = [call for each in samples if (call := each.pending_call) is not None]
        remedy = "read the whole response inside the marked function, and return the bytes"
        running = [frames for each in calls if (frames := each.frames())]
        if running and all(map(responses.waits_for_pool, running)):
            raise BadValue(
                f"{awaited.pending_call.request} waits for a connection, and responses that "
                f"other samples have yet to read hold all of those; {remedy}"
            )
        if quiet_seconds > _SILENT_SECONDS:
            self._warn_once(
                f"the marked calls are stuck, perhaps behind unread responses; {remedy}"
            )

    def _sweep(self, batch: Batch, front: int, is_stuck: bool) -> None:
        """While the front awaits something that is not marked, steps the others as they get ready.
        If the front seems stuck, it may need what any of them holds."""
        marks = None
        for each in self.started if is_stuck else (batch,):
            for at in range(front + 1 if each is batch else 0, len(each.samples)):
                sample = each.samples[at]
                may_go = sample.has_begun if is_stuck else self._may_go_early(each, sample)
                if may_go and sample.awaited is not None and sample.awaited.wait(0):
                    marks = self._advance_early(each, at, marks)

    def _drop(self, samples: Iterable[Sample]) -> None:
        self._lender.lend({})  # A `finally` may set a generator's state.
        for each in samples:
            each.drop()


def _warn_of_draws(marks: Iterable[tuple[str, object, object]]) -> None:
    place = next(place for place, before, after in marks if before != after).removeprefix(".")
    warnings.warn(
        f"another thread has drawn from {place} while the samples waited, so the batches may not "
        "repeat; give that thread a generator of its own",
        RuntimeWarning,
        stacklevel=1,
    )

"""Runs a plan's variants, and holds each to what is promised of it."""

import importlib.util
import re

from . import running
from .parts import CONTAINERS, Promise
from .source import Variant

_PLAIN = Variant("plain", pool_sizes=(1,))
_POOL = Variant("pool", pool_sizes=(3, 1, 2))
# An argument to give, or a clause that tells the user what to do.
_REMEDY = re.compile(
    r"\b\w+=|(?:[;.:,]|\bor|\bso) +(?:cache|call|convert|copy|draw|give|keep|leave|make|move|pass"
    r"|put|return|set|use|write)\b",
    re.IGNORECASE,
)


class Fault(AssertionError):
    """`kind` is for counting them."""

    def __init__(self, kind, detail):
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


def missing_module(plan):
    name = plan.topic.part.needs_module
    return name if name and importlib.util.find_spec(name) is None else None


def check(plan, folder):
    """Raises a Fault, or returns whether a run ended with an error that it was allowed."""
    checker = _Checker(plan, folder)
    try:
        checker.check()
    except Fault as fault:
        fault.args = (
            f"seed {plan.seed} ({plan.topic}): {fault}\n"
            f"  the program: {checker.latest / 'train.py'}, with its logs and variants beside it\n"
            f"  to run it again: PYTHONPATH=python:tests/python python -m programs {plan.seed}",
        )
        raise
    return checker.was_refused


class _Checker:
    def __init__(self, plan, folder):
        self.plan, self.folder = plan, folder
        self.latest, self.was_refused = folder, False

    def run(self, variant, feature, may_refuse=False, wanted=None):
        """What it gave before any error must be right too."""
        plan, self.latest = self.plan, self.folder / variant.name
        if not plan.is_auto:
            variant = variant._replace(pool_sizes=())
        if not self.latest.exists():
            running.write(plan, variant, self.latest)
        outcomes = running.run(plan, variant, self.latest)
        error = next((each.error for each in outcomes if each.error), None)
        if error and plan.skips_bad_samples:  # It may have caught that error, and taken others.
            wanted = None
        for job, (got, right) in enumerate(zip(outcomes, wanted or [], strict=False)):
            excused = _excused(plan, job) if variant.uses_tables else {}
            _compare(feature, job, got, right, excused, is_whole=error is None)
        if error:
            _check_error(feature, error, may_refuse)
            self.was_refused = True
        return outcomes

    def check(self):
        plan = self.plan
        may_refuse = plan.is_auto and _promise(plan.parts, "auto") == Promise.SAME_OR_ERROR
        feature = "auto" if plan.is_auto else "resume" if plan.saves_at else "loader"
        plain = self.run(_PLAIN, feature, may_refuse)
        if plan.saves_at:
            self.check_resume(plain[0])
        if plan.is_auto:
            self.run(_POOL, "auto", may_refuse, None if self.was_refused else plain)
            if not self.was_refused:
                self.check_auto(plain)
        if (plan.cache or plan.share) and not self.was_refused:
            self.check_tables(plain)

    def check_resume(self, unbroken):
        """The first run has left a checkpoint, so a second goes on, and counts, from there."""
        epoch, step = self.plan.saves_at
        first, *later = unbroken.epochs[epoch:]
        rest = running.Outcome([running.Epoch(first.batches[step + 1 :]), *later])
        self.run(_POOL._replace(name=_PLAIN.name), "resume", wanted=[rest])

    def check_auto(self, plain):
        plan, (got,) = self.plan, plain
        if got.workers != "auto":
            if _promise(plan.parts, "auto") == Promise.FULL:
                raise Fault("auto: fixed for no reason", f"at {got.workers} workers")
            self.run(Variant("stock", number=got.workers), "auto, fixed", wanted=plain)
            return
        (stock,) = self.run(Variant("stock", number=2), "loader")
        self.latest = self.folder / _PLAIN.name
        for name in ["index", *(each.name for each in plan.parts if not each.is_random)]:
            _compare_unordered(name, got, stock)
        _check_randomness(plan, got)

    def check_tables(self, plain):
        plan = self.plan
        feature = " and ".join(each for each in ("cache", "share") if getattr(plan, each))
        may_refuse = Promise.SAME_OR_ERROR in (_cache_promise(plan), _share_promise(plan))
        variant = _POOL._replace(name="tables", uses_tables=True)
        outcomes = self.run(variant, feature, may_refuse, plain)
        if self.was_refused:
            return
        if plan.cache and _cache_promise(plan) == Promise.FULL:
            _check_hits(plan, outcomes)
        if plan.share:
            _check_sharing(plan, outcomes)


def _promise(parts, feature):
    return min((getattr(each, feature) for each in parts), default=Promise.FULL)


def _cache_promise(plan):
    if not plan.cache:
        return Promise.FULL
    if plan.cache == "method" and plan.combination == "copy":
        return Promise.SAME_OR_ERROR
    # What changes the owner outside the call may empty the cache, but is no reason for an error.
    beside = [] if plan.has_wrapper else [each for each in plan.outer if not each.is_random]
    return min(_promise(plan.inner, "cache"), max(_promise(beside, "cache"), Promise.SAME))


def _share_promise(plan):
    if not plan.share:
        return Promise.FULL
    if any(each.change.writes_shared for each in plan.events):
        return Promise.SAME_OR_ERROR
    # A dataset's container that cannot be guarded is left as it is.
    return max(_promise(plan.parts, "share"), Promise.SAME if plan.share == "dataset" else 0)


def _check_error(feature, error, may_refuse):
    kind, text = error
    text = text.strip().rpartition(f"{kind}: ")[2]  # After a worker's traceback.
    if not kind.startswith("ringfeed"):
        raise Fault(f"{feature}: unclear failure", f"{kind}: {text[-500:]}")
    if not may_refuse:
        raise Fault(f"{feature}: needless error", text)
    if not _REMEDY.search(text):
        raise Fault(f"{feature}: error without a remedy", text)


def _excused(plan, job):
    """For a field, the epoch and the step after which it may be stale until that epoch ends."""
    return {
        each.part.name: (each.epoch, each.step)
        for each in plan.events
        if plan.cache and plan.workers == 0 and each.job == job
        if each.change.is_late and each.step is not None
    }


def _compare(feature, job, got, right, excused, is_whole):
    epochs = got.epochs if is_whole else [*got.epochs, got.last]
    for epoch, (ours, theirs) in enumerate(zip(epochs, right.epochs, strict=False)):
        for step, batches in enumerate(zip(ours.batches, theirs.batches, strict=False)):
            stale = {name for name, at in excused.items() if at[0] == epoch and at[1] < step}
            # As text, so that 1, 1.0 and True differ.
            a, b = ([{k: v for k, v in x.items() if k not in stale} for x in y] for y in batches)
            if repr(a) != repr(b):
                where = f"job {job}, epoch {epoch}, step {step}"
                raise Fault(f"{feature}: wrong data", f"{where}: {_difference(a, b)}")
    sizes, right_sizes = ([len(each.batches) for each in run.epochs] for run in (got, right))
    if sizes != (right_sizes if is_whole else right_sizes[: len(sizes)]):
        raise Fault(f"{feature}: wrong data", f"epochs of {sizes} batches, and not {right_sizes}")


def _difference(got, right):
    for ours, theirs in zip(got, right, strict=False):
        for name, value in theirs.items():
            if repr(ours.get(name)) != repr(value):
                return f"sample {theirs['index']} has {name} = {ours.get(name)!r}, not {value!r}"
    return f"{got}, not {right}"


def _column(epoch, name):
    return [sample[name] for batch in epoch.batches for sample in batch]


def _compare_unordered(name, got, stock):
    for epoch, pair in enumerate(zip(got.epochs, stock.epochs, strict=True)):
        a, b = (
            sorted(map(repr, zip(_column(each, "index"), _column(each, name), strict=True)))
            for each in pair
        )
        if a != b:
            detail = f"in epoch {epoch}, (index, {name}) is not as with a number: "
            raise Fault("auto: wrong data", detail + ", ".join(sorted({*a} ^ {*b})[:4]))


def _check_randomness(plan, got):
    """Each epoch and each draw is new, unless the loader's generator was seeded again."""
    drawn = [each.name for each in plan.parts if each.is_random]
    epochs = got.epochs[:1] if plan.repeats_epoch else got.epochs
    for name in drawn:
        draws = [x for each in epochs for x in _column(each, name) if x is not None]
        if len(set(draws)) < len(draws):
            raise Fault("auto: draws repeat", f"{name} has {len(set(draws))} in {len(draws)}")
    if plan.shuffles and len({tuple(_column(each, "index")) for each in epochs}) < len(epochs):
        raise Fault("auto: epochs repeat", "two have one order")
    for name in ["index", *drawn] if plan.repeats_epoch else []:
        if len({tuple(_column(each, name)) for each in got.epochs}) > 1:
            raise Fault("auto: seed ignored", f"{name} differs between epochs of one seed")


def _may_miss(plan, job, epoch):
    is_opaque = any(each.is_opaque for each in plan.parts)
    # There the owner is just one more value, so all of it may count.
    is_unsure = is_opaque or plan.cache in ("partial", "lambda")
    for event in plan.events:
        if event.change.is_unread and not is_unsure:
            continue
        last = event.epoch
        if event.step is not None:  # What was made before it was seen may be lost to both jobs.
            last += 1 if event.job == job else 2
        if event.change.writes_file:  # A file too new for its time to be trusted.
            last = plan.epochs
        if event.epoch <= epoch <= last:
            return True
    if epoch > 0:
        return False
    if job == 0 or not plan.is_named or is_opaque or _jobs_differ(plan):
        return True
    # Entries that rest on large state are another job's only after the next pass has checked it.
    has_large_state = any(
        each in CONTAINERS or any(change.is_late for change in each.changes) for each in plan.parts
    )
    has_rank = any("JOB" in each.code for each in plan.parts)
    return (has_large_state and not plan.has_head_start) or (has_rank and is_unsure)


def _jobs_differ(plan):
    return any(each.name.endswith("of_the_job") for each in plan.parts)


def _check_hits(plan, outcomes):
    """The share leaves room for the hits that are compared, and for the calls that draw."""
    # Each of three workers may compare a whole batch, and a draw costs its whole batch.
    share = 3 / 4 if plan.cache == "batches" and plan.is_auto else 1 / 2
    for job, outcome in enumerate(outcomes):
        for number, epoch in enumerate(outcome.epochs):
            count = len(_column(epoch, "index"))
            if epoch.made > count * share and not _may_miss(plan, job, number):
                detail = f"job {job} made {epoch.made} samples for the {count} of epoch {number}"
                raise Fault("cache: too few hits", detail)


def _check_sharing(plan, outcomes):
    # share(dataset) is given the inner dataset.
    reached = plan.inner if plan.share == "dataset" and plan.has_wrapper else plan.parts
    for part in reached:
        if part.share == Promise.FULL and part.name in outcomes[0].unshared:
            raise Fault("share: not shared", part.name)
    is_plain = all(each.share == Promise.FULL for each in plan.parts if "SHARED" in each.init)
    if plan.jobs == 2 and is_plain and not _jobs_differ(plan) and outcomes[1].built:
        raise Fault("share: built twice", "the second job called make, which is the first's too")

"""The choices that make a program. Seeds take the topics in turn, and all else is drawn."""

import random
from dataclasses import dataclass, field
from typing import NamedTuple

from .parts import CONTAINERS, DRAWS, EFFECTS, FILES, PADDING, STATE, Change, Part, Promise

SAMPLES = 24
BATCH_SIZE = 3
STEPS = SAMPLES // BATCH_SIZE
PARTS = STATE + FILES + DRAWS + EFFECTS + CONTAINERS


class Topic(NamedTuple):
    feature: str
    part: Part

    def __str__(self):
        return f"{self.feature}-{self.part.name}"


_CANDIDATES = {
    "cache": [*PARTS, PADDING],
    "share": CONTAINERS + [each for each in EFFECTS if each.name == "placeholders"],
    "auto": DRAWS + EFFECTS + [each for each in FILES if "handle" in each.name] + FILES[:2],
    "resume": DRAWS,
}
TOPICS = [
    Topic(feature, part)
    for feature, parts in _CANDIDATES.items()
    for part in parts
    if getattr(part, feature) != Promise.NONE
]
random.Random(0).shuffle(TOPICS)  # So that any run of seeds has some of each feature.


class Event(NamedTuple):
    """A change, before an epoch or after one of its steps."""

    part: Part
    change: Change
    job: int
    epoch: int
    step: int | None


@dataclass
class Plan:
    seed: int
    topic: Topic

    loader: str = "loop"
    """Or "stock", "ringfeed.torch", "ringfeed.Loader", or "install", which is only for "auto"."""
    workers: int | str = 0
    is_persistent: bool = False
    start_method: str = "fork"
    shuffles: bool = True
    repeats_epoch: bool = False
    """The loader's generator is seeded again before each."""
    saves_at: tuple[int, int] | None = None

    cache: str | None = None
    """What is cached: "dataset", "batches", "method", "partial", "lambda" or "function"."""
    share: str | None = None
    """Or "dataset", "container" or "make"."""
    is_named: bool = False
    jobs: int = 1

    inner: list[Part] = field(default_factory=list)
    """Those of `Samples.load`, which is what a cache covers."""
    outer: list[Part] = field(default_factory=list)
    has_wrapper: bool = False
    """The outer parts have a class of their own."""
    skips_bad_samples: bool = False
    combination: str | None = None
    """Or "subset"; or "concat" or "copy", which add a second `Samples`."""
    layout: str = "script"
    """Or what is in a second module: "helpers" or "dataset"."""
    events: list[Event] = field(default_factory=list)
    changes_through_cache: bool = False
    epochs: int = 3

    @property
    def parts(self):
        return self.inner + self.outer

    @property
    def is_of_first_round(self):
        """CI's are. They fork less, as that is most of the cost, and always change their part."""
        return self.seed < len(TOPICS)

    @property
    def is_auto(self):
        return self.workers == "auto"

    @property
    def has_head_start(self):
        """The first job is two epochs ahead of the second, and not one."""
        return self.jobs == 2 and not self.events

    @property
    def has_torch_loader(self):
        return self.loader in ("stock", "ringfeed.torch", "install")

    @property
    def uses_torch(self):
        in_parts = any("torch" in each.code for each in self.parts)
        return self.has_torch_loader or self.combination is not None or in_parts

    @property
    def is_slow(self):
        """It imports torch in new interpreters."""
        return self.start_method != "fork" and self.uses_torch


def topic_of(seed):
    return TOPICS[seed % len(TOPICS)]


def plan_of(seed):
    rng, plan = random.Random(seed), Plan(seed, topic_of(seed))
    _choose_loader(plan, rng)
    _choose_tables(plan, rng)
    _choose_parts(plan, rng)
    _choose_shape(plan, rng)
    if plan.topic.feature == "resume":
        plan.saves_at = rng.randrange(2), rng.randrange(STEPS)
    else:
        _choose_events(plan, rng)
    return plan


def _weighted(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]


def _choose_loader(plan, rng):
    feature, lead = plan.topic
    loaders = {
        "auto": {"ringfeed.torch": 4, "ringfeed.Loader": 2, "install": 1},
        "resume": {"ringfeed.torch": 2, "ringfeed.Loader": 1},
    }.get(feature, {"loop": 4, "stock": 3, "ringfeed.torch": 3, "ringfeed.Loader": 2})
    if lead.needs_torch_loader or lead is PADDING:
        loaders = {k: v for k, v in loaders.items() if k not in ("loop", "ringfeed.Loader")}
    plan.loader, plan.shuffles = _weighted(rng, loaders), rng.random() < 0.7
    if plan.loader == "loop":
        return
    may_be_auto = plan.loader != "stock" and lead.auto == Promise.FULL
    workers = {0: 0 if lead.needs_workers else 4, 1: 1, 2: 4, "auto": int(may_be_auto)}
    plan.workers = "auto" if feature == "auto" else _weighted(rng, workers)
    if plan.workers == 0:
        return
    plan.is_persistent = rng.random() < (0.75 if plan.is_of_first_round else 0.4)
    if not lead.needs_fork and rng.random() < (0.04 if plan.has_torch_loader else 0.25):
        plan.start_method = rng.choice(["spawn", "forkserver"])
    plan.repeats_epoch = (
        feature == "auto" and plan.loader == "ringfeed.torch" and rng.random() < 0.2
    )


def _choose_tables(plan, rng):
    feature, lead = plan.topic
    # Where "auto" may fix the number or not, it need not choose alike with a table and without.
    may_add = not plan.is_auto or lead.auto == Promise.FULL
    if feature == "cache" or (may_add and rng.random() < 0.2):
        forms = {"dataset": 4, "batches": 1, "method": 3, "partial": 1}
        forms["lambda"] = int(plan.start_method == "fork")
        forms["function"] = 0 if "self" in lead.value else 6
        plan.cache = "dataset" if lead is PADDING else _weighted(rng, forms)
    may_add &= lead.share >= Promise.SAME
    if feature == "share" or (may_add and rng.random() < (0.3 if lead in CONTAINERS else 0.1)):
        plan.share = rng.choice(["dataset", "container", "make"])
    is_about_jobs = lead.name.endswith("of_the_job")
    if feature in ("cache", "share") and not plan.is_auto:
        plan.jobs = 2 if is_about_jobs or rng.random() < 0.25 else 1
    if is_about_jobs and plan.share:
        plan.share = "make"
    plan.is_named = rng.random() < (0.9 if plan.jobs == 2 else 0.1)


def _fits(part, plan):
    """As an addition. It may not excuse an error, which would hide what the others do."""
    is_able = (
        not part.needs_module
        and (plan.workers != 0 or not part.needs_workers)
        and (plan.has_torch_loader or not part.needs_torch_loader)
        and (plan.start_method == "fork" or not part.needs_fork)
        and (plan.start_method == "fork" or plan.has_torch_loader or "torch" not in part.code)
    )
    least_auto = Promise.FULL if plan.cache or plan.share else Promise.SAME
    return (
        is_able
        and part is not plan.topic.part
        and (not plan.share or part.share >= Promise.SAME)
        and (not plan.is_auto or part.auto >= max(least_auto, plan.topic.part.auto))
        and (plan.topic.feature != "resume" or part.resume == Promise.FULL)
    )


def _choose_parts(plan, rng):
    feature, lead = plan.topic
    others = rng.sample([each for each in PARTS if _fits(each, plan)], rng.randrange(4))
    if plan.share and not any(each in CONTAINERS for each in [lead, *others]):
        others.append(rng.choice(CONTAINERS[:3]))
    for part in [lead, *others]:
        may_be_cached = part.cache >= Promise.SAME and not (
            plan.cache == "function" and "self" in part.value
        )
        if feature == "cache" and part is lead:
            is_inner = True
        else:
            is_inner = (may_be_cached or not plan.cache) and rng.random() < 0.7
        (plan.inner if is_inner else plan.outer).append(part)


def _choose_shape(plan, rng):
    plan.layout = rng.choice(["script", "script", "helpers", "dataset"])
    if plan.topic.part is PADDING:
        plan.outer.clear()
        return
    # A worker of the stock loader has no way to end but by an Exception.
    can_stop = plan.loader != "stock" or plan.workers == 0
    plan.skips_bad_samples = bool(plan.cache) and can_stop and rng.random() < 0.1
    is_whole = plan.cache in ("dataset", "batches")
    needs_wrapper = plan.skips_bad_samples or (is_whole and plan.outer)
    plan.has_wrapper = bool(needs_wrapper or (plan.outer and rng.random() < 0.3))
    if plan.start_method == "fork" or plan.has_torch_loader:
        copies = 4 if plan.cache == "method" else 1
        plan.combination = _weighted(rng, {None: 10, "subset": 2, "concat": 2, "copy": copies})
    plan.changes_through_cache = is_whole and plan.combination is None and rng.random() < 0.3


def _choose_events(plan, rng):
    is_lead_changed = plan.is_of_first_round or rng.random() < 0.8
    for part in plan.parts:
        is_changed = is_lead_changed if part is plan.topic.part else rng.random() < 0.3
        if not part.changes or not is_changed:
            continue
        change, job = rng.choice(part.changes), rng.randrange(plan.jobs)
        if change.writes_shared and plan.share and plan.topic != ("share", part):
            continue  # Its error would hide the topic.
        is_in_shared_memory = plan.start_method != "fork" and "torch" in part.code
        is_a_race = (change.reaches_workers or is_in_shared_memory) and plan.workers != 0
        if not is_a_race and rng.random() < 0.4:
            epoch, step = rng.randrange(2), rng.randrange(STEPS // 2)
        else:
            epoch, step = 0 if job == 1 and rng.random() < 0.7 else rng.choice([1, 1, 2]), None
        plan.events.append(Event(part, change, job, epoch, step))
        plan.epochs = max(plan.epochs, epoch + (2 if step is None else 3))

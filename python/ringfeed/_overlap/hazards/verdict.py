"""Which touches lie on which side of a marked call, and what follows from that."""

import collections
import functools
import itertools
import sys
import types
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ..._errors import is_interruption
from ..._fingerprint import Fingerprint
from ..._fingerprint.bytecode import NEWEST_PYTHON
from ..._fingerprint.libraries import is_users_file
from ..._fingerprint.walk import forget_classes
from .calls import Calls, UnreadableError
from .instructions import (
    Instruction,
    augmentations,
    follows_from_key,
    instructions_of,
    names_tested,
    names_the_process,
)
from .interpreter import Interpreter
from .things import ABSENT, READS, Body, How, Object, Step, Touch, World, union

_WRITES = How.STORE, How.GROW, How.ADD, How.CHANGE
_MAY_BE_EMPTY = types.NoneType, bool, int, float, str, bytes, tuple, list, dict, set


class SetUp(NamedTuple):
    """An attribute that is harmless only if it is assigned just once."""

    name: str
    get: Callable[[], object]
    is_done: bool
    """Whether it has been assigned before any sample runs."""


@dataclass
class Verdict:
    hazard: str | None = None
    """Why the samples must run one at a time, and the remedy."""
    changed: str | None = None
    """Names something lasting that a sample may change, so that the sample must run just once."""
    counted: str | None = None
    """Names a count on both sides of a call, if a sample changes only what no sample reads."""
    changed_late: str | None = None
    """The same for code after a call, which must then run in the samples' order."""
    calls_once: bool = False
    """Whether no marked call can follow another."""
    may_skip_call: bool = False
    """Whether something outside the program may decide which call is a sample's first."""
    writes_in_c: bool = False
    """Whether a library may write a file, with no audit event, before a sample's turn."""
    set_up: list[SetUp] = field(default_factory=list)
    waiting: dict[int, types.CodeType] = field(default_factory=dict)
    """The code that may lead to a marked call, by id()."""

    def unforeseen_in(self, frame: types.FrameType | None) -> str | None:
        """Names a function on a suspended sample's stack that was not known to lead to a call."""
        while frame is not None:
            code = frame.f_code
            if id(code) not in self.waiting:
                if is_users_file(code.co_filename):
                    return code.co_name
                self.waiting[id(code)] = code
            frame = frame.f_back
        return None


class _Dataset(Protocol):
    def __getitem__(self, index: object, /) -> Awaitable[object]: ...
    def __getitems__(self, indices: object, /) -> Awaitable[object]: ...


# These are interpreted, and never run. repr() stands for all that reads the sample.
async def _one(waiting: _Dataset, index: object, collate: Callable[[object], object]) -> None:
    repr(await waiting[index])
    collate(index)


async def _many(waiting: _Dataset, index: object, collate: Callable[[object], object]) -> None:
    repr(await waiting.__getitems__(index))
    collate(index)


def judge(
    waiting: Sequence[object],
    others: Sequence[object],
    collate_fn: object,
    is_batched: bool,
    found: Fingerprint,
) -> Verdict:
    """`waiting` has the dataset's parts that mark a call. The `others` always run in their turn,
    and so does `collate_fn`, by when the next batch's samples may have begun."""
    if sys.version_info[:2] > NEWEST_PYTHON:
        return Verdict("this ringfeed cannot check the code of so new a Python; upgrade ringfeed")
    try:
        world, read = World(found), _many if is_batched else _one
        assert isinstance(read, types.FunctionType)
        roots = [Body(world.function(read), False) for _ in range(2)]
        for root, parts in zip(roots, (waiting, others), strict=True):
            is_alone = len(waiting) + len(others) == 1
            named = (world.lift(p, "dataset" if is_alone else type(p).__name__) for p in parts)
            root.scope.cells["waiting"].things = union(named)
            world.due[root] = None
        roots[1].scope.cells["collate"].things = world.lift(collate_fn, "collate_fn")
        Interpreter(Calls(world, roots)).run()
        return _Order(*roots).verdict(world)
    except UnreadableError as error:
        return Verdict(f"{error}; move that into the marked function")
    except Exception as error:
        if is_interruption(error):
            raise
        return Verdict(f"the samples' code could not be checked ({error!r}); please report that")
    finally:
        forget_classes()


def _steps_under(steps: Iterable[Step]) -> list[Step]:
    """The steps, and those of all that they call outside marked functions."""
    found = list(steps)
    seen: set[Body] = set()
    for step in found:
        for body in step.callees - seen:
            seen.add(body)
            found += body.steps.values()
    return found


def _reach(starts: Iterable[int], ways: Callable[[int], Iterable[int]]) -> set[int]:
    found = set(starts)
    pending = list(found)
    while pending:
        new = set(ways(pending.pop())) - found
        found |= new
        pending += new
    return found


def _next_of(instruction: Instruction, with_handler: bool = True) -> list[int]:
    handlers = [instruction.handler] if with_handler and instruction.handler is not None else []
    ways = instruction.ways[:1] if instruction.begins_try and not with_handler else instruction.ways
    return [at for at, _ in ways] + handlers


def _code_of(body: Body) -> list[Instruction]:
    return instructions_of(body.function.code)


class _Order:
    def __init__(self, root: Body, in_turn: Body) -> None:
        self._root = root
        self._in_turn = _steps_under(in_turn.steps.values())
        every = _steps_under(root.steps.values())
        self._calls = [each.marked for each in every if each.marked]
        self._in_calls = _steps_under(self._calls)
        self._bodies = {root, in_turn}.union(
            *(each.callees for each in (*every, *self._in_turn, *self._in_calls))
        )
        self._waiting: set[Body] = set()
        while new := {
            body
            for body in self._bodies - self._waiting
            if not body.is_in_call and any(map(self._waits, body.steps.values()))
        }:
            self._waiting |= new
        self._skipping: dict[tuple[Body, bool], bool] = {}

    def verdict(self, world: World) -> Verdict:
        early, late = self._sides()
        milder = {step: touches for body in self._bodies for step, touches in self._milder(body)}

        def touches_in(steps: Iterable[Step]) -> set[Touch]:
            found = {each for step in steps for each in milder.get(step, step.touches)}
            return found | _changed_wholes(found, world.parts)

        before, after, inside = map(touches_in, (early, late, self._in_calls))
        after = _recast(after, How.READ, How.FILL)
        verdict = Verdict(waiting={id(b.function.code): b.function.code for b in self._waiting})
        set_up = self._set_up
        changed = _order_matters(before | after) - set_up
        verdict.changed = _first(changed | _counts(before | after))
        verdict.counted = None if changed else _first(_counts(before) & _counts(after))
        verdict.changed_late = _first(_order_matters(after) - set_up)
        after |= touches_in(self._in_turn) | {Touch(world.process, None, How.READ)}

        held = _clashes(before, after) | _clashes(after, before) | _clashes(before, inside)
        held |= _clashes({each for each in inside - set_up if each.thing.package}, after)
        held |= {each for body in self._bodies if body.is_in_call for each in _numberings(body)}
        held |= _left_on_server(early, late, world.server)
        # A sample that makes no call runs to its end, while earlier samples wait.
        skipped = self._first_steps() if self._skips(self._root, False) else []
        # If such a sample draws, it is made again, and would be counted twice.
        reordered = _order_matters(touches_in(skipped)) | _counts(touches_in(skipped))
        verdict.set_up = [self._watch(each) for each in (held | reordered) & set_up]
        if name := _first(held - set_up):
            verdict.hazard = (
                f"a sample uses {name} on both sides of a marked call, or in the call too, and "
                "may change it, so other samples could get in between; use it on one side only, "
                "or give each sample its own"
            )
        elif name := _first(reordered - set_up):
            verdict.hazard = (
                f"a sample that makes no marked call may change {name} before its turn; call the "
                "marked function in every sample, and look for a local copy inside that function"
            )
        verdict.writes_in_c = any(each.writes_in_c for each in (*early, *self._in_calls))
        verdict.calls_once = not any(each.marked for each in late)
        verdict.may_skip_call = self._may_skip_call(set(early))
        return verdict

    def _watch(self, store: Touch) -> SetUp:
        get = functools.partial(store.thing.peek, str(store.name))
        bodies = (b for b in self._bodies if any(store in s.touches for s in b.steps.values()))
        is_per_process = any(names_the_process(each.function.code) for each in bodies)
        value = get()
        is_empty = value is ABSENT or (type(value) in _MAY_BE_EMPTY and not value)
        return SetUp(store.thing.spell(store.name), get, not is_empty and not is_per_process)

    def _milder(self, body: Body) -> Iterator[tuple[Step, set[Touch]]]:
        """The steps that do less than they seem to, as they fill a memo or keep a count."""
        steps = body.steps
        for memo, fill, asks in _memo_fills(body):
            if isinstance(memo.value, list):  # The fill leaves a list's length as it was.
                yield steps[fill], _recast(steps[fill].touches, How.LOOK_UP, How.STORE)
                continue
            # If the value depends on which sample comes first, so does the answer to the question.
            is_alike = follows_from_key(_code_of(body), fill) and not _numbers(body, memo, fill)
            for at in (*asks, fill):
                touches = _recast(steps[at].touches, How.GROW, How.STORE)
                yield steps[at], _recast(touches, How.LOOK_UP, How.ASK) if is_alike else touches
        for load, store in augmentations(_code_of(body)):
            if store in steps and not self._waits_between(body, load, store):
                yield steps[load], set()
                yield steps[store], _recast(steps[store].touches, How.ADD, How.STORE, How.CHANGE)

    def _waits_between(self, body: Body, first: int, last: int) -> bool:
        return any(self._waits(step) for at, step in body.steps.items() if first < at < last)

    def _waits(self, step: Step) -> bool:
        return step.marked is not None or not step.callees.isdisjoint(self._waiting)

    def _sides(self) -> tuple[list[Step], list[Step]]:
        """The steps that may come before a marked call, and those that may come after one."""
        early, late, own = [], [], []
        for body in self._waiting:
            code, steps = _code_of(body), body.steps
            previous = collections.defaultdict(list)
            for at in steps:
                for each in _next_of(code[at]):
                    previous[each].append(at)
            waits = [at for at, step in steps.items() if self._waits(step)]
            twice = {at for at in waits if steps[at].repeats}
            before = _reach((each for at in waits for each in previous[at]), previous.__getitem__)
            ways = functools.partial(lambda code, at: _next_of(code[at]), code)
            after = _reach((each for at in waits for each in ways(at)), ways)
            early += [steps[at] for at in before | twice]
            late += [steps[at] for at in after | twice]
            own += [Step(steps[at].touches) for at in waits]
        return _steps_under(early) + own, _steps_under(late) + own

    def _may_pass(self, step: Step, may_loops_be_empty: bool) -> bool:
        """Whether the step may end with no marked call."""
        if not self._waits(step):
            return True
        if step.repeats:
            return may_loops_be_empty
        callees = (self._skips(each, may_loops_be_empty) for each in step.callees)
        return step.calls_library or any(callees)

    def _skips(self, body: Body, may_loops_be_empty: bool) -> bool:
        """Whether the body may return with no marked call, and with no exception on the way."""
        key = body, may_loops_be_empty
        if body in self._waiting and key not in self._skipping:
            self._skipping[key] = False  # In case of recursion.
            reached = self._until_call(body, may_loops_be_empty, with_handlers=False)
            self._skipping[key] = any(_code_of(body)[at].is_return for at in reached)
        return self._skipping.get(key, True)

    def _until_call(self, body: Body, may_loops_be_empty: bool, with_handlers: bool) -> set[int]:
        """The instructions up to the first marked call."""
        code = _code_of(body)

        def ways(at: int) -> Iterator[int]:
            is_looping = code[at].name == "FOR_ITER" and not may_loops_be_empty
            if self._may_pass(body.steps[at], may_loops_be_empty):
                for each in [at + 1] if is_looping else _next_of(code[at], with_handlers):
                    yield each
                    if each <= at and code[each].name == "FOR_ITER":  # One round made no call.
                        yield from _next_of(code[each], False)

        return _reach([0], ways)

    def _first_steps(self) -> list[Step]:
        return _steps_under(
            Step(each.touches, each.callees - self._waiting) if each.callees else each
            for steps in self._steps_until_call(False)
            for each in steps
        )

    def _steps_until_call(self, may_loops_be_empty: bool) -> Iterator[list[Step]]:
        """For each body on the way to a sample's first marked call."""
        bodies = [self._root]
        for body in bodies:
            reached = self._until_call(body, may_loops_be_empty, may_loops_be_empty)
            steps = [body.steps[at] for at in reached]
            bodies += set().union(*(each.callees & self._waiting for each in steps)) - set(bodies)
            yield steps

    def _may_skip_call(self, early: set[Step]) -> bool:
        groups = list(self._steps_until_call(True))
        has_choice = any(sum(map(self._waits, steps)) > 1 for steps in groups)
        if not has_choice and not self._skips(self._root, True):
            return False
        deciding = [each for steps in groups for each in steps if each in early]
        deciding = _steps_under(each for each in deciding if not self._waits(each))
        written = {
            (each.thing, each.name)
            for body in self._bodies
            for step in body.steps.values()
            for each in step.touches
            if each.how in _WRITES and (each.name is None or each not in self._set_up)
        }
        touched = {(each.thing, each.name) for step in deciding for each in step.touches}
        return any(each.looks_outside for each in deciding) or not written.isdisjoint(touched)

    @functools.cached_property
    def _set_up(self) -> set[Touch]:
        """Assignments like the opening of a file on first use: in a function that assigns an
        attribute which some code tests."""
        tested = set().union(*(names_tested(each.function.code) for each in self._bodies))
        found: dict[bool, set[Touch]] = {True: set(), False: set()}
        for body in self._bodies:
            touches = (each for step in body.steps.values() for each in step.touches)
            stores = {each for each in touches if each.how is How.STORE and each.name}
            found[any(each.name in tested for each in stores)] |= stores
            found[False] |= set(self._stores_after_waits(body))
        return {each for each in found[True] - found[False] if each.thing.value is not ABSENT}

    def _stores_after_waits(self, body: Body) -> Iterator[Touch]:
        """In `if self.x is None: self.x = fetch()`, every started sample would find None."""
        first_reads: dict[Touch, int] = {}
        for at, step in sorted(body.steps.items()) if body in self._waiting else ():
            for each in step.touches:
                read = first_reads.setdefault(each._replace(how=How.READ), at)
                if each.how is How.STORE and self._waits_between(body, read, at):
                    yield each


def _memo_fills(body: Body) -> Iterator[tuple[Object, int, list[int]]]:
    """Stores that replace nothing, as in `if key not in memo: memo[key] = ...`. Gives the memo, the
    store, and the questions."""
    code = _code_of(body)
    stores = collections.defaultdict(list)
    for at, step in body.steps.items():
        for each in step.touches:
            if each.how is How.STORE and each.name is None:
                if each._replace(how=How.ASK) in step.touches:  # This is setdefault().
                    yield each.thing, at, []
                else:
                    stores[each.thing].append(at)
    for thing, (store, *others) in stores.items():
        ask = Touch(thing, None, How.ASK)
        asks = [at for at, step in body.steps.items() if ask in step.touches and at < store]
        ways = functools.partial(lambda s, at: [] if at == s else _next_of(code[at], False), store)
        is_asked = any(code[at].is_return for at in _reach(asks, ways))
        if not others and (is_asked or body.function.code.co_name == "__missing__"):
            yield thing, store, asks


def _numbers(body: Body, memo: Object, fill: int) -> bool:
    """Whether the memo is measured on the way to the fill, as in `ids[word] = len(ids)`."""
    code = _code_of(body)
    run = itertools.takewhile(lambda at: len(code[at].ways) == 1, range(fill, -1, -1))
    steps = _steps_under(body.steps[at] for at in run if at in body.steps)
    hows = {each.how for step in steps for each in step.touches if each[:2] == (memo, None)}
    return How.READ in hows and How.CHANGE not in hows  # The latter makes room, in a cache.


def _numberings(body: Body) -> set[Touch]:
    """No lock can put the numberings of marked calls in order."""
    fills = [(memo, at) for memo, at, _ in _memo_fills(body)]
    fills += [(e.thing, at) for at, s in body.steps.items() for e in s.touches if e.how is How.GROW]
    return {Touch(memo, None, How.GROW) for memo, at in fills if _numbers(body, memo, at)}


def _left_on_server(early: list[Step], late: list[Step], server: Object) -> set[Touch]:
    """What a marked call may write to a server for another, later call. A retry is no other."""

    def calls_that(steps: list[Step], *hows: How) -> set[Step]:
        wanted = {Touch(server, None, how) for how in hows}
        calls = (each.marked for each in steps if each.marked)
        return {call for call in calls if any(wanted & s.touches for s in _steps_under([call]))}

    sending, asking = calls_that(early, How.CHANGE), calls_that(late, How.CHANGE, How.READ)
    return {Touch(server, None, How.CHANGE) for each in sending if asking - {each}}


def _recast(touches: set[Touch], new: How, *old: How) -> set[Touch]:
    return {each._replace(how=new) if each.how in old else each for each in touches}


def _changed_wholes(touches: set[Touch], parts: Mapping[Object, set[int]]) -> set[Touch]:
    """A change to one transform is a change to the Compose that holds the transform."""
    writes = (each for each in touches if each.how in _WRITES and not each.thing.is_users)
    changed = {id(e.thing.value) for e in writes if e.thing.value is not ABSENT and not e.name}
    return {Touch(whole, None, How.CHANGE) for whole, held in parts.items() if changed & held}


def _counts(touches: set[Touch]) -> set[Touch]:
    return {each for each in touches if each.how is How.ADD}


def _order_matters(touches: set[Touch]) -> set[Touch]:
    """The changes to objects that one run of this code would show to the next."""
    changes = {each for each in touches if each.how in _WRITES and each.thing.package}
    return _clashes(changes, touches)


def _clashes(first: set[Touch], second: set[Touch]) -> set[Touch]:
    """The changes among the first touches that the second could see."""
    seen, surveyed = collections.defaultdict(set), set()
    for each in second:
        if each.how is not How.ADD and (each.how is not How.STORE or each.name is None):
            seen[each.thing].add(each.name)
        if each.how not in (How.LOOK_UP, How.GROW, How.ADD) and each.name is None:
            surveyed.add(each.thing)
    return {
        each
        for each in first
        if each.how not in READS and each.thing in (surveyed if each.how is How.GROW else seen)
        if each.name is None or not seen[each.thing].isdisjoint((None, each.name))
    }


def _first(touches: Iterable[Touch]) -> str | None:
    names = (each.thing.spell(each.name) for each in touches)
    return min(names, key=lambda name: (not name, len(name), name), default=None)

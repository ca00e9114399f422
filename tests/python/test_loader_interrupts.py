"""The interrupt sweep: Ctrl-C, and a handler that saves, at each bytecode of iter() and next().

A signal can land only at some bytecodes, and which depends on Python's version, so all are tried.
`make test` takes a seeded sample. `make verify` takes them all where there are no workers, and ten
times the sample where each try has to start some.
"""

import collections
import contextlib
import functools
import gc
import itertools
import json
import multiprocessing
import os
import pickle
import random
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch_helpers import Samples, seed_all

import ringfeed
from ringfeed._processes import fork_servers
from ringfeed.torch import DataLoader

IS_FULL = "RINGFEED_TEST_FULL" in os.environ
EPOCHS = 2
SWEPT = tuple(str(Path(each.__file__).parent) for each in (ringfeed, torch.utils.data))


class Shuffler:
    """A sampler whose state is ahead of the loader's in the middle of a batch."""

    def __init__(self):
        self.place = self.epoch = 0

    def __iter__(self):
        order = random.Random(self.epoch).sample(range(12), 12)
        while self.place < 12:
            self.place += 1
            yield order[self.place - 1]
        self.place, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Rewinding(Shuffler, torch.utils.data.IterableDataset):
    pass


class Stateless(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from range(7)


def with_a_draw(index):
    return index * 1000 + random.randrange(1000)


def as_a_set(samples):
    return {int(each) for each in samples}  # So that the trainer has to unpickle it.


def with_ballast(samples):
    return torch.tensor(samples), torch.zeros(100_000)  # Too large for the trainer to copy ahead.


KEPT = {"num_workers": 2, "persistent_workers": True}
CASES = {
    "shuffled": lambda: DataLoader(Samples(12, with_a_draw), 2, True, **KEPT),
    "stateful sampler": lambda: DataLoader(
        range(12), 2, sampler=Shuffler(), num_workers=1, collate_fn=as_a_set
    ),
    "stream": lambda: DataLoader(Rewinding(), 5, **KEPT),
    "numpy": lambda: ringfeed.Loader(Samples(12, with_a_draw), 2, shuffle=True, **KEPT),
    "auto": lambda: DataLoader(Samples(12, with_a_draw), 2, True, **KEPT | {"num_workers": "auto"}),
    "auto, stateful sampler": lambda: DataLoader(
        Samples(12, with_a_draw), 2, sampler=Shuffler(), num_workers="auto"
    ),
    "device": lambda: DataLoader(range(12), 2, True, device="host", **KEPT),
    "device, by its thread": lambda: DataLoader(
        range(12), 2, True, device="host", collate_fn=with_ballast, **KEPT
    ),
    "no workers, sampler": lambda: DataLoader(range(12), 3, sampler=Shuffler()),
    "no workers, stream": lambda: DataLoader(Rewinding(), 3),
    "no workers, stateless stream": lambda: DataLoader(Stateless(), 2),
    "no workers, numpy": lambda: ringfeed.Loader(range(12), 3, shuffle=True, num_workers=0),
}


@functools.cache
def is_swept(file, name):
    """The loader's code, torch's, and this file's samplers and datasets."""
    if file == __file__:
        return name in ("__iter__", "state_dict")
    # A walk only reads, and has more bytecodes than all the rest.
    if "_fingerprint" in file and not IS_FULL:
        return False
    # A stock loader leaves this behind for SIGCHLD. It runs as waitpid() returns, where an
    # exception makes multiprocessing itself lose the child's status.
    return file.startswith(SWEPT) and file != torch.utils.data._utils.signal_handling.__file__


def only_reads(point):
    """Walks and reports have most of the bytecodes, and recur more often as tracing slows them."""
    (file, _, _), _ = point
    return "_fingerprint" in file or file.endswith(("report.py", "verdict.py"))


@contextlib.contextmanager
def at_each_bytecode(visit, only=None):
    """Calls `visit((function, offset))` in the swept functions, or in `only` those."""
    pid = os.getpid()

    def trace(frame, *_):
        if os.getpid() != pid:
            return sys.settrace(None)
        code = frame.f_code
        function = code.co_filename, code.co_firstlineno, code.co_name
        if not (is_swept(code.co_filename, code.co_name) if only is None else function in only):
            return None

        def step(frame, event, _):
            if os.getpid() != pid:
                return sys.settrace(None)
            if event == "opcode":
                visit((function, frame.f_lasti))

        frame.f_trace = step  # Python 3.12 and later report opcodes only if this is set first.
        frame.f_trace_opcodes = True
        return step

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def plain(batch):
    if isinstance(batch, tuple):
        return batch[0].tolist()
    return sorted(batch) if isinstance(batch, set) else batch.tolist()


@functools.lru_cache
def as_json(pickled):
    """Neighbouring bytecodes give one state, and pickle shows that far sooner than JSON does."""
    return json.dumps(pickle.loads(pickled))


class Job:
    """Two epochs, perhaps from a checkpoint. A call that is interrupted is made again."""

    def __init__(self, make, checkpoint=None):
        seed_all(0 if checkpoint is None else 99)
        self.loader = make()
        self.epoch, self.seen = 0, []
        if checkpoint is not None:
            self.epoch, self.seen, state = json.loads(checkpoint)
            self.loader.load_state_dict(state)

    def checkpoint(self):
        return as_json(pickle.dumps([self.epoch, self.seen, self.loader.state_dict()]))

    def run(self, around=lambda call: contextlib.nullcontext(), interrupted=None):
        def call(name, function, argument):
            while True:
                try:
                    with around(name):
                        return function(argument)
                except KeyboardInterrupt:
                    interrupted()

        with contextlib.closing(self.loader):
            while self.epoch < EPOCHS:
                batches = call("iter", iter, self.loader)
                while (batch := call("next", lambda each: next(each, None), batches)) is not None:
                    self.seen.append(plain(batch))
                self.epoch += 1
        return self.seen


class Sweep:
    def __init__(self, case):
        self.make = CASES[case]
        self.chance = random.Random(case)
        self.has_workers = not case.startswith("no workers")
        self.expected = Job(self.make).run()
        job, halfway = Job(self.make), []
        job.run(lambda _: contextlib.nullcontext(halfway.append(job.checkpoint())))
        self.starts = [None, halfway[2]]
        self.checkpoints = set()

    def sample(self, things, most):
        things = sorted(things)
        self.chance.shuffle(things)
        if self.has_workers:
            return things[: 10 * most if IS_FULL else most]
        return things if IS_FULL else things[: 3 * most]

    def sample_points(self, points, most):
        reading = set(filter(only_reads, points)) if IS_FULL else set()
        return self.sample(points - reading, most) + self.sample(reading, most)[: 2 * most]

    def check_checkpoints(self, most):
        assert len(self.checkpoints) > 1
        for checkpoint in self.sample(self.checkpoints, most):
            assert Job(self.make, checkpoint).run() == self.expected


@pytest.fixture(params=CASES)
def sweep(request):
    return Sweep(request.param)


@pytest.mark.timeout(7200 if IS_FULL else 180)
def test_a_handler_can_save_at_any_point(sweep):
    def save(point):
        if point not in passed and (IS_FULL or sweep.chance.random() < 0.02):
            sweep.checkpoints.add(job.checkpoint())
        if only_reads(point):
            passed.add(point)

    passed = set()
    for start in sweep.starts:
        job = Job(sweep.make, start)
        assert job.run(lambda _: at_each_bytecode(save)) == sweep.expected
    sweep.check_checkpoints(12)


@pytest.mark.timeout(7200 if IS_FULL else 180)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_after_ctrl_c_at_any_point_it_can_go_on_or_be_resumed(sweep):
    for start in sweep.starts:
        points = collections.defaultdict(set)
        Job(sweep.make, start).run(lambda name, found=points: at_each_bytecode(found[name].add))
        left = {
            name: sweep.sample_points(points[name], most)
            for name, most in (("iter", 8), ("next", 60))
        }
        while any(left.values()):
            interrupt_once_in_each_call(sweep, start, left)
    sweep.check_checkpoints(10)


def interrupt_once_in_each_call(sweep, start, left):
    """At the first point reached of a few that are `left`, so that rare ones get their turn."""
    job = Job(sweep.make, start)
    targets = {name: set(points[-32:]) for name, points in left.items()}
    reached = []
    is_retry = False

    def around(name):
        nonlocal is_retry

        def visit(point):
            if point in targets[name] and sweep.chance.random() < 0.7:
                targets[name].remove(point)
                reached.append((name, point))
                raise KeyboardInterrupt

        was_retry, is_retry = is_retry, False
        functions = {function for function, _ in targets[name]}
        return contextlib.nullcontext() if was_retry else at_each_bytecode(visit, functions)

    def interrupted():
        nonlocal is_retry
        is_retry = True
        sweep.checkpoints.add(job.checkpoint())

    assert job.run(around, interrupted) == sweep.expected, reached
    for name, points in left.items():
        hits = [point for each, point in reached if each == name]
        # Some are on paths that only certain timings take.
        left[name] = [each for each in points if each not in hits] if hits else points[:-4]


def test_ctrl_c_just_after_the_fork_server_has_started_leaves_no_process(monkeypatch):
    start = fork_servers.ForkedServer.__init__

    def start_and_interrupt(server, job):
        start(server, job)
        raise KeyboardInterrupt

    monkeypatch.setattr(fork_servers.ForkedServer, "__init__", start_and_interrupt)
    with contextlib.closing(CASES["auto"]()) as loader, pytest.raises(KeyboardInterrupt):
        iter(loader)
    gc.collect()
    assert multiprocessing.active_children() == []


def test_real_signals_in_a_busy_loop_lose_no_batch():
    def interrupt(_, frame):
        if frame.f_code.co_filename != __file__:  # In these lines, the loss would be the test's.
            raise KeyboardInterrupt

    chance, seen, interruptions = random.Random(0), [], 0
    previous = signal.signal(signal.SIGVTALRM, interrupt)
    with ringfeed.Loader(range(20_000), None, shuffle=True, num_workers=2) as loader:
        batches = iter(loader)
        try:
            while len(seen) < 20_000:
                try:
                    signal.setitimer(signal.ITIMER_VIRTUAL, chance.uniform(1e-5, 1e-3))
                    for index in itertools.islice(batches, min(1000, 20_000 - len(seen))):
                        seen.append(index)
                except KeyboardInterrupt:
                    interruptions += 1
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, previous)
    assert sorted(seen) == list(range(20_000))
    assert interruptions > 0

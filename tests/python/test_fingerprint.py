"""Equal programs have equal fingerprints, and others do not."""

import collections
import dataclasses
import enum
import functools
import logging
import mmap
import os
import pathlib
import re
import signal
import sqlite3
import threading
import types

import numpy as np
import pytest
import torch
from helpers import run_python
from table_helpers import write

import ringfeed
from ringfeed._fingerprint import CALLED, WHOLE, fingerprint_of, spell
from ringfeed._fingerprint.bytecode import usage_of


def fingerprint(value, reads=WHOLE):
    return fingerprint_of({"": (value, reads)})


@dataclasses.dataclass
class Box:
    size: object


@dataclasses.dataclass(slots=True)
class Slotted:
    size: object


class Mode(enum.Enum):
    A = 0
    B = 1


class Plain:
    pass


class Options(dict):
    __getattr__ = dict.__getitem__


def circle(number):
    box = Box([number])
    box.size.append(box)
    return box


def with_default(number):
    return lambda each=number: each


def values_of(settings):
    return lambda: list(vars(settings))


MAKERS = {
    "numbers": lambda n: (n, 2**70 + n, n / 2, complex(n), np.float32(n), range(n)),
    "types": lambda n: (1, True, 1.0)[n],
    "sets": lambda n: {"a", "b", str(n), frozenset({n})},
    "order": lambda n: {"a": 0, "b": 0} if n else {"b": 0, "a": 0},
    "mappings": lambda n: [collections.OrderedDict(a=n), collections.Counter([n]), Options(a=n)],
    "a deque": lambda n: collections.deque([n]),
    "records": lambda n: [Box(n * (each == 1999)) for each in range(2000)],
    "slots": lambda n: [[Slotted(n)], Slotted(0)],
    "a circle": circle,
    "which are the same": lambda n: (pair := [Plain(), Plain()], [[pair[n]] * 300]),
    "many arrays": lambda n: [(np.full(2, n * (i == 299)), torch.ones(1)) for i in range(300)],
    "many tensors": lambda n: [torch.full((2,), n * (i == 299)) for i in range(300)],
    "an enum": Mode,
    "paths": lambda n: [pathlib.Path(str(n))],
    "a pattern": lambda n: re.compile(str(n)),
    "an array": lambda n: np.full((300, 300), n).T,
    "a shape": lambda n: np.zeros(4).reshape(n + 1, -1),
    "objects": lambda n: np.array([[n], "a"], object),
    "a mask": lambda n: np.ma.masked_equal([0, 1], n),
    "a tensor": lambda n: torch.full((2, 3), n, dtype=torch.bfloat16).T,
    "a sparse tensor": lambda n: torch.tensor([n, 1]).to_sparse(),
    "a module": lambda n: torch.nn.Sequential(torch.nn.Dropout(n / 2)),
    "bytes": lambda n: (bytearray([n]), memoryview(bytes(1))),
    "a closure": lambda n: lambda: n,
    "attributes' order": lambda n: values_of(types.SimpleNamespace(**MAKERS["order"](n))),
    "a default": with_default,
    "code": lambda n: eval(f"lambda: {n}"),
    "a partial": lambda n: functools.partial(max, n),
    "a method": lambda n: Box(n).__repr__,
    "a memoised function": lambda n: functools.lru_cache(lambda: n),
    "a decorated function": lambda n: torch.no_grad()(lambda: n),
    "a library's function": lambda n: (np.add, np.sum)[n],
    "a class": lambda n: type("Kind", (), {"size": n})(),
    "a shared list": lambda n: ringfeed.share([{"a": n}]),
    "a cache": lambda n: ringfeed.cache(lambda: n),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_it_goes_by_value(kind):
    first, again, other = (fingerprint(MAKERS[kind](each)) for each in (0, 0, 1))
    assert first.digest == again.digest != other.digest and not first.unknown


@pytest.mark.parametrize(
    "wrap", [lambda each: each, staticmethod, property, functools.partialmethod, torch.no_grad()]
)
def test_the_users_function_counts_in_a_librarys_class(wrap, monkeypatch):
    digests = []
    for size in (0, 0, 1):
        monkeypatch.setattr(torch.nn.Dropout, "extra_repr", wrap(with_default(size)))
        digests.append(fingerprint(torch.nn.Dropout()).digest)
    assert digests[0] == digests[1] != digests[2]


PROGRAM = """
    import argparse, multiprocessing, sys, numpy as np
    from ringfeed._fingerprint import BY_INDEX, fingerprint_of
    class Data:
        def __init__(self):
            self.classes = {{"cat", "dog", "bird", "fish"}}
            self.args = argparse.Namespace(size={size}, rank={rank})
            self.rng = np.random.default_rng()
        def __getitem__(self, index):
            import json
            return self.rng.random(self.args.size), sorted(self.classes), index in {{"a", "b", "c"}}
    {before}
    print(fingerprint_of({{"": (Data(), BY_INDEX)}}).digest.hex())
"""


def test_it_is_the_same_in_any_process():
    first = run_python(PROGRAM.format(size=1, rank=0, before=""), PYTHONHASHSEED="1")
    again = run_python(PROGRAM.format(size=1, rank=1, before="import json"), PYTHONHASHSEED="2")
    assert first == again != run_python(PROGRAM.format(size=2, rank=0, before=""))


@pytest.mark.parametrize(
    ("source", "paths"),
    [
        ("self.a.b", "a.b"),
        ("f(self)", ""),
        ("self.a(x, g(y), k=1)", "a.__call__"),
        ("f(x, self.a)(y)", "a"),
        ("f(k=self.a)", "a"),
        ("f(*self.a)", "a"),
        ("self.a[f(x) + 1].b", "a.__getitem__"),
        ("x[self.a]", "a"),
        ("(self.a + x)[0]", "a"),
        ("x % len(self)", "__len__"),
        ("[self.a for _ in x]", "a"),
        ("(lambda: self.a.b)", "a.b"),
        ("x if self.a is None else y", "a.?"),
        ("self.a or x", "a"),
        ("self.a += 1", "a.="),
        ("self.a[x] = 1", "a.="),
        ("self.a[x] += 1", "a.="),
        ("x.b = self.a", "a"),
        ("x[0] = self.a", "a"),
        ("super().a(x)", "^a"),
        ("eval(x)", ""),
    ],
)
def test_the_uses_of_a_variable_are_read_from_its_code(source, paths):
    names = {}
    statement = source if " = " in source or "+=" in source else f"return {source}"
    exec(f"class Kind:\n def method(self, x, y): {statement}", names)
    reads = usage_of(names["Kind"].method.__code__).variables["self"]
    assert {".".join(each) for each in reads} == {paths}


def test_generators_count_by_their_place_and_locks_by_their_type():
    def make(seed):
        steps = [Box(np.random.default_rng(seed))]
        return types.SimpleNamespace(
            steps=steps, lock=threading.Lock(), log=logging.getLogger(str(seed))
        )

    found = fingerprint(make(0))
    assert found.digest == fingerprint(make(1)).digest and not found.unknown
    assert [spell(place) for place, _ in found.generators] == ["steps[0].size"]


def test_a_generator_is_found_behind_any_number_of_objects():
    rows = [Box(each) for each in range(20_000)] + [Box([{"a": np.random.default_rng()}])]
    assert len(fingerprint(rows).generators) == 1


def database(path):
    return sqlite3.connect(path.with_suffix(".db"))


OPENERS = {
    "a file": lambda path: open(path, "rb"),  # noqa: SIM115
    "a map": lambda path: np.memmap(path, mode="r")[1:],
    "a bare map": lambda path: mmap.mmap(os.open(path, os.O_RDONLY), 0, access=mmap.ACCESS_READ),
}


@pytest.mark.parametrize("kind", OPENERS)
def test_an_open_file_counts_by_its_path_and_time(kind, tmp_path):
    train, valid = tmp_path / "train", tmp_path / "valid"
    write(train, "aa"), write(valid, "aa")
    first = fingerprint(held := OPENERS[kind](train))
    assert first.digest == fingerprint(OPENERS[kind](train)).digest and not first.unknown
    assert first.digest != fingerprint(OPENERS[kind](valid)).digest and first.is_unchanged()
    write(train, "ab")
    assert first.digest != fingerprint(held).digest and not first.is_unchanged()


def test_a_database_counts_by_its_file(tmp_path):
    first, again, other = (fingerprint(database(tmp_path / each)) for each in "aab")
    assert first.digest == again.digest != other.digest and not first.unknown


def test_the_working_directory_and_the_variables_that_are_named_count(tmp_path, monkeypatch):
    first = fingerprint(lambda: (os.environ.get("SPLIT"), os.getenv("FOLD")), CALLED)
    monkeypatch.setenv("RANK", "1")
    assert first.is_unchanged()
    for name in ("SPLIT", "FOLD"):
        with monkeypatch.context() as patch:
            patch.setenv(name, "1")
            assert not first.is_unchanged()
    monkeypatch.chdir(tmp_path)
    assert not first.is_unchanged()


def test_a_librarys_named_members_count_though_its_module_is_passed_on(monkeypatch):
    first = fingerprint(lambda: hasattr(os, "fork") and os.environ.get("SPLIT"), CALLED)
    monkeypatch.setenv("SPLIT", "1")
    assert not first.is_unchanged()


def test_and_so_do_those_of_a_librarys_class_that_is_called(monkeypatch):
    first = fingerprint(
        lambda: (logging.Formatter(), logging.Formatter.default_time_format), CALLED
    )
    monkeypatch.setattr(logging.Formatter, "default_time_format", "%H")
    assert not first.is_unchanged()


def test_under_a_python_that_is_too_new_every_attribute_counts(monkeypatch):
    monkeypatch.setattr("ringfeed._fingerprint.bytecode.NEWEST_PYTHON", (3, 0))
    box = types.SimpleNamespace(read=1, unread=1)
    first = fingerprint(lambda: box.read, CALLED)
    box.unread = 2
    assert first.code.may_write and not first.is_unchanged()


def chain(length):
    return functools.reduce(lambda inner, _: Box(inner), range(length), None)


@pytest.mark.parametrize(
    "make",
    [
        threading.local,
        lambda: (each for each in ()),
        lambda: sqlite3.connect(":memory:"),
        lambda: chain(5000),
        lambda: functools.reduce(lambda inner, _: [inner], range(5000), []),
    ],
)
def test_what_cannot_be_seen_is_unknown_and_equals_only_itself(make):
    value = make()
    first = fingerprint(value)
    assert first.unknown and first.digest != fingerprint(make()).digest
    assert fingerprint_of({"": (value, WHOLE)}, earlier=first).digest == first.digest


def test_what_a_signals_handler_raises_is_not_taken_for_something_unknown():
    def give_up(number, frame):
        raise TimeoutError("the user's")

    class Slow(int):
        def __reduce_ex__(self, protocol):
            signal.raise_signal(signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, give_up)
    try:
        with pytest.raises(TimeoutError, match="the user's"):
            fingerprint([Box(Slow())])
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_loops_are_read_alike_in_every_python():
    def sums(self):
        return sum(each for each in self.rows), self.size(), [-each for each in self.files]

    def counts(self):
        for row in self.rows:
            row["seen"] += 1

    assert usage_of(sums.__code__).variables["self"] == {
        ("rows",),
        ("size", "__call__"),
        ("files",),
    }
    assert usage_of(counts.__code__).may_write

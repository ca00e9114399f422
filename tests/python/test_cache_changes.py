"""A hit is what the call would have given, whatever has changed since."""

import argparse
import collections
import copy
import ctypes
import dataclasses
import functools
import http.client
import itertools
import linecache
import multiprocessing
import os
import random
import runpy
import signal
import subprocess
import tempfile
import threading
import time
import types

import numpy as np
import pytest
import torch
from helpers import run_python
from table_helpers import write
from torch.utils import data

import ringfeed
from ringfeed import _native
from ringfeed.torch import DataLoader

SCALE = 1
LARGE = 20_000


class Labelled(data.Dataset):
    factor = 1

    def __init__(self):
        self.args = argparse.Namespace(size=1, rank=0)
        self.config = {"shift": 0, "run": "a"}
        self.steps = [torch.nn.AdaptiveAvgPool1d(1)]
        self.rows = [{"label": 0} for _ in range(LARGE)]
        self.array, self.tensor = np.zeros(LARGE), torch.zeros(LARGE)
        self.few = np.zeros(8)
        self.level = multiprocessing.Value("i", 0)
        self.epoch = 0

    def __len__(self):
        return 8

    @property
    def size(self):
        return self.args.size

    def __getitem__(self, index):
        small = (
            self.size,
            self.config["shift"],
            self.factor,
            SCALE,
            self.few[index],
            self.level.value,
        )
        large = self.rows[index]["label"], self.array[index], self.tensor[index]
        return torch.tensor([*small, *large, self.steps[0](torch.ones(1, 4)).numel()])


SMALL_CHANGES = {
    "a setting": lambda source, _: setattr(source.args, "size", 2),
    "a key": lambda source, _: source.config.update(shift=2),
    "a class's attribute": lambda _, patch: patch.setattr(Labelled, "factor", 2),
    "a method": lambda _, patch: patch.setattr(Labelled, "size", property(lambda _: 7)),
    "a global": lambda _, patch: patch.setitem(globals(), "SCALE", 2),
    "a transform": lambda source, _: setattr(source.steps[0], "output_size", 2),
    "a small array": lambda source, _: source.few.fill(2),
    "shared memory": lambda source, _: setattr(source.level, "value", 2),
    "another list": lambda source, _: setattr(source, "rows", [{"label": 2}] * LARGE),
    "a list's length": lambda source, _: source.rows.insert(0, {"label": 2}),
    "a large tensor": lambda source, _: source.tensor.add_(2),
}
LARGE_CHANGES = {
    "a record": lambda source, _: source.rows[7].update(label=2),
    "a large array": lambda source, _: source.array.put(7, 2),
    "a tensor's memory": lambda source, _: source.tensor.numpy().put(7, 2),
}
PASSES = {
    "a loop": lambda dataset: ([dataset[each]] for each in range(8)),
    "torch's loader": functools.partial(data.DataLoader, batch_size=2),
    # To send a tensor, a thread would seed a generator, and a call that sees that is not kept.
    "torch's workers": functools.partial(
        data.DataLoader, batch_size=2, num_workers=1, collate_fn=np.stack
    ),
    "ringfeed's workers": functools.partial(DataLoader, batch_size=2, num_workers=1),
    "auto": functools.partial(DataLoader, batch_size=2, num_workers="auto"),
}


def rows_of(batches):
    return [row.tolist() for batch in batches for row in batch]


@pytest.mark.parametrize("change", SMALL_CHANGES)
def test_a_small_change_shows_in_the_very_next_call(change, monkeypatch):
    source = Labelled()
    cached = ringfeed.cache(source)
    before, *_ = [cached[each].tolist() for each in [*range(8)] * 2]
    monkeypatch.setattr("ringfeed._caching.cache.Cache.is_comparison_due", lambda _: False)
    monkeypatch.setattr("ringfeed._caching.checker.Checker.is_first_use", lambda *_: True)
    SMALL_CHANGES[change](source, monkeypatch)
    assert cached[0].tolist() == source[0].tolist() != before


@pytest.mark.parametrize("change", LARGE_CHANGES)
@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.unsanitized
def test_a_change_deep_inside_shows_in_the_next_pass(kind, change):
    source = Labelled()
    cached = ringfeed.cache(source)
    before = rows_of(PASSES[kind](cached))
    assert rows_of(PASSES[kind](cached)) == before and cached.stats()["hits"] == 8
    LARGE_CHANGES[change](source, None)
    assert rows_of(PASSES[kind](cached)) == [source[each].tolist() for each in range(8)] != before
    assert cached.stats()["entries"] == 8


@pytest.mark.parametrize("kind", [data.DataLoader, DataLoader])
def test_an_iter_begins_a_pass_though_no_key_comes_round(kind):
    source = Labelled()
    cached = ringfeed.cache(source)
    list(kind(cached))
    list(kind(cached, sampler=range(7)))
    source.array[7] = 2
    assert rows_of(kind(cached, sampler=[7])) == [source[7].tolist()]


@pytest.mark.filterwarnings("ignore:a cache keeps being emptied")
def test_a_check_in_the_middle_of_a_pass_does_not_hide_the_next_pass():
    source = Labelled()
    cached = ringfeed.cache(source)
    for label in range(4):
        source.rows[0]["label"] = label
        for index in range(8):
            if index == 4:
                source.config = dict(source.config)  # An equal one, which calls for a check.
            assert cached[index].tolist() == source[index].tolist()


def test_what_nothing_reads_empties_nothing():
    source = Labelled()
    cached = ringfeed.cache(data.ConcatDataset([data.Subset(source, range(8))]))
    for source.epoch in range(3):
        source.args.rank, source.config["run"] = source.epoch, str(source.epoch)
        list(DataLoader(cached))
    assert cached.stats()["hits"] == 16


def tables_in_use():
    links = (os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd"))
    return sum("table" in each for each in links)


def test_changes_that_keep_emptying_it_are_named_and_the_memory_is_freed(monkeypatch):
    # On a slow machine the cache would be bypassed, to spare the walks.
    monkeypatch.setattr("ringfeed._caching.checker.Checker.can_afford_walk", lambda _: True)
    source = Labelled()
    cached = ringfeed.cache(source)
    cached[0]
    tables = tables_in_use()
    with pytest.warns(RuntimeWarning, match=r"keeps being emptied.*args\.size"):
        for source.args.size in range(2, 6):
            cached[0]
    assert tables_in_use() <= tables and cached.stats()["entries"] == 1


def by_c(path):
    return np.fromfile(path + ".txt", sep=" ").tolist()


READERS = {
    "open": lambda path: open(path + ".txt").read(),  # noqa: SIM115
    "the C library": by_c,
    "another program": lambda path: subprocess.check_output(["cat", path + ".txt"]),
    "its size": lambda path: os.path.getsize(path + ".txt"),
    "a listing": lambda path: sorted(os.listdir(os.path.dirname(path))),
    "whether one exists": lambda path: os.path.exists(path + ".new"),
    "Python's source": lambda path: runpy.run_path(path + ".py")["label"],
    "an inner cache": functools.partial(lambda inner, path: inner(path), ringfeed.cache(by_c)),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_file_that_has_changed_is_read_again(reader, tmp_path):
    read, path = READERS[reader], str(tmp_path / "label")
    cached = ringfeed.cache(read)
    write(tmp_path / "label.py", "label = 1")
    write(tmp_path / "label.txt", "1")
    before = [cached(path) for _ in range(9)][-1]
    assert cached.stats()["hits"] >= 7
    write(tmp_path / "label.txt", "22")
    write(tmp_path / "label.py", "label = 2")
    write(tmp_path / "label.new", "")
    assert cached(path) == cached(path) == read(path) != before


@pytest.mark.parametrize("link", ["latest", "latest/label"])
def test_a_link_that_the_call_resolves_counts(tmp_path, link):
    cached = ringfeed.cache(lambda name: (tmp_path / "latest" / name).resolve().read_text())
    for version in "12":
        (tmp_path / version).mkdir()
        write(tmp_path / version / "label", version)
    (tmp_path / link).parent.mkdir(exist_ok=True)
    for version in "12":
        (tmp_path / link).unlink(missing_ok=True)
        (tmp_path / link).symlink_to(tmp_path / link.replace("latest", version))
        assert [cached("label") for _ in range(9)] == [version] * 9
        (tmp_path / version / "log").touch()
        hits = cached.stats()["hits"]
        assert cached("label") == version and cached.stats()["hits"] == hits + 1


@pytest.mark.parametrize("is_in_memory", [False, True], ids=["on disk", "in tmpfs"])
@pytest.mark.parametrize("count", [20, LARGE])
def test_a_write_through_another_map_shows_in_the_next_pass(tmp_path, is_in_memory, count):
    with tempfile.NamedTemporaryFile(dir="/dev/shm" if is_in_memory else tmp_path) as file:
        file.truncate(8 * count)
        writer, labels = (np.memmap(file.name, np.int64, mode) for mode in ("r+", "r"))
        cached = ringfeed.cache(lambda index: int(labels[index]))
        for label in (1, 2, 3):
            writer[19] = label
            time.sleep(0.012)
            assert [cached(each) for each in [*range(20)] * 2] == [*writer[:20]] * 2
        assert cached.stats()["hits"] >= 20


def by_environ():
    import os

    return os.environ["LEVEL"]


def by_getenv():
    from os import getenv as get

    return (lambda: get("LEVEL"))()


def by_submodule():
    import os.path
    import xml.dom.minidom as module

    return os.path.basename(module.LEVEL)


def by_class():
    from string import Template

    return Template.LEVEL


def by_builtins():
    return LEVEL  # noqa: F821


def by_new_builtin():
    return get_level()  # noqa: F821


@pytest.mark.parametrize(
    "read", [by_environ, by_getenv, by_submodule, by_class, by_builtins, by_new_builtin]
)
def test_a_setting_counts_that_no_global_leads_to(read, monkeypatch):
    cached = ringfeed.cache(read)
    for level in "12":
        monkeypatch.setenv("LEVEL", level)
        monkeypatch.setattr("builtins.get_level", functools.partial(str, level), raising=False)
        for owner in ("builtins", "xml.dom.minidom", "string.Template"):
            monkeypatch.setattr(f"{owner}.LEVEL", level, raising=False)
        assert [cached() for _ in range(9)] == [level] * 9
        assert cached.stats()["hits"] >= 7


class SetsDefault(data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + int(os.environ.setdefault("RINGFEED_TEST_SHIFT", "1"))


@pytest.mark.filterwarnings("error:num_workers")
def test_to_give_a_variable_its_default_is_no_change():
    cached = ringfeed.cache(SetsDefault())
    for dataset in (SetsDefault(), cached, cached):
        assert torch.cat([*DataLoader(dataset, 2, num_workers="auto")]).tolist() == [*range(1, 9)]
    assert cached.stats()["hits"] >= 6


def test_a_library_that_only_some_calls_import_empties_nothing():
    run_python("""
        import sys, ringfeed

        def load(index):
            if index % 8 == 7:
                import sqlite3
                return sqlite3.PARSE_COLNAMES
            return index

        class Labels:
            def __len__(self): return 64
            def __getitem__(self, index): return load(index)

        cached = ringfeed.cache(Labels())
        for _ in range(4):
            list(ringfeed.Loader(cached, 4, num_workers=1))
        assert "sqlite3" not in sys.modules and cached.stats()["hits"] >= 3 * 60
    """)


def test_a_file_that_is_rewritten_at_once_is_read_again(tmp_path):
    cached = ringfeed.cache(type(tmp_path).read_text)
    for each in "0123456789" * 10:
        (tmp_path / "file").write_text(each)
        assert cached(tmp_path / "file") == each


def test_a_cache_that_is_full_of_old_files_starts_afresh(tmp_path):
    paths = [tmp_path / str(each) for each in range(40)]
    cached = ringfeed.cache(type(tmp_path).read_text, capacity="64KiB")
    for text in "01":
        for path in paths:
            path.write_text(text * 1000)
        time.sleep(0.011)
        for path in paths * 2 if text == "1" else paths:
            assert cached(path) == text * 1000
    hits = cached.stats()["hits"]
    list(map(cached, paths))
    assert cached.stats()["hits"] == hits + 40


class Shards(data.Dataset):
    """Opens each file on first use."""

    def __init__(self, folder):
        self.folder, self.files, self.lock = folder, {}, None

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if self.lock is None:
            self.lock = threading.Lock()
        if index % 2 not in self.files:
            self.files[index % 2] = open(self.folder / str(index % 2), "rb", 0)  # noqa: SIM115
        return os.pread(self.files[index % 2].fileno(), 1, index)[0]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.unsanitized
def test_a_handle_that_is_opened_on_first_use_is_no_change_but_its_file_counts(tmp_path, workers):
    cached = ringfeed.cache(Shards(tmp_path))
    for text in "ab":
        write(tmp_path / "0", text * 8), write(tmp_path / "1", text * 8)
        for _ in range(2):
            assert list(data.DataLoader(cached, None, num_workers=workers)) == [ord(text)] * 8
    assert cached.stats()["hits"] == 16


@pytest.mark.unsanitized
def test_a_file_that_a_memoised_function_has_read_counts_for_every_value(tmp_path):
    shift = functools.lru_cache(lambda: int((tmp_path / "shift").read_text()))
    cached = ringfeed.cache(lambda index: index + shift())
    loader = data.DataLoader(range(20), 1, num_workers=1, collate_fn=lambda each: cached(*each))
    for each in (0, 0, 100):
        write(tmp_path / "shift", str(each)) if each or not cached.stats()["misses"] else None
        assert list(loader) == list(range(each, each + 20))
    assert cached.stats()["hits"] == 20


OWN = {
    "random": lambda: random.Random(0).random,
    "Generator": lambda: np.random.default_rng(0).random,
    "RandomState": lambda: np.random.RandomState(0).rand,
    "torch": lambda: functools.partial(torch.rand, (), generator=torch.Generator().manual_seed(0)),
    "random's global": lambda: random.random,
    "NumPy's global": lambda: np.random.rand,
    "torch's global": lambda: functools.partial(torch.rand, ()),
}


def seed_globals():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)


@pytest.mark.parametrize("kind", OWN)
def test_a_rare_draw_costs_a_miss_and_changes_nothing(kind):
    def run(wrap):
        seed_globals()
        draw = OWN[kind]()
        load = wrap(lambda index: float(draw()) if index % 10 == 3 else index)
        return [load(each % 30) for each in range(90)], float(draw()), load

    *got, cached = run(ringfeed.cache)
    assert got == list(run(lambda each: each)[:2]) and cached.stats()["hits"] == 54


def undone():
    with torch.random.fork_rng(devices=[]):
        return torch.rand(())


ALWAYS = OWN | {
    "a seed": lambda: lambda: np.random.seed(5),
    "a fresh generator": lambda: lambda: np.random.default_rng().random(),
    "a fresh Random": lambda: lambda: random.Random().random(),
    "a draw that is undone": lambda: undone,
    "an iterator": lambda: functools.partial(next, itertools.count()),
}


@pytest.mark.parametrize("kind", ALWAYS)
def test_a_draw_in_every_call_is_an_error(kind):
    draw = ALWAYS[kind]()
    cached = ringfeed.cache(lambda: (draw(), 1)[1])
    with pytest.raises(ValueError, match=r"freeze the augmentation.*default_loader.*ignore=\["):
        for _ in range(16):
            cached()
    assert cached.stats()["entries"] == 0


def test_entropy_that_is_asked_for_by_a_raw_system_call_is_seen(tmp_path):
    """As conda's Pythons ask. The seventh argument must still reach the kernel."""
    source, library = tmp_path / "raw.c", tmp_path / "raw.so"
    source.write_text("""
        #include <linux/futex.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        long draw(void) { char seed[624 * 4]; return syscall(SYS_getrandom, seed, sizeof seed, 0); }
        long wake(int bits) { return syscall(SYS_futex, &bits, FUTEX_WAKE_BITSET, 1, 0, 0, bits); }
    """)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    raw = ctypes.CDLL(str(library))
    trace = _native.FileTrace()
    assert [raw.wake(0), raw.wake(1)] == [-1, 0] and not trace.seeded_afresh()
    assert raw.draw() == 624 * 4 and trace.seeded_afresh()
    trace.finish()


def test_where_entropy_cannot_be_traced_a_call_that_may_read_it_is_not_kept(monkeypatch):
    monkeypatch.setattr("ringfeed._fingerprint.effects._is_entropy_traced", lambda: False)
    cached = ringfeed.cache(lambda index: os.urandom(1) if index else b"")
    assert cached(0) == b"" and cached.stats()["entries"] == 0


class Counting:
    def __init__(self):
        self.reads, self.rng, self.sizes = 0, np.random.default_rng(0), [0] * LARGE

    def count(self, index):
        self.reads += 1
        return index if self.rng.random() < 1 else None

    def fill(self, index):
        self.sizes[index] = index + 1

    def fill_by_alias(self, index):
        sizes = self.sizes
        sizes[index] = index + 1


def test_the_error_gives_the_ignore_to_write():
    cached = ringfeed.cache(Counting().count)
    with pytest.raises(ValueError, match=r'changes rng, reads.*ignore=\["reads", "rng"\]'):
        list(map(cached, range(20)))
    cached = ringfeed.cache(Counting().count, ignore=["reads", "rng"])
    assert list(map(cached, [*range(20)] * 2)) == [*range(20)] * 2 and cached.stats()["hits"] == 20


@pytest.mark.parametrize("method", ["fill", "fill_by_alias"])
@pytest.mark.unsanitized
def test_a_call_that_changes_a_large_container_is_not_kept(method):
    owner = Counting()
    fill = ringfeed.cache(getattr(owner, method))
    sizes = lambda each: (fill(*each), owner.sizes[each[0]])[1]  # noqa: E731
    for _ in range(2):
        assert list(data.DataLoader(range(9), num_workers=1, collate_fn=sizes)) == [*range(1, 10)]


@pytest.mark.filterwarnings("ignore:a cache is no longer used")
@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_a_dataset_that_skips_bad_samples_does_not_loop_for_ever(caught):
    cached, swallowed = ringfeed.cache(random.random), collections.Counter()

    def skipping():
        while True:
            try:
                return cached()
            except caught as error:
                swallowed[isinstance(error, Exception)] += 1

    if caught is Exception:
        with pytest.raises(BaseException, match="freeze the augmentation"):
            [skipping() for _ in range(50)]
    else:
        assert len({skipping() for _ in range(50)}) == 50 and swallowed[False]


def test_an_error_ends_when_its_cause_does():
    steps = [lambda each: each + random.random()]
    cached = ringfeed.cache(lambda each: steps[0](each))
    with pytest.raises(ValueError, match="nearly every call"):
        list(map(cached, range(20)))
    steps[0] = abs
    assert cached(-1) == 1


@pytest.mark.filterwarnings("ignore:another thread may be to blame")
def test_another_threads_draws_are_no_error():
    cached, done = ringfeed.cache(lambda each: time.sleep(0.01) or each), threading.Event()

    def augment():
        while not done.wait(0.0001):
            random.random()

    threading.Thread(target=augment).start()
    try:
        assert [cached(each % 3) for each in range(21)] == [0, 1, 2] * 7
    finally:
        done.set()


def test_what_no_fingerprint_sees_is_found_by_comparing():
    cached = ringfeed.cache(time.monotonic_ns)
    cached()
    with pytest.raises(ValueError, match="came out different"):
        cached()


def test_a_source_that_is_slow_to_walk_is_cached_from_its_first_call(monkeypatch):
    monkeypatch.setattr("ringfeed._caching.checker.Checker.can_afford_walk", lambda _: False)
    monkeypatch.setattr("ringfeed._caching.checker._LEAST_BETWEEN_WALKS", 600)
    labels = np.arange(100_000)
    cached = ringfeed.cache(lambda index: int(labels[index]))
    assert [cached(each) for each in range(20)] == list(range(20))
    assert cached.stats()["entries"] == 20


class Split:
    def __init__(self, root):
        self.root = root
        self.load = ringfeed.cache(self.load)

    def load(self, index):
        return f"{self.root}/{index}"


class LoudSplit(Split):
    def load(self, index):
        return super().load(index).upper()


@pytest.mark.parametrize("kind", [Split, LoudSplit])
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_cached_method_of_a_copy_uses_that_copy(kind, duplicate):
    train = kind("train")
    train.load(0)
    valid = duplicate(train)
    valid.root = "valid"
    assert [each.load(0).lower() for each in (valid, train) * 2] == ["valid/0", "train/0"] * 2
    assert valid.load.stats()["hits"] == train.load.stats()["hits"] - 1 == 1
    valid.load = train.load
    assert valid.load(0).lower() == "train/0"


@pytest.mark.unsanitized
def test_an_unknown_object_counts_by_its_identity():
    owner = types.SimpleNamespace(reader=threading.local(), value=0)
    cached = ringfeed.cache(lambda index: getattr(owner.reader, "shift", 0) + index)
    loader = data.DataLoader(range(8), 1, num_workers=2, collate_fn=lambda each: cached(*each))
    for shift in (0, 10):
        owner.reader = threading.local()
        owner.reader.shift = shift
        assert list(loader) == list(loader) == list(range(shift, shift + 8))
    assert cached.stats()["hits"] == 16


def test_threads_keep_nothing_from_before_a_change():
    owner = types.SimpleNamespace(shift=0)
    began, changed = threading.Event(), threading.Event()

    def load(index):
        value = index + owner.shift
        if index == 1 and not changed.is_set():
            began.set(), changed.wait()
        return value

    cached = ringfeed.cache(load, ignore=["began", "changed"])
    slow = threading.Thread(target=cached, args=(1,))
    slow.start(), began.wait()
    owner.shift = 10
    assert cached(0) == 10
    changed.set(), slow.join()
    assert cached(1) == 11 and cached.stats()["hits"] == 0


def test_a_loop_on_another_line_begins_a_pass():
    source = Labelled()
    cached = ringfeed.cache(source)
    [cached[each] for each in [*range(8), *range(8), 7, 7]]
    source.rows[0]["label"] = 2
    assert cached[0].tolist() == source[0].tolist()


def test_an_interruption_as_it_starts_afresh_leaves_nothing_wrong(monkeypatch):
    owner = types.SimpleNamespace(shift=0)
    cached = ringfeed.cache(lambda index: index + owner.shift)
    monkeypatch.setattr("ringfeed._caching.cache.Cache.is_comparison_due", lambda _: False)
    cached(0)
    owner.shift = 10
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("ringfeed._caching.checker.Checker.accept", lambda *_: signal.raise_signal(2))
        cached(0)
    for owner.shift in (0, 10):
        assert cached(1) == 1 + owner.shift


def test_what_a_memoised_function_has_returned_counts():
    settings = functools.cache(lambda: argparse.Namespace(shift=0))
    cached = ringfeed.cache(lambda index: index + settings().shift)
    assert [cached(each % 9) for each in range(18)] == [*range(9)] * 2
    settings().shift = 10
    assert cached(8) == 18 and cached.stats()["hits"] == 9


class Lazy:
    def __init__(self, make):
        self.make, self.local, self.pid = make, threading.local(), None

    def __len__(self):
        return 12

    @functools.cached_property
    def labels(self):
        return self.make()

    def by_property(self, index):
        return self.labels[index]

    def by_thread(self, index):
        if not hasattr(self.local, "labels"):
            self.local.labels = self.make()
        return self.local.labels[index]


def epochs_in_a_worker(load, before_each):
    loader = data.DataLoader(range(12), None, num_workers=1, collate_fn=load)
    torch.manual_seed(0)
    return [(prepare(), list(loader))[1] for prepare in before_each]


@pytest.mark.parametrize("method", ["by_property", "by_thread"])
@pytest.mark.unsanitized
def test_what_is_read_on_first_use_is_read_again_when_its_file_changes(tmp_path, method):
    cached = ringfeed.cache(getattr(Lazy((tmp_path / "labels").read_text), method))
    texts = ["a" * 12, None, "a" * 11 + "b"]
    writes = [lambda text=each: text and write(tmp_path / "labels", text) for each in texts]
    assert [each[-1] for each in epochs_in_a_worker(cached, writes)] == ["a", "a", "b"]
    assert cached.stats()["hits"] == 12


@pytest.mark.filterwarnings("ignore:a cache keeps being emptied")
@pytest.mark.parametrize("method", ["by_property", "by_thread"])
@pytest.mark.unsanitized
def test_what_is_drawn_on_first_use_is_not_frozen(method):
    load = getattr(Lazy(lambda: [0] * 11 + [random.random()]), method)
    assert epochs_in_a_worker(ringfeed.cache(load), [int] * 3) == epochs_in_a_worker(
        load, [int] * 3
    )


@pytest.mark.filterwarnings("ignore:a cache keeps being emptied")
@pytest.mark.parametrize(
    "seed", [lambda: data.get_worker_info().seed, lambda: torch.initial_seed()]
)
@pytest.mark.unsanitized
def test_a_value_that_comes_from_the_workers_seed_is_not_frozen(seed):
    def load(index):
        return seed() * (index == 11)

    assert epochs_in_a_worker(ringfeed.cache(load), [int] * 2) == epochs_in_a_worker(
        load, [int] * 2
    )


def test_generators_that_the_call_seeds_itself_are_no_draws():
    owner = types.SimpleNamespace(seed=3)

    def load(index):
        if index == 2:
            random.random()
        return np.random.RandomState(index).rand() + random.Random(owner.seed).random()

    cached = ringfeed.cache(load)
    assert [cached(each % 20) for each in range(40)] == list(map(load, range(20))) * 2
    assert cached.stats()["hits"] == 19


def test_an_arguments_code_counts_and_a_call_that_changes_it_is_not_kept(monkeypatch):
    cached = ringfeed.cache(lambda step, index: step(index))
    monkeypatch.setattr("ringfeed._caching.cache.Cache.is_comparison_due", lambda _: False)
    assert cached(Shift(1), 1) == 2
    monkeypatch.setattr(Shift, "__call__", lambda self, index: index - self.by)
    assert cached(Shift(1), 1) == 0
    fill, rows = ringfeed.cache(lambda row: row.update(image=1)), [{}, {}]
    assert list(map(fill, rows)) and rows == [{"image": 1}] * 2


@dataclasses.dataclass
class Shift:
    by: int

    def __call__(self, index):
        return index + self.by


def assert_change_is_followed(look, change):
    """After the first hits, which are compared anyway."""
    cached = ringfeed.cache(lambda _: look())
    before = [cached(n % 4) for n in range(20)][-1]
    assert cached.stats()["hits"] == 16
    change()
    assert [cached(n) for n in (3, 2, 1, 0)] == [look()] * 4 != [before] * 4


def test_a_clients_address_counts():
    client = http.client.HTTPConnection("127.0.0.1", 1)
    assert_change_is_followed(lambda: client.port, lambda: setattr(client, "port", 2))


def test_a_parameter_of_opencvs_counts():
    clahe = pytest.importorskip("cv2", reason="OpenCV is not installed").createCLAHE(1)
    image = np.arange(4096).reshape(64, 64).astype(np.uint8)
    assert_change_is_followed(lambda: clahe.apply(image).tobytes(), lambda: clahe.setClipLimit(9))


@pytest.mark.parametrize("is_filled_first", [False, True])
def test_what_linecache_holds_counts(tmp_path, is_filled_first):
    def change():
        write(tmp_path / "lines", "new")
        linecache.checkcache(path)
        assert not is_filled_first or linecache.getline(path, 1)

    write(tmp_path / "lines", "old")
    path = str(tmp_path / "lines")
    assert not is_filled_first or linecache.getline(path, 1)
    assert_change_is_followed(lambda: linecache.getline(path, 1), change)

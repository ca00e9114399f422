"""shared=True. A job's batches are always compared with those that it gets alone."""

import collections
import contextlib
import copy
import functools
import gc
import itertools
import json
import os
import pickle
import random
import resource
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import BUILD, FORK, PATIENCE, eventually, run_python
from torch.utils import data
from torch_helpers import assert_same

import ringfeed
import ringfeed.torch
from ringfeed.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("error:shared=True has no effect")
LARGE = 20_000  # Floats in a sample, so that a batch is lent and not copied.


@pytest.fixture(autouse=True)
def names(tmp_path, monkeypatch):
    """So that no other test's jobs are met."""
    (tmp_path / "names").mkdir()
    monkeypatch.setenv("RINGFEED_DIR", str(tmp_path / "names"))
    yield tmp_path / "names"
    gc.collect()
    assert not trays_open()


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


class Noisy(data.Dataset):
    """Logs who makes each sample."""

    def __init__(self, log, count=48, size=LARGE, seconds=0.0, shape=None):
        self.log, self.count, self.size, self.seconds = str(log), count, size, seconds
        self.shape = shape

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        with open(self.log, "a") as file:
            print(index, os.getpid(), file=file)
        time.sleep(self.seconds)
        sample = torch.rand(self.size) + index, index + random.random() + np.random.rand()
        return self.shape(sample) if self.shape else sample


def made(log):
    """The (index, pid) of each sample since the last call."""
    lines = log.read_text().splitlines() if log.exists() else []
    log.write_text("")
    return [tuple(map(int, each.split())) for each in lines]


def load(dataset, batch_size=4, seed=0, shared=True, **options):
    generator = torch.Generator().manual_seed(seed)
    options = {"shuffle": "sampler" not in options, "num_workers": "auto"} | options
    return DataLoader(dataset, batch_size, generator=generator, shared=shared, **options)


def alone(dataset, epochs=1, **options):
    loader = load(dataset, shared=False, **options)
    return [batch for _ in range(epochs) for batch in loader]


def taken(loader):
    return loader.stats()["shared_batches"]


def in_step(*loaders, epochs=1):
    rows = [row for _ in range(epochs) for row in zip(*loaders, strict=True)]
    return [list(each) for each in zip(*rows, strict=True)]


def trays_open():
    def is_tray(link):
        with contextlib.suppress(OSError):
            if os.readlink(link).startswith("/memfd:ringfeed"):
                with open(link, "rb") as file:
                    return b"shared batch" in file.read(64)
        return False

    return {each.stat().st_ino for each in Path("/proc/self/fd").iterdir() if is_tray(each)}


@contextlib.contextmanager
def jobs(*bodies):
    """Each body runs in a process group of its own, and is given a pipe to the test."""

    def run(body, pipe):
        os.setpgid(0, 0)
        pipe.send(body(pipe))

    started = []
    try:
        for body in bodies:
            ours, theirs = FORK.Pipe()
            process = FORK.Process(target=run, args=(body, theirs))
            process.start()
            theirs.close()
            started.append((process, ours))
        yield started
    finally:
        for process, _ in started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()


def answer(pipe):
    assert pipe.poll(PATIENCE)
    return pipe.recv()


def sums(batches):
    return [(images.double().sum().item(), labels.tolist()) for images, labels in batches]


@pytest.mark.parametrize(
    "options",
    [{}, {"persistent_workers": True, "prefetch_epochs": True}, {"device": "host"}],
    ids=["plain", "prefetch_epochs", "device"],
)
def test_jobs_in_step_make_each_batch_once(log, options):
    dataset = Noisy(log, 96, seconds=0.002)
    expected = alone(dataset, epochs=3, **options)
    made(log)
    loaders = [load(dataset, **options) for _ in range(3)]
    for batches in in_step(*loaders, epochs=3):
        assert_same(batches, expected)
    assert len(made(log)) < 1.6 * 3 * 96
    assert sum(map(taken, loaders)) > 1.5 * len(expected)


def test_sixteen_processes_come_and_go(log, names):
    dataset = Noisy(log, 128, seconds=0.005)
    expected = sums(alone(dataset))
    made(log)

    def job(count):
        def body(pipe):
            pipe.recv()
            loader = load(dataset)
            return sums(batch for _, batch in zip(range(count), loader, strict=False))

        return body

    counts = [32 - 3 * (nth % 8) for nth in range(16)]
    with jobs(*map(job, counts)) as started:
        for _, pipe in started:
            pipe.send("go")
        for (_, pipe), count in zip(started, counts, strict=True):
            assert answer(pipe) == expected[:count]
    assert len(made(log)) < 4 * sum(counts) / 2
    eventually(lambda: not list(names.iterdir()))


Pair = collections.namedtuple("Pair", "left right")


class Boxed:
    def __init__(self, samples):
        self.images = torch.stack([each[0] for each in samples])
        self.again = self.images


def odd_batch(samples):
    images = torch.stack([each[0] for each in samples])
    return {
        "same": (images, images),
        "view": images[:, ::2].t(),
        "pair": Pair(np.arange(3.0), "text"),
        "half": images.bfloat16(),
    }


def test_a_batch_keeps_its_types_layouts_and_aliases(log):
    dataset = Noisy(log, 16)
    first, second = (load(dataset, collate_fn=odd_batch) for _ in range(2))
    list(first)
    got = list(second)
    assert taken(second) == 3
    for batch, expected in zip(got, alone(dataset, collate_fn=odd_batch), strict=True):
        assert_same(batch, expected)
        assert batch["same"][0] is batch["same"][1]
        assert batch["view"].stride() == expected["view"].stride()
        assert batch["view"].data_ptr() == batch["same"][0].data_ptr()

    first, second = (load(dataset, collate_fn=Boxed, device="host") for _ in range(2))
    for ours, theirs in zip(list(first), second, strict=True):
        assert torch.equal(ours.images, theirs.images)
        assert (theirs.again is theirs.images) == (ours.again is ours.images)
    assert taken(second) == 3


def test_writes_reach_no_other_job_and_no_later_batch(log):
    dataset = Noisy(log, 4 * 150)
    loaders = [load(dataset) for _ in range(3)]
    for *batches, expected in zip(*loaders, load(dataset, shared=False), strict=True):
        for batch in batches:
            assert_same(batch, expected)
            batch[0].fill_(-1)
    assert sum(map(taken, loaders)) > 150


def test_kept_batches_stay_as_they_were_here_and_in_a_child(log):
    dataset = Noisy(log, 4 * 200)
    expected = sums(alone(dataset))
    first, second = load(dataset), load(dataset)
    both = zip(first, second, strict=True)
    kept = [next(both)[1] for _ in range(100)]

    def child(pipe):
        pipe.recv()
        return sums(kept)

    with jobs(child) as [(_, pipe)]:
        assert sums(kept) == expected[:100]
        kept.clear()
        assert sums(batch for _, batch in both) == expected[100:]
        pipe.send("look")
        assert answer(pipe) == expected[:100]
    assert taken(first) + taken(second) > 100


@pytest.mark.parametrize("stop", [3, None], ids=["mid-epoch", "between epochs"])
@pytest.mark.parametrize(
    "options", [{}, {"shared": False}, {"shared": False, "num_workers": 1}], ids=str
)
def test_a_forked_child_leaves_the_parents_workers_alone(options, stop):
    sampler = data.DistributedSampler(range(48), 1, 0)
    loader = load(range(48), sampler=sampler, persistent_workers=True, timeout=PATIENCE, **options)
    batches = iter(loader)
    got = list(itertools.islice(batches, stop))

    def is_whole(epoch):
        return torch.cat(epoch).tolist() == list(sampler)

    def child(_):
        if stop:
            with pytest.raises(ringfeed.WorkerFailed, match="inherited through fork"):
                next(batches)
        sampler.set_epoch(99)
        return is_whole(list(loader))

    with jobs(child) as [(_, pipe)]:
        assert answer(pipe)
    assert is_whole(got + list(batches))
    sampler.set_epoch(1)
    assert is_whole(list(loader))


def test_a_job_that_comes_late_takes_what_is_there_and_makes_the_rest(log):
    dataset = Noisy(log, 4 * 80, size=4)
    first, second = load(dataset), load(dataset)
    assert_same(list(first), list(second))
    assert taken(second) == 63  # The first 64 are kept, and one of those is compared.


def test_batches_are_kept_for_a_job_that_pauses_but_only_so_many(log, monkeypatch):
    monkeypatch.setattr("ringfeed._loading.sharing.member._OPENING_BATCHES", 0)
    limit = ringfeed._processes.machine.memory(1).limit
    monkeypatch.setattr("ringfeed._loading.sharing.member._MEMORY_SHARE", (8 << 20) / limit)
    monkeypatch.setattr("ringfeed._loading.policies.governor.MOST_AHEAD", 4)
    monkeypatch.setattr("ringfeed._loading.policies.governor.MOST_WORKERS", 2)
    dataset = Noisy(log, 4 * 120, seconds=0.001)
    expected = sums(alone(dataset))
    ahead, behind = load(dataset), load(dataset)
    paused = iter(behind)
    got = [next(paused)]
    assert sums(ahead) == expected
    assert 20 <= len(trays_open()) <= 60
    assert sums([*got, *paused]) == expected
    assert 20 <= taken(behind) <= 50

    del got
    ahead.close()
    behind.close()
    assert not trays_open()


def slow_when_told(sample):
    flag = os.environ["HANG_FLAG"]
    if os.getpgid(0) == int(Path(flag).read_text()):
        time.sleep(PATIENCE * 5)
    return sample


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP, None], ids=str)
def test_what_a_job_has_claimed_is_made_by_another(log, tmp_path, monkeypatch, fate):
    flag = tmp_path / "flag"
    flag.write_text("0")
    monkeypatch.setenv("HANG_FLAG", str(flag))
    if fate is not None:  # Then only the state of the process can end the wait.
        monkeypatch.setattr("ringfeed._loading.policies.shared_board._LEAST_PATIENCE", 1e9)
    dataset = Noisy(log, 24, shape=slow_when_told)
    expected = sums(alone(dataset))
    made(log)

    def hang(_):
        flag.write_text(str(os.getpid()))
        list(load(dataset))

    with jobs(hang) as [(process, _)]:
        eventually(lambda: log.read_text())
        batches = iter(load(dataset))
        if fate is not None:
            os.killpg(process.pid, fate)
        assert sums(batches) == expected


def test_a_worker_that_dies_with_a_claim_is_replaced(log):
    dataset = Noisy(log, 64, seconds=0.01)
    expected = alone(dataset)
    made(log)
    loader = load(dataset, restart_workers=1)
    batches = iter(loader)
    got = [next(batches)]
    os.kill(made(log)[-1][1], signal.SIGKILL)
    with pytest.warns(RuntimeWarning, match="Starting another"):
        assert_same([*got, *batches], expected)


def double(sample):
    return sample[0] * 2, sample[1]


def same(batch):
    return data.default_collate(batch)


def nothing(_):
    pass


@pytest.mark.parametrize(
    ("dataset", "options", "named"),
    [
        ({"size": 5}, {}, "differs in dataset.size"),
        ({"shape": double}, {}, "differs in dataset.shape"),
        ({}, {"collate_fn": same}, "differs in collate_fn"),
        ({}, {"worker_init_fn": nothing}, "differs in worker_init_fn"),
        ({}, {"batch_size": 3}, "differs in batch_size"),
        ({}, {"seed": 1}, "another seed"),
        ({}, {"shuffle": False}, "not the same indices"),
    ],
)
def test_jobs_that_differ_share_nothing_and_say_what_differs(log, dataset, options, named):
    def first(pipe):
        loader = load(Noisy(log, 12, size=4))
        pipe.send(len(list(loader)))
        pipe.recv()

    other = Noisy(log, **{"count": 12, "size": 4} | dataset)
    with jobs(first) as [(process, pipe)]:
        answer(pipe)
        loader = load(other, **options)
        assert_same(list(loader), alone(other, **options))
        text = loader.report()["sharing"]
    assert taken(loader) == 0
    assert text.startswith(f"Nothing is shared: process {process.pid}") and named in text


class FromFiles(data.Dataset):
    def __init__(self, folder):
        self.folder, self.handle = folder, None

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.handle = self.handle or open(self.folder / "all", "rb", buffering=0)  # noqa: SIM115
        own = int((self.folder / str(index)).read_text())
        return own, os.pread(self.handle.fileno(), 1, index)[0]


@pytest.mark.parametrize("name", ["9", "all"])
def test_a_batch_whose_file_has_changed_is_made_again(tmp_path, name):
    for index in range(12):
        (tmp_path / str(index)).write_text("1")
    (tmp_path / "all").write_text("1" * 12)
    time.sleep(0.02)  # A file of this very tick counts as being written.
    first, second = (load(FromFiles(tmp_path), 1, shuffle=False) for _ in range(2))
    list(first)
    (tmp_path / name).write_text("2" if name == "9" else "1" * 9 + "222")
    assert_same(list(second), alone(FromFiles(tmp_path), batch_size=1, shuffle=False))
    assert taken(second) == (10 if name == "9" else 0)
    assert "their files have changed" in second.report()["sharing"]


@functools.cache
def remembered(path):
    return int(path.read_text())


class ReadBeforehand(data.Dataset):
    """Its samples open no file."""

    def __init__(self, folder, descriptor=None):
        self.folder, self.descriptor = folder, descriptor
        remembered.cache_clear()
        self.total = len([remembered(folder / str(index)) for index in range(12)])

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return remembered(self.folder / str(index)), os.pread(self.descriptor, 1, index)[0]


@pytest.mark.parametrize("name", ["9", "all", None])
def test_what_the_trainer_has_read_or_opened_counts(tmp_path, name):
    for index in range(12):
        (tmp_path / str(index)).write_text("1")
    (tmp_path / "all").write_text("1" * 12)
    time.sleep(0.02)
    with (tmp_path / "all").open() as file:
        first = load(ReadBeforehand(tmp_path, file.fileno()), 1, shuffle=False)
        list(first)
        if name:
            (tmp_path / name).write_text("2" if name == "9" else "1" * 9 + "222")
            time.sleep(0.02)
        dataset = ReadBeforehand(tmp_path, file.fileno())
        second = load(dataset, 1, shuffle=False)
        assert_same(list(second), alone(dataset, batch_size=1, shuffle=False))
    assert taken(second) == (0 if name else 11)


class OpenedLate(data.Dataset):
    """Only code that runs as a worker starts reads `last`."""

    def __init__(self, last):
        self.last, self.labels = last, None

    def open(self):
        self.labels = [*range(7), self.last]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.labels[index]


def open_dataset(_):
    data.get_worker_info().dataset.dataset.open()


class Unpickled(OpenedLate):
    def __setstate__(self, state):
        vars(self).update(state)
        self.open()


class PastItsSubset(OpenedLate):
    def __init__(self, last):
        self.part = data.Subset(OpenedLate(last), range(8))

    def __getitem__(self, index):
        return index if index < 7 else self.part.dataset.last


class PastAnAlias(PastItsSubset):
    def __getitem__(self, index):
        part = self.part
        return index if index < 7 else part.dataset.last


class Packed(OpenedLate):
    def __init__(self, last, file):
        os.pwrite(file.fileno(), bytes([*range(7), last]), 0)
        time.sleep(0.02)
        self.descriptor = file.fileno()

    def __getitem__(self, index):
        return os.pread(self.descriptor, 1, index)[0]


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda last, _: data.Subset(OpenedLate(last), range(8)), {"worker_init_fn": open_dataset}),
        (lambda last, _: PastItsSubset(last), {}),
        (lambda last, _: PastAnAlias(last), {}),
        (Packed, {}),
        pytest.param(
            lambda last, _: Unpickled(last),
            {"multiprocessing_context": "spawn"},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["worker_init_fn", "subset", "alias", "nameless file", "setstate"],
)
def test_what_is_read_by_a_roundabout_way_counts(make, options):
    loaders = []
    with tempfile.TemporaryFile() as file:
        datasets = (make(last, file) for last in (7, 70))
        for dataset, last in zip(datasets, (7, 70), strict=True):
            for _ in range(2):
                loaders.append(load(dataset, 1, shuffle=False, **options))
                assert [int(each) for each in loaders[-1]] == [*range(7), last]
    assert list(map(taken, loaders)) == [0, 7, 0, 7]


class ReadAsUnpickled(OpenedLate):
    def __init__(self, path):
        self.path, self.shared = path, ringfeed.share(list(range(7)))
        self.absolute = ringfeed.cache(abs)
        self.kept = ringfeed.cache(int, dir=path.parent / "cache")

    def __setstate__(self, state):
        vars(self).update(state)
        self.labels = [*self.shared, int(self.path.read_text())]

    def __getitem__(self, index):
        return self.kept(self.absolute(self.labels[index]))


@pytest.mark.slow
def test_a_file_that_only_unpickling_reads_counts(tmp_path):
    path, loaders = tmp_path / "last", []
    for last in (7, 70):
        path.write_text(str(last))
        time.sleep(0.02)
        for _ in range(2):
            dataset = ReadAsUnpickled(path)
            loaders.append(load(dataset, 1, shuffle=False, multiprocessing_context="spawn"))
            assert [int(each) for each in loaders[-1]] == [*range(7), last]
        if last == 7:
            assert taken(loaders[1]) == 7


def read_labels(path):
    return [*range(47), int(path.read_text())]


class ReadOnce(data.Dataset):
    def __init__(self, path, read=read_labels):
        self.path, self.read = path, functools.cache(read)

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return self.read(self.path)[index]


def test_a_job_takes_no_batch_of_a_newer_file_than_its_workers_have_read(tmp_path, steer):
    steer(1)
    (path := tmp_path / "last").write_text("47")
    time.sleep(0.02)
    older, newer = (load(ReadOnce(path), 1, shuffle=False) for _ in range(2))
    batches = iter(older)
    assert next(batches) == 0
    path.write_text("470")
    time.sleep(0.02)
    assert list(newer)[-1] == 470
    assert [int(each) for each in batches] == [*range(1, 48)]
    assert "since this job's workers read them" in older.report()["sharing"]


CAT = "int(subprocess.check_output('cat <last', shell=True))"
TRAINS_TWICE = """
import functools, os, pathlib, subprocess, time, ringfeed

@functools.cache
def read_last():
    {}

class Labels:
    def __len__(self): return 48
    def __getitem__(self, index): return (*range(47), read_last())[index]

loaders = [ringfeed.Loader(Labels(), 1, num_workers="auto", shared=True) for _ in range(2)]
for loader, value in zip(loaders, (47, 470)):
    pathlib.Path("last").write_text(str(value))
    os.environ["LAST"] = str(value)
    time.sleep(0.02)
    assert list(loader)[-1] == value
print(loaders[1].report()["sharing"])
"""


@pytest.mark.parametrize(
    ("reader", "start", "reason"),
    [
        (f"return {CAT}", "runpy.run_path('train.py')", "read by another process"),
        (f"return {CAT}", "import train", "read by another process"),
        ("import labels; return labels.LAST", "import train", "import it at the top"),
    ],
    ids=["a process", "a process, as the trainer is imported", "the user's module"],
)
def test_nothing_is_shared_that_rests_on_what_no_trace_shows(tmp_path, reader, start, reason):
    (tmp_path / "labels.py").write_text("import os; LAST = int(os.environ['LAST'])")
    (tmp_path / "train.py").write_text(TRAINS_TWICE.format(reader))
    code = f"import os, runpy, sys; os.chdir('{tmp_path}'); sys.path.append('.'); {start}"
    assert reason in run_python(code)


def test_a_file_counts_whose_library_only_the_worker_imports(tmp_path):
    for name, last in (("labels", 7), ("newer", 70)):
        with contextlib.closing(sqlite3.connect(tmp_path / name)) as database:
            database.execute(f"pragma user_version = {last}")
    run_python(f"""
        import functools, os, sys, time, ringfeed
        os.chdir("{tmp_path}")

        @functools.cache
        def read_last():
            import sqlite3
            return sqlite3.connect("labels").execute("pragma user_version").fetchone()[0]

        class Labels:
            def __len__(self):
                return 8

            def __getitem__(self, index):
                return (*range(7), read_last())[index]

        loaders = [ringfeed.Loader(Labels(), 1, num_workers="auto", shared=True) for _ in range(3)]
        for loader, last in zip(loaders, (7, 7, 70)):
            if last == 70:
                os.replace("newer", "labels")
            time.sleep(0.02)
            assert "_sqlite3" not in sys.modules
            assert list(loader)[-1] == last
        assert loaders[1].stats()["shared_batches"]
    """)


class Mapped(data.Dataset):
    def __init__(self, path, is_held):
        self.path, self.held = path, np.memmap(path, np.int64, "r") if is_held else None

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return int((np.memmap(self.path, np.int64, "r") if self.held is None else self.held)[index])


@pytest.mark.parametrize("is_held", [True, False], ids=["held", "mapped for each sample"])
@pytest.mark.parametrize("is_in_memory", [False, True], ids=["on disk", "in tmpfs"])
def test_a_write_through_a_map_counts(tmp_path, is_in_memory, is_held):
    warnings.filterwarnings("ignore", ".*a worker maps a file in tmpfs")
    loaders = []
    with tempfile.NamedTemporaryFile(dir="/dev/shm" if is_in_memory else tmp_path) as file:
        file.truncate(64)
        writer = np.memmap(file.name, np.int64, "r+")
        for last in (7, 70):
            writer[7] = last
            if last == 70 and not is_held and is_in_memory:
                assert "chmod a-w" in loaders[1].report()["sharing"] and not taken(loaders[1])
                os.chmod(file.name, 0o400)
            time.sleep(0.02)
            for _ in range(2):
                loaders.append(load(Mapped(file.name, is_held), 1, shuffle=False))
                assert [int(each) for each in loaders[-1]] == list(writer)
    assert taken(loaders[3 if is_in_memory else 1]) == 7


READS_AS_IMPORTED = """
import os, ringfeed
LAST = int(os.environ.get("LAST", 0))

class Labels:
    def __len__(self): return 8
    def __getitem__(self, index): return (*range(7), LAST)[index]

if __name__ == "__main__":
    options = {"num_workers": "auto", "shared": True, "multiprocessing_context": "spawn"}
    loaders = [ringfeed.Loader(Labels(), 1, **options) for _ in range(3)]
    for loader, last in zip(loaders, (7, 7, 70)):
        os.environ["LAST"] = str(last)
        assert list(loader)[-1] == last
    assert [each.stats()["shared_batches"] for each in loaders] == [0, 7, 0]
"""


def test_spawned_workers_count_by_what_they_have_imported(tmp_path):
    (tmp_path / "train.py").write_text(READS_AS_IMPORTED)
    subprocess.run([sys.executable, tmp_path / "train.py"], check=True, timeout=150)


def test_nothing_is_kept_for_a_loader_of_another_part_of_the_dataset(monkeypatch):
    monkeypatch.setattr("ringfeed._loading.sharing.member._OPENING_BATCHES", 0)
    parts = map(data.SubsetRandomSampler, (range(1016), range(1016, 1024)))
    train, validate = (load(range(1024), sampler=each) for each in parts)
    list(validate), list(train)
    assert len(trays_open()) < len(train) / 2


HASHES_RARE_WORDS = """
import sys, ringfeed
class Words:
    def __len__(self): return 8
    def __getitem__(self, index): return index if index < 7 else hash("rare")
loader = ringfeed.Loader(Words(), 1, num_workers="auto", shared=True)
print(list(loader)[-1][0] == hash("rare"), loader.stats()["shared_batches"], flush=True)
sys.stdin.read()
"""


def test_jobs_that_hash_text_share_only_with_the_same_secret():
    with contextlib.ExitStack() as stack:
        for secret, count in (("1", 0), ("2", 0), ("1", 7)):
            job = subprocess.Popen(
                [sys.executable, "-c", HASHES_RARE_WORDS],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONHASHSEED": secret},
            )
            assert stack.enter_context(job).stdout.readline() == b"True %d\n" % count


class Scheduled(data.Dataset):
    def __init__(self, strength):
        self.strength = strength

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index * int(self.strength[0])


@pytest.mark.parametrize(
    "make", [lambda: FORK.Array("i", 1), lambda: torch.zeros(1).share_memory_()], ids=["c", "torch"]
)
def test_a_value_in_shared_memory_counts_for_each_batch(make):
    first, second = (
        load(Scheduled(make()), 1, shuffle=False, persistent_workers=True) for _ in range(2)
    )
    for strengths, more in (((0, 0), 7), ((1, 2), 0), ((3, 3), 8)):
        before = taken(second)
        for loader, strength in zip((first, second), strengths, strict=True):
            loader.dataset.strength[0] = strength
            assert [int(each) for each in loader] == [index * strength for index in range(8)]
        assert taken(second) - before == more


def seed_worker(_):
    random.seed(torch.initial_seed())


def test_the_trainers_own_seed_does_not_count(log):
    loaders = [load(Noisy(log, 16), worker_init_fn=seed_worker) for _ in range(2)]
    got = [(torch.manual_seed(nth), list(each))[1] for nth, each in enumerate(loaders)]
    assert_same(*got)
    assert taken(loaders[1]) == 3


def test_many_loaders_leave_the_program_its_descriptors():
    limit = max(map(int, os.listdir("/proc/self/fd"))) + 300

    def job(_):
        before = len(os.listdir("/proc/self/fd"))
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        loaders = [load(range(60 + nth), 1) for nth in range(8)]
        assert [len(list(each)) for each in loaders] == list(range(60, 68))
        return len(os.listdir("/proc/self/fd")) - before

    with jobs(job) as [(_, pipe)]:
        assert answer(pipe) < 50 + limit / 6


def with_precision(sample):
    return sample[0], torch.get_float32_matmul_precision()


def test_a_difference_that_no_fingerprint_shows_stops_the_sharing(log):
    dataset = Noisy(log, 24, shape=with_precision)
    first, second = load(dataset), load(dataset)
    list(first)
    torch.set_float32_matmul_precision("medium")
    try:
        with pytest.warns(RuntimeWarning, match="differs from this job's own"):
            assert_same(list(second), alone(dataset))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert taken(second) == 0


@pytest.mark.parametrize("changes", [0, 1], ids=["maker", "taker"])
def test_new_workers_are_not_trusted_for_the_old_ones(log, changes):
    dataset = Noisy(log, 24, shape=with_precision)
    loaders = [load(dataset), load(dataset, persistent_workers=not changes)]
    assert_same(*map(list, loaders))
    assert taken(loaders[1]) == 5
    warnings.filterwarnings("ignore", ".*differs from this job.s own")
    for nth, loader in enumerate(loaders):
        precision = "medium" if nth == changes else "highest"
        torch.set_float32_matmul_precision(precision)
        try:
            assert {each for _, seen in loader for each in seen} == {precision}
        finally:
            torch.set_float32_matmul_precision("highest")


def test_a_difference_that_shows_only_later_is_an_error(log, monkeypatch):
    monkeypatch.setattr("ringfeed._loading.policies.shared_board._BETWEEN_COMPARISONS", 5)

    def late_time(sample):
        return time.time_ns() if sample[0][0] >= 3 else 0

    first, second = (load(Noisy(log, 12, 1, shape=late_time), 1, shuffle=False) for _ in range(2))
    list(first)
    with pytest.warns(RuntimeWarning), pytest.raises(ringfeed.BadValue, match="Earlier batches"):
        list(second)


def unseeded(sample):
    return np.random.default_rng().random()


class Holding(Noisy):
    def __init__(self, log, held):
        super().__init__(log, 8, 1)
        self.held = held

    def __getitem__(self, index):
        return len(repr([self.held][:0])) + index


class Counted(data.IterableDataset):
    def __iter__(self):
        return iter(range(8))


@pytest.mark.filterwarnings("ignore:num_workers")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda log: load(Noisy(log, 8), num_workers=1), "fixed .give num_workers"),
        (lambda log: load(Counted(), shuffle=False), "fixed .the dataset is iterable"),
        (lambda log: load(Holding(log, FORK.Array("i", 20_000))), "dataset.held is in shared"),
        (lambda log: load(Holding(log, torch.ones(LARGE).share_memory_())), "held is in shared"),
        (lambda log: load(Holding(log, torch.ones(1).untyped_storage())), "cannot be looked into"),
        (lambda log: load(Noisy(log, 8, shape=unseeded)), "generator with no seed"),
    ],
)
def test_a_loader_that_cannot_share_says_so_once(log, make, reason):
    loader = make(log)
    with pytest.warns(RuntimeWarning, match=reason):
        assert list(loader)
    assert list(loader)
    assert loader.report()["sharing"].startswith("Not shared, as")


def fails_at_five(sample):
    if int(sample[0][0]) == 5:
        raise KeyError("five")
    return sample


def test_each_job_gets_its_own_error(log):
    dataset = Noisy(log, 8, 1, shape=fails_at_five)
    loaders = [load(dataset, 1, shuffle=False) for _ in range(3)]
    for loader in loaders:
        batches = iter(loader)
        for index in range(8):
            with pytest.raises(KeyError, match="five") if index == 5 else contextlib.nullcontext():
                assert int(next(batches)[0]) == index
    assert taken(loaders[-1]) == 6


def test_the_state_is_that_of_a_job_that_is_alone_and_a_resumed_job_shares(log):
    dataset = Noisy(log, 48)

    def run(loader):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        batches = iter(loader)
        got = [next(batches) for _ in range(5)]
        state = pickle.loads(pickle.dumps(loader.state_dict()))
        return got + list(batches), state

    first = load(dataset)
    expected, _ = run(first)
    got, state = run(load(dataset))
    assert_same(got, expected)
    for shared in (True, False):
        resumed = load(dataset, shared=shared)
        resumed.load_state_dict(state)
        assert_same(list(resumed), expected[5:])
        assert taken(resumed) == 6 * shared


def test_the_rank_is_the_samplers_and_a_stored_state_keeps_its_own(log, monkeypatch):
    dataset = Noisy(log, 32, 4)

    def as_rank(process, shared):
        monkeypatch.setattr(
            torch.utils.data.dataloader, "_get_distributed_settings", lambda: (4, process)
        )
        sampler = data.DistributedSampler(dataset, num_replicas=2, rank=process // 2)
        return load(dataset, sampler=sampler, shared=shared)

    first = as_rank(2, True)
    expected = list(first)
    second = as_rank(3, True)
    assert_same(list(second), expected)
    assert taken(second) == 3

    for was_shared in (False, True):
        old = as_rank(3, was_shared)
        batches = iter(old)
        next(batches)
        new = as_rank(3, not was_shared)
        new.load_state_dict(old.state_dict())
        rest = list(batches)
        assert torch.equal(rest[0][0], expected[1][0]) == was_shared
        assert_same([*new, *new], rest + list(old))


def test_ranks_whose_sampler_has_no_rank_draw_alike_only_for_the_same_indices(log, monkeypatch):
    def draws(process, indices):
        monkeypatch.setattr(data.dataloader, "_get_distributed_settings", lambda: (4, process))
        ((images, _),) = load(Noisy(log, 8, 4), 2, sampler=indices)
        return images.frac()

    assert torch.equal(draws(0, [0, 2]), draws(1, [0, 2]))
    assert not torch.allclose(draws(0, [0, 2]), draws(2, [1, 3]), atol=0.01)


def test_ranks_whose_shards_are_subsets_draw_alike_only_for_the_same_shard(log, monkeypatch):
    def draws(process):
        monkeypatch.setattr(data.dataloader, "_get_distributed_settings", lambda: (4, process))
        train = data.Subset(Noisy(log, 8, 4), torch.arange(4))
        ((images, _),) = load(data.Subset(train, range(process // 2, 4, 2)), 2)
        return images.frac()

    assert torch.equal(draws(2), draws(3))
    assert not torch.allclose(draws(0), draws(2), atol=0.01)


def test_installed_loaders_and_the_numpy_loader_share(log):
    dataset = Noisy(log, 16)
    with ringfeed.torch.install(shared=True):
        first, second = (
            data.DataLoader(
                dataset, 4, True, num_workers=1, generator=torch.Generator().manual_seed(1)
            )
            for _ in range(2)
        )
        assert_same(list(first), list(second))
    assert ringfeed.torch.stats(second)["shared_batches"] == 3

    numbers = np.arange(16.0)
    first, second = (ringfeed.Loader(numbers, 4, num_workers="auto", shared=True) for _ in range(2))
    assert_same(list(first), list(second))
    assert taken(second) == 3


class Waiting(data.Dataset):
    def __init__(self):
        self.fetch = ringfeed.overlap(time.sleep)

    def __len__(self):
        return 128

    def __getitem__(self, index):
        self.fetch(0.005)
        return index + random.random()


def test_overlapped_reads_are_shared():
    loaders = [load(Waiting()) for _ in range(2)]
    for batches in in_step(*loaders, epochs=2):
        assert_same(batches, alone(Waiting(), epochs=2))
    assert sum(map(taken, loaders)) > 32


@pytest.mark.skipif(
    not hasattr(torch.Generator, "__setstate__"), reason="this torch cannot copy a Generator"
)
def test_a_copy_of_a_loader_is_a_job_of_its_own(log):
    first = load(Noisy(log, 16), shuffle=False)
    copies = copy.deepcopy(first), pickle.loads(pickle.dumps(first))
    expected = list(first)
    copy.copy(first).close()
    for each in copies:
        assert_same(list(each), expected)
        assert taken(each) == 3


def test_ctrl_c_at_any_moment_loses_and_changes_nothing(log):
    dataset = Noisy(log, 4 * 150)
    expected = sums(alone(dataset))
    loaders = [load(dataset) for _ in range(2)]
    iterators, got, chance = list(map(iter, loaders)), ([], []), random.Random(0)
    is_armed = False

    def interrupt(*_):
        if is_armed:
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, interrupt)
    interruptions = 0
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pytest.PytestUnraisableExceptionWarning)
            for nth in range(2 * len(expected)):
                batches, count = got[nth % 2], nth // 2 + 1
                while len(batches) < count:
                    try:
                        is_armed = True
                        signal.setitimer(signal.ITIMER_REAL, chance.expovariate(2000) + 1e-6)
                        # In C, so that no handler runs between next() and the append.
                        batches.extend(map(next, iterators[nth % 2 : nth % 2 + 1]))
                        is_armed = False
                    except KeyboardInterrupt:
                        is_armed = False
                        interruptions += 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert sums(got[0]) == sums(got[1]) == expected
    assert interruptions > 20 and sum(map(taken, loaders)) > 20


def test_the_report_and_inspect_ring_say_who_shares(log, monkeypatch):
    monkeypatch.setattr("ringfeed._loading.accounts.ledger._POSTING_SECONDS", 1e-9)
    dataset = type("Swept", (Noisy,), {})(log, 32)

    def first(pipe):
        loader = load(dataset)
        pipe.send(len(list(loader)))
        pipe.recv()

    with jobs(first) as [(process, pipe)]:
        answer(pipe)
        loader = load(dataset)
        list(loader)
        command = [BUILD / "tools/inspect-ring", "--pid", str(os.getpid()), "--interval", "0.01"]
        seen = json.loads(subprocess.check_output([*command, "--json"]))
        assert b"Sharing: Shared with process" in subprocess.check_output(command)
    said = f"Shared with process {process.pid}. This loader took 7 of its 8 batches"
    assert said in str(loader.report())
    assert loader.report()["epochs"][-1]["shared_batches"] == 7
    assert any(said in each["sharing"] for each in seen["loaders"] if each["dataset"] == "Swept")
    assert "shared batch" not in json.dumps(seen["tables"])


def test_the_jobs_divide_the_cpus_and_one_may_have_what_the_others_leave(log):
    loaders = [load(Noisy(log, 4, size)) for size in (1, 2)]
    for each in loaders:
        list(each)
    first, second = (each._ringfeed_membership._member for each in loaders)
    for busy, left in ((0, 16), (5, 11), (14, 8)):
        second.status = second.status._replace(busy_cpus=busy)
        second.keep_up(is_forced=True)
        first.keep_up(is_forced=True)
        (peer,) = first.roster.peers
        peer.profile = peer.profile._replace(pid=1)  # Loaders of one process count as one job.
        assert first.cpus(1, 16, 16) == left
    peer.profile = peer.profile._replace(cpus=[10_000])
    assert first.cpus(1, 16, 16) == 16

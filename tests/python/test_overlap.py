"""ringfeed.overlap, against torch's loader and a real server."""

import asyncio
import contextlib
import contextvars
import copy
import functools
import gc
import io
import itertools
import logging
import os
import pickle
import random
import signal
import sqlite3
import sys
import threading
import time
import warnings
from random import random as bound_long_ago

import numpy as np
import pytest
import torch
from helpers import eventually, has_ended, run_python, start_python
from overlap_datasets import EveryWayToMark
from slow_store import SlowStore, contents, download
from torch.utils import data
from torch_helpers import Samples, assert_same, seed_all

import ringfeed
from ringfeed._overlap import lending, level
from ringfeed.torch import DataLoader

pytestmark = [pytest.mark.unsanitized, pytest.mark.filterwarnings("error:reads do not overlap")]
ALL_WORKERS = pytest.mark.parametrize("workers", [0, 2, "auto"])
WORKERS = pytest.mark.parametrize("workers", [0, 2, pytest.param("auto", marks=pytest.mark.slow)])


@pytest.fixture
def store():
    with SlowStore() as store:
        yield store


def draws():
    return torch.rand(2), random.random(), random.gauss(0, 1), np.random.randn(1)


def at_once(url):
    """What download() gives, with no server."""
    return contents(url.rpartition("/")[2])


def recording_log():
    """Samples may share a log across a call, but no list."""
    log, handler, events = logging.Logger("events"), logging.Handler(), []
    handler.emit = lambda record: events.append(record.msg)
    log.addHandler(handler)
    return log, events


def once(_):
    return 1


class Remote(data.Dataset):
    """Reads, and then draws from every kind of generator."""

    def __init__(self, url, fetch=download, reads=once, length=24):
        self.url, self.fetch, self.reads, self.length = url, fetch, reads, length
        self.own = np.random.default_rng(5)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        parts = [self.fetch(f"{self.url}/{index}.{nth}") for nth in range(self.reads(index))]
        return b"".join(parts), draws(), self.own.random()


def noisy_collate(samples):
    return data.default_collate(samples), random.random()


def epochs(kind, dataset, workers, count=2, **options):
    seed_all(0)
    options = {"batch_size": 4, "shuffle": True, "collate_fn": noisy_collate} | options
    loader = kind(dataset, num_workers=workers, **options)
    return [list(loader) for _ in range(count)], draws()


def expected(dataset, workers, **options):
    """For a dataset that marks nothing. "auto" has batches of its own."""
    return epochs(DataLoader if workers == "auto" else data.DataLoader, dataset, workers, **options)


@functools.cache
def reference(workers, reads=once, length=24, **options):
    """Of a Remote. Many cases share one."""
    return expected(Remote("", at_once, reads, length), workers, **options)


def marked(function=download, **options):
    return ringfeed.overlap(function, **options)


async def download_async(url):
    host, _, path = url.removeprefix("http://").partition("/")
    reader, writer = await asyncio.open_connection(*host.split(":"))
    writer.write(f"GET /{path} HTTP/1.0\r\n\r\n".encode())
    with contextlib.closing(writer):
        return (await reader.read()).partition(b"\r\n\r\n")[2]


@WORKERS
@pytest.mark.parametrize(
    "reads", [once, lambda _: 2, lambda index: 1 + index % 3], ids=["one", "two", "uneven"]
)
def test_the_batches_are_those_of_torchs_loader(store, workers, reads):
    store.hold_until(3)
    got = epochs(DataLoader, Remote(store.url, marked(), reads), workers)
    assert store.most_at_once > 2
    assert_same(got, reference(workers, reads))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": None, "collate_fn": None},
        {"persistent_workers": True, "prefetch_factor": 5, "batch_size": 5},
        {"prefetch_factor": 1, "drop_last": True, "batch_size": 7},
    ],
)
def test_other_options_and_an_async_function(store, options):
    got = epochs(DataLoader, Remote(store.url, marked(download_async)), 2, **options)
    assert_same(got, reference(2, **options))


@ALL_WORKERS
def test_the_numpy_loader(store, workers):
    def run(fetch):
        seed_all(0)
        dataset = Samples(12, lambda index: (fetch(f"{store.url}/{index}"), np.random.rand()))
        loader = ringfeed.Loader(data.Subset(dataset, range(12)), 4, num_workers=workers)
        return list(loader), list(loader)

    store.hold_until(4)
    assert_same(run(marked()), run(at_once))
    assert store.most_at_once >= 4


def test_an_epoch_that_is_left_draws_as_torchs_does(store):
    def run(kind, fetch):
        seed_all(0)
        loader = kind(Remote(store.url, fetch), 2, num_workers=2, persistent_workers=True)
        return next(iter(loader)), list(loader)

    assert_same(run(DataLoader, marked()), run(data.DataLoader, at_once))


def test_a_slow_read_holds_up_neither_the_next_batch_nor_second_reads(store):
    wanted = {f"/{index}.0" for index in range(8)}
    second = {f"/{index}.1" for index in range(4)}
    waits_for = {"0.0": wanted, "0.1": second}
    seen = {}

    def may_answer(name):
        seen[name] = waits_for.get(name, set()) <= store.requests.keys()
        return seen[name]

    store.may_answer = may_answer
    list(DataLoader(Remote(store.url, marked(), lambda _: 2, 8), 4, num_workers=1))
    assert seen["0.0"] and seen["0.1"] and set(store.requests.values()) == {1}


@pytest.mark.parametrize("workers", [0, 1])
def test_the_order_of_all_else_depends_on_neither_timing_nor_limit_nor_cache(store, workers):
    def order(fetch, pause=0):
        log, events = recording_log()

        def sample(index):
            log.info(index)
            fetch(f"{store.url}/{index}")
            assert threading.current_thread() is threading.main_thread()
            log.info(-index)
            return str(events)

        loader = DataLoader(Samples(12, sample), 3, num_workers=workers)
        return [(time.sleep(pause), batch)[1] for batch in loader]

    first, cached = order(marked()), ringfeed.cache(marked())
    assert first[0][0] == str([*range(6 if workers else 3), 0])
    assert order(marked(limit=1), pause=0.01) == first
    for index in range(0, 12, 2):
        cached(f"{store.url}/{index}")
    assert order(cached) == first


@pytest.mark.parametrize(("workers", "limit"), [(0, 3), (2, 6)])
@pytest.mark.parametrize("fetch", [download, download_async])
def test_the_limit_is_reached_and_kept_by_all_workers_together(store, workers, limit, fetch):
    store.hold_until(limit)
    list(DataLoader(Remote(store.url, marked(fetch, limit=limit)), 6, num_workers=workers))
    assert store.most_at_once == limit


class DrawsEarly(Remote):
    def __getitem__(self, index):
        early = (draws(), self.own.random()) if index % 4 else ((torch.zeros(2), 0, 0, [0]), 0)
        self.fetch(f"{self.url}/{index}")
        between = random.random() if index % 3 else 0.0
        return early[0][1] + early[1], between, super().__getitem__(index)


@WORKERS
def test_draws_before_and_between_reads_repeat_whatever_the_limit_and_the_cache(store, workers):
    def run(fetch, **options):
        return epochs(DataLoader, DrawsEarly(store.url, fetch), workers, shuffle=False, **options)

    first = run(marked())
    assert_same(run(marked(at_once, limit=1), prefetch_factor=4 if workers else None), first)
    assert_same(run(ringfeed.cache(marked(at_once))), first)
    early = [each for epoch in first[0] for (batch, _) in epoch for each in batch[0].tolist()]
    assert len(set(early) - {0}) == 2 * 18


def test_a_draw_that_decides_on_a_read_is_not_biased():
    fetch = marked(abs)

    def sample(index):
        before = random.random() < 0.5 and fetch(1)
        fetch(0)
        return int(before), int(random.random() < 0.5 and fetch(1))

    random.seed(0)
    shares = np.concatenate(list(ringfeed.Loader(Samples(800, sample), 8, num_workers=0)), 1)
    assert abs(shares.mean(1) - 0.5).max() < 0.07


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sample_that_seeds_itself_is_as_in_torch(store, workers):
    def sample(fetch, index):
        seed_all((torch.initial_seed() + 1) % 1000 if index < 0 else index)
        with torch.random.fork_rng():
            return fetch(f"{store.url}/{index}"), draws()

    def derived(fetch, index):
        own = np.random.default_rng([torch.initial_seed(), index])
        return fetch(f"{store.url}/{index}"), own.random()

    for make in (sample, derived):
        ours, stock = (Samples(8, functools.partial(make, each)) for each in (marked(), at_once))
        assert_same(epochs(DataLoader, ours, workers), expected(stock, workers))


@pytest.mark.parametrize(
    ("get", "put", "draw"),
    [
        (torch.get_rng_state, torch.set_rng_state, lambda: torch.rand(1).item()),
        (random.getstate, random.setstate, random.random),
        (np.random.get_state, np.random.set_state, np.random.rand),
    ],
)
def test_a_state_that_is_saved_across_a_read_gives_the_same_draw_again(get, put, draw):
    fetch = marked(abs)

    def sample(index):
        state, _, first = get(), fetch(index), draw()
        put(state)
        return first, (fetch(index), draw())[1]

    ((first, second),) = DataLoader(Samples(6, sample), 6)
    assert torch.equal(first, second) and len(first.unique()) == 6


class DrawsInside:
    def __init__(self):
        self.own = random.Random(0)

    @ringfeed.overlap
    def fetch(self, pause):
        time.sleep(pause)
        return self.own.random() + random.random()

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.fetch(ord(os.urandom(1)) / 50_000)


def test_a_generator_that_only_the_marked_function_has_repeats_too():
    assert_same(*(epochs(DataLoader, DrawsInside(), 0, batch_size=6) for _ in range(2)))


class Retries:
    """The client would take its jitter from the dataset's generator, but no read fails."""

    def __init__(self):
        self.rng = random.Random(0)
        self.client = {"jitter": self.rng}

    def __len__(self):
        return 4

    def download(self, index):
        return index if index >= 0 else self.client["jitter"].random()

    def __getitem__(self, index):
        return self.download(index) + self.rng.random()


@pytest.mark.parametrize("way", ["in place", "in the class"])
def test_a_mark_changes_no_seed_of_the_datasets_own_generator_under_auto(way):
    def run(wrap):
        if way == "in the class":
            dataset = type("Marked", (Retries,), {"download": wrap(Retries.download)})()
        else:
            dataset = type("Marked", (Retries,), {"download": Retries.download})()
            dataset.download = wrap(dataset.download)
        seed_all(0)
        return next(iter(ringfeed.Loader(dataset, 4, num_workers="auto"))).tolist()

    cache = functools.partial(ringfeed.cache, ignore="client")
    seed_all(0)
    wanted = next(iter(ringfeed.Loader(Retries(), 4, num_workers="auto"))).tolist()
    wraps = [marked]
    if way == "in place":
        wraps += lambda f: cache(marked(f)), lambda f: marked(cache(f))
    assert [run(each) for each in wraps] == [wanted] * len(wraps)


def test_an_attribute_may_be_set_once_or_to_the_same_value_or_after_the_read():
    class Sets(Samples):
        table = None

        def __getitem__(self, index):
            self.table = self.table or [5]
            self.folder = f"photos/{self.length}"
            self.last = self.make(index)
            return self.last + self.table[0]

    assert torch.cat(list(DataLoader(Sets(8, marked(abs)), 4))).tolist() == list(range(5, 13))


def test_a_draw_of_torchs_spare_normal_value_is_seen():
    lender, generator = lending.Lender(), torch.Generator()
    lender.manage({"own": generator})
    state, marks = generator.get_state(), [lender.marks()]
    for _ in range(2):
        torch.randn(1, generator=generator, dtype=torch.float64)
        marks.append(lender.marks())
    generator.set_state(state)
    assert marks[0] != marks[1] != marks[2] and lender.marks() == marks[0]


@ALL_WORKERS
def test_a_local_copy_changes_no_batch(tmp_path, workers):
    def sample(fetch, index):
        if not os.path.exists(f"{folder}/{index}"):
            fetch(index)
        return draws()

    folder = str(tmp_path)
    for index in (0, 1, 5):
        (tmp_path / str(index)).touch()
    ours, stock = (Samples(8, functools.partial(sample, each)) for each in (marked(abs), abs))
    options = {"count": 1, "worker_init_fn": lambda number: np.random.seed(number)}
    assert_same(epochs(DataLoader, ours, workers, **options), expected(stock, workers, **options))


def test_a_sample_that_may_make_no_call_is_not_biased_or_else_waits_for_its_turn():
    def counting(index):
        made.append(index)
        return sample(index)

    def sample(index):
        return int(random.random() < 0.5 and fetch(1))

    fetch, made = marked(abs), []
    seed_all(0)
    assert abs(torch.cat(list(DataLoader(Samples(800, sample), 8))).sum() - 400) < 55
    with pytest.warns(RuntimeWarning, match="makes no marked call may change made"):
        list(DataLoader(Samples(64, counting), 8))
    assert made == list(range(64))


def test_a_collate_fn_that_gathers_an_async_dataset_still_gets_the_coroutines():
    class Plain(Samples):
        async def __getitem__(self, index):
            return index

    async def gather(coroutines):
        return await asyncio.gather(*coroutines)

    loader = DataLoader(Plain(4), 2, collate_fn=lambda each: asyncio.run(gather(each)))
    assert list(loader) == [[0, 1], [2, 3]]


def test_a_repeated_index_draws_afresh_inside_its_call():
    dataset = Samples(1, marked(lambda _: torch.rand(1) + random.random()))
    assert len(torch.cat(list(DataLoader(dataset, sampler=[0] * 6))).unique()) == 6


def test_redirected_output_and_caught_warnings_stay_the_samples_own():
    def sample(index):
        with (
            warnings.catch_warnings(record=True) as caught,
            contextlib.redirect_stdout(io.StringIO()) as out,
        ):
            warnings.simplefilter("always")
            print(fetch(index), end="")
            warnings.warn(str(index), stacklevel=1)
        return out.getvalue() + "".join(str(each.message) for each in caught)

    fetch, stdout, filters = marked(abs), sys.stdout, warnings.filters
    assert list(DataLoader(Samples(3, sample), 3)) == [["00", "11", "22"]]
    assert sys.stdout is stdout and warnings.filters is filters


def test_a_streams_calls_draw_afresh_in_each_batch():
    stream = Streamed("", marked(lambda _: random.random()))
    stream.__class__ = type("Plain", (Streamed,), {"__iter__": lambda s: map(s.fetch, range(6))})
    assert len(torch.cat(list(DataLoader(stream, 2))).unique()) == 6


def test_a_subsets_own_getitems_and_a_samples_own_loop_are_used():
    async def negate(index):
        return -index

    async def gather(index):
        return sum(await asyncio.gather(fetch(index), fetch(index))) + plain(1)

    class Reversed(data.Subset):
        def __getitems__(self, indices):
            return [self.dataset[each] for each in reversed(indices)]

    fetch, plain = marked(negate), marked(abs)
    dataset = Samples(3, lambda index: asyncio.run(gather(index)))
    assert next(iter(DataLoader(dataset, 3))).tolist() == [1, -1, -3]
    assert next(iter(DataLoader(Reversed(dataset, range(3)), 3))).tolist() == [-3, -1, 1]


def jitter(own):
    random.uniform(0, 1), bound_long_ago(), random.gauss(0, 1), random.randrange(9)
    np.random.randn(), np.random.randint(9), torch.rand(1), torch.empty(1).uniform_(), own.random()


@pytest.mark.filterwarnings("error:another thread")
@WORKERS
@pytest.mark.parametrize("where", ["thread", "a further thread", "loop"])
def test_a_retrys_jitter_changes_no_batch(store, workers, where):
    def fetch(url):
        if where == "thread":
            jitter(dataset.own)
        else:
            further = threading.Thread(target=jitter, args=(dataset.own,))
            further.start()
            further.join()
        return download(url)

    async def fetch_async(url):
        jitter(dataset.own)
        return await download_async(url)

    dataset = Remote(store.url, marked(fetch_async if where == "loop" else fetch), length=12)
    got = epochs(DataLoader, dataset, workers, count=1)
    assert_same(got, reference(workers, length=12, count=1))


def test_draws_inside_a_marked_function_repeat_and_differ():
    def run():
        dataset = Samples(8, marked(lambda _: random.random()))
        batches, _ = epochs(DataLoader, dataset, 1, shuffle=False, persistent_workers=True)
        return [each for epoch in batches for batch, _ in epoch for each in batch.tolist()]

    assert run() == run() and len(set(run())) == 16


@WORKERS
@pytest.mark.parametrize("kind", [Remote, DrawsEarly])
def test_it_resumes_exactly(workers, kind):
    def late(url):
        time.sleep(ord(os.urandom(1)) / 100_000)
        return at_once(url)

    def make():
        persistent = {"persistent_workers": bool(workers), "snapshot_every_n_steps": 2}
        return DataLoader(kind("", marked(late)), 3, True, num_workers=workers, **persistent)

    seed_all(0)
    loader = make()
    list(loader)
    batches = iter(loader)
    list(itertools.islice(batches, 3))
    state = pickle.dumps(loader.state_dict())
    rest = list(batches), list(loader)
    seed_all(1)
    resumed = make()
    resumed.load_state_dict(pickle.loads(state))
    assert_same((list(resumed), list(resumed)), rest)


@pytest.mark.parametrize("workers", [2, "auto"])
def test_a_worker_that_dies_in_a_call_is_replaced_or_reported(tmp_path, workers):
    def fetch(url):
        if url.endswith("/17") and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return at_once(url)

    def run(**options):
        return epochs(DataLoader, DrawsEarly("", marked(fetch)), workers, 1, **options)

    with pytest.raises(ringfeed.WorkerFailed, match="killed by signal"):
        run()
    whole = run()
    (tmp_path / "died").unlink()
    with pytest.warns(RuntimeWarning, match="Starting another"):
        assert_same(run(restart_workers=1), whole)


class Batched(Remote):
    def __getitems__(self, indices):
        return [self.fetch(f"{self.url}/{indices[0]}"), *(random.random() for _ in indices)]


class Streamed(data.IterableDataset):
    def __init__(self, url, fetch):
        self.url, self.fetch = url, fetch

    def __iter__(self):
        return ((self.fetch(f"{self.url}/{index}"), draws()) for index in range(6))


def joined(url, fetch):
    local = Samples(8, lambda _: (b"", draws(), 0.0))
    return data.Subset(data.ConcatDataset([local, Remote(url, fetch, length=8)]), range(-14, 0))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", [Batched, Streamed, joined])
def test_other_kinds_of_dataset(store, workers, make):
    fetch = marked(lambda url: (random.random(), download(url))[1])
    options = {"shuffle": make is not Streamed, "collate_fn": list}
    got = epochs(DataLoader, make(store.url, fetch), workers, **options)
    assert_same(got, expected(make(store.url, at_once), workers, **options))


class Async(Remote):
    async def __getitem__(self, index):
        return await self.read(f"{self.url}/{index}.0"), draws(), self.own.random()

    async def read(self, url):
        return await self.fetch(url)


class CallsPlainFunction(Async):
    async def read(self, url):
        return self.fetch(url)


class HoldsSemaphore(Async):
    semaphore = None

    async def read(self, url):
        self.semaphore = self.semaphore or asyncio.Semaphore(3)
        async with self.semaphore:
            return await self.fetch(url)


class Gathers(Async):
    async def read(self, url):
        return (await asyncio.gather(*[self.fetch(each) for each in (url, f"{url}+")]))[0]


ASYNC = {
    "marked": lambda url: Async(url, marked(download_async)),
    "cached": lambda url: Async(url, marked(ringfeed.cache(download_async))),
    "plain function": lambda url: CallsPlainFunction(url, marked()),
    "not marked": lambda url: Async(url, download_async),
    "semaphore": lambda url: HoldsSemaphore(url, download_async),
    "gather": lambda url: Gathers(url, marked(download_async)),
}


@pytest.mark.parametrize(("case", "workers"), [*((each, 0) for each in ASYNC), ("marked", 2)])
def test_an_async_dataset_gives_the_batches_of_its_plain_twin(store, case, workers):
    got = epochs(DataLoader, ASYNC[case](store.url), workers, batch_size=8)
    assert store.most_at_once > 1
    assert_same(got, reference(workers, batch_size=8))


def test_async_samples_that_wait_for_each_others_lock_go_on(monkeypatch):
    monkeypatch.setattr("ringfeed._overlap.turns._STUCK_SECONDS", 0.01)

    class Twice(Samples):
        async def __getitem__(self, index):
            for _ in range(2):
                async with self.make:
                    await asyncio.sleep(0.001)
            self.length += 0
            return random.random()

    got = epochs(DataLoader, Twice(4, asyncio.Lock()), 0, 1)
    assert_same(got, expected(Samples(4, lambda _: random.random()), 0, count=1))


@WORKERS
@pytest.mark.parametrize("place", ["before", "inside", "after"])
def test_an_exception_arrives_at_its_own_sample(workers, place):
    def run(kind, wrap):
        def check(where, index):
            return 1 / (index != 6 or where != place)

        fetch = wrap(functools.partial(check, "inside"))

        def sample(index):
            return check("before", index), fetch(index), random.random(), check("after", index)

        seed_all(0)
        batches = iter(kind(Samples(20, sample), 4, num_workers=workers))
        first = next(batches)
        with pytest.raises(ZeroDivisionError) as caught:
            next(batches)
        return (first, list(batches)), str(caught.value) + str(vars(caught.value).get("__notes__"))

    got, message = run(DataLoader, marked)
    assert "at index 6." in message
    assert_same(got, run(DataLoader if workers == "auto" else data.DataLoader, lambda f: f)[0])


def test_each_sample_has_its_own_context_and_the_workers_handles():
    variable, local = contextvars.ContextVar("variable"), threading.local()
    contexts = [
        contextlib.nullcontext,
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu", torch.float16),
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ]

    def look(_=None):
        made = torch.ones(1, 1, requires_grad=True) @ torch.ones(1, 1)
        return str(
            (made.requires_grad, made.is_inference(), made.dtype, made.device, variable.get())
        )

    def init(_):
        variable.set("worker")
        local.database = sqlite3.connect(":memory:")

    def sample(fetch, index):
        outer, token = look(), variable.set(index)
        with contexts[index % len(contexts)]():
            inner = fetch(index), look()
        variable.reset(token)
        return outer, inner, look(), local.database.execute("select 1").fetchone()

    ours, stock = (Samples(12, functools.partial(sample, each)) for each in (marked(look), look))
    options = {"count": 1, "worker_init_fn": init, "batch_size": 6}
    assert_same(epochs(DataLoader, ours, 1, **options), expected(stock, 1, **options))


@pytest.mark.parametrize("kind", [threading.Lock, threading.RLock])
def test_a_lock_that_is_held_across_a_call_raises_and_does_not_hang(monkeypatch, kind):
    monkeypatch.setattr("ringfeed._overlap.sample._LOCK_SECONDS", 0.01)
    lock, fetch = kind(), marked(abs)

    def sample(index):
        with lock:
            return fetch(index)

    with pytest.raises(ringfeed.BadValue, match="holds lock while it calls"):
        list(DataLoader(Samples(4, sample), 4))
    assert "unlocked" in repr(lock)


CACHES = {
    "outside": lambda: ringfeed.cache(marked()),
    "inside": lambda: marked(ringfeed.cache(download)),
    "around a caller": lambda: ringfeed.cache(functools.partial(lambda f, url: f(url), marked())),
    "in the call": lambda: marked(
        functools.partial(lambda f, url: f(url), ringfeed.cache(download))
    ),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("case", CACHES)
def test_a_cache_keeps_each_value_though_other_samples_draw(store, case, workers):
    fetch = CACHES[case]()
    download(f"{store.url}/imports")
    got = epochs(DataLoader, Remote(store.url, fetch, length=64), workers, batch_size=8)
    assert 64 < store.requests.total() < 64 + 16  # Some hits are made again, to compare.
    assert_same(got, reference(workers, length=64, batch_size=8))


def test_hits_make_no_calls():
    loader = DataLoader(Samples(64, marked(ringfeed.cache(abs))), 8)
    for _ in range(3):
        list(loader)
    first, _, last = (each["overlapped"] for each in loader.report()["epochs"])
    assert (first["calls"], last) == (64, None)


@pytest.mark.parametrize(
    "draw", [random.random, np.random.rand, lambda: np.random.default_rng().random()]
)
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_cache_still_sees_its_own_calls_draws(draw, is_inside):
    fetch = marked((lambda _: draw()) if is_inside else abs)
    load = ringfeed.cache(fetch if is_inside else lambda index: fetch(index) + draw())
    with pytest.raises(ringfeed.Error, match="random|entropy"):
        list(DataLoader(Samples(64, load), 8))
    assert load.stats()["entries"] == 0


def test_a_cached_call_depends_on_its_own_files_alone(tmp_path):
    for index in range(24):
        (tmp_path / str(index)).write_text("old")
    time.sleep(0.02)
    folder = str(tmp_path)

    def read(index):
        with open(f"{folder}/{index}") as file:
            return file.read()

    load = ringfeed.cache(marked(read))
    loader = DataLoader(Samples(24, load), 24)
    assert list(loader) == [["old"] * 24]
    (tmp_path / "5").write_text("new")
    assert list(loader) == [["old"] * 5 + ["new"] + ["old"] * 18]
    assert load.stats()["misses"] == 25


@pytest.mark.slow
def test_every_way_to_mark_is_copied_and_spawned():
    def run(dataset, **options):
        loader = ringfeed.Loader(dataset, 4, **options)
        return list(loader), loader.report()["epochs"][0]["overlapped"]["calls"]

    dataset = EveryWayToMark()
    batches, calls = run(dataset, multiprocessing_context="spawn")
    assert batches[0][0][3].tolist() == [3, 4, 3, 3, 4, 3] and calls >= 8 * 5
    assert_same(run(copy.deepcopy(dataset))[0], batches)
    twin = pickle.loads(pickle.dumps(dataset))
    twin.offset = 10
    assert (twin.shadowed(1), twin.awaits(1), dataset.shadowed(1)) == (
        11,
        11,
        2,
    )


def test_anywhere_else_it_is_a_plain_call(store):
    async def in_a_coroutine():
        return await marked(download_async)(f"{store.url}/1")

    async def in_a_notebook():
        return (lambda: marked(download_async)(f"{store.url}/1"))()

    assert marked(threading.current_thread)() is threading.current_thread()
    assert asyncio.run(in_a_coroutine()) == asyncio.run(in_a_notebook()) == contents(1)
    got = expected(Remote(store.url, marked(download_async), length=8), 2, count=1)
    assert_same(got, reference(2, length=8, count=1))


@pytest.mark.parametrize(
    ("function", "limit", "words"),
    [([], None, "give the function"), (abs, 0, "1 or more"), (abs, 1.5, "a number of calls")],
)
def test_bad_arguments(function, limit, words):
    with pytest.raises(ringfeed.Error, match=words):
        ringfeed.overlap(function, limit=limit)


@pytest.mark.parametrize("fetch", [download, download_async])
def test_a_call_that_never_returns_is_named_and_times_out(store, monkeypatch, fetch):
    monkeypatch.setattr("ringfeed._loading.workers.pool._BUSY_GRACE", 0.05)
    store.may_answer = lambda name: name != "5.0"
    dataset = Remote(store.url, marked(fetch))
    batches = iter(DataLoader(dataset, 4, num_workers=1, timeout=1.5, warn_after=0.5))
    next(batches)
    named = rf"index 5 awaits {fetch.__name__}\('{store.url}/5.0'\):\n"
    with pytest.warns(RuntimeWarning, match=named), pytest.raises(RuntimeError, match="timed out"):
        next(batches)


@pytest.mark.parametrize("workers", [0, 1])
def test_ctrl_c_ends_a_program_whose_call_never_returns(workers):
    program = start_python(f"""
        import os, threading, ringfeed
        from ringfeed._loading.workers import pool

        pool._BUSY_GRACE = 0.05

        @ringfeed.overlap(limit=1)
        def fetch(index):
            print(os.getpid(), flush=True)
            threading.Event().wait()

        class Stuck(list):
            def __getitem__(self, index):
                return fetch(index)

        list(ringfeed.Loader(Stuck(range(8)), 4, num_workers={workers}))
    """)
    pid = int(program.stdout.readline())
    os.killpg(program.pid, signal.SIGINT)
    assert "KeyboardInterrupt" in program.communicate()[1]
    eventually(lambda: has_ended(pid))


def test_after_ctrl_c_with_no_workers_the_samples_are_unwound_and_the_batch_is_made_again():
    (log, events), pressed, threads = recording_log(), [], set(threading.enumerate())
    is_caught = threading.Event()

    @ringfeed.overlap
    def fetch(index):
        if index == 4 and not pressed:
            pressed.append(eventually(lambda: sum(events) == 4))
            os.kill(os.getpid(), signal.SIGINT)
            is_caught.wait()

    def sample(index):
        log.info(1)
        try:
            fetch(index)
        finally:
            log.info(-1)
        return random.random()

    random.seed(0)
    batches = iter(ringfeed.Loader(Samples(8, sample), 4, num_workers=0))
    first = next(batches)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    is_caught.set()
    assert sum(events) == 0
    got = [*first, *next(batches)]
    random.seed(0)
    assert got == [random.random() for _ in range(8)]
    assert list(batches) == []
    gc.collect()  # The interruption's traceback holds the first attempt in a cycle.
    eventually(lambda: set(threading.enumerate()) <= threads)


def test_a_dataset_that_marks_nothing_starts_and_imports_nothing():
    run_python("""
        import sys, threading, ringfeed
        ringfeed.overlap(abs)
        list(ringfeed.Loader(range(4), 2, num_workers=0))
        assert "greenlet" not in sys.modules and threading.active_count() == 1
    """)


def levels(latency, rounds=60):
    """A Level's values, where `latency` gives the seconds for a round and so many at once."""
    found, chance, values = level.Level(), random.Random(0), []
    while found.round < rounds:
        found.is_reached, before = True, found.round
        found.note(before, latency(before, found.value) * chance.lognormvariate(0, 0.4))
        values += [found.value] * (found.round - before)
    return values


def test_the_level_follows_what_the_store_can_serve():
    assert levels(lambda *_: 0.05)[7:] == [level.MOST] * 53
    full = levels(lambda _, at_once: 0.05 * max(at_once / 32, 1))
    assert min(full[5:]) >= 24 and max(full[5:]) <= 128
    shrinks = levels(lambda round_, at_once: 0.05 * max(at_once / (256 if round_ < 20 else 8), 1))
    assert shrinks[19] == level.MOST and max(shrinks[30:]) <= 32
    slower_for_all = levels(lambda round_, _: 0.05 if round_ < 20 else 0.5)
    assert slower_for_all[-1] == level.MOST


@pytest.mark.slow
def test_auto_reads_more_at_once_and_starts_no_more_processes(monkeypatch):
    monkeypatch.setattr("ringfeed._processes.machine.cpus", lambda _: 2)
    loader = DataLoader(
        Samples(1200, marked(lambda _: time.sleep(0.02) or 0)), 4, num_workers="auto"
    )
    list(loader)
    (epoch,) = loader.report()["epochs"]
    calls = epoch["overlapped"]
    assert calls["calls"] >= 1200 and calls["seconds"] >= 24 and len(epoch["private_bytes"]) <= 3
    assert "Overlapped calls: 1,2" in str(loader.report())


@pytest.mark.parametrize(
    ("limit", "change", "words"), [(1, None, "Raise the limit"), (8, "auto", "further ahead")]
)
def test_the_report_says_what_holds_up_overlapped_calls(limit, change, words):
    loader = DataLoader(Samples(8, marked(lambda _: time.sleep(0.03) or 0, limit=limit)), 4)
    list(loader)
    report = loader.report()
    assert report["change"] == change and words in report["advice"]
    assert report["epochs"][0]["slowest"][0]["seconds"] >= 0.03

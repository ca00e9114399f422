"""Deaths, hangs and interruptions."""

import itertools
import os
import signal
import threading
import time
import warnings

import psutil
import pytest
import torch
from helpers import FORK, eventually, has_ended, start_python
from torch_helpers import Samples, Stream, assert_same, image, random_sample, seed_all

from ringfeed.torch import DataLoader


def stuck_at(stuck):
    def sample(index):
        if index == stuck:
            time.sleep(600)
        return index

    return sample


def test_a_killed_worker_is_named_with_its_signal_while_another_is_awaited():
    batches = iter(DataLoader(Samples(9, stuck_at(0)), num_workers=2))
    workers = batches._workers
    os.kill(workers[1].pid, signal.SIGKILL)
    words = rf"worker \(pid {workers[1].pid}\) is killed by signal: Killed.*SIGKILL.*worker 1"
    for _ in range(2):  # It never turns into a clean end.
        with pytest.raises(RuntimeError, match=words):
            next(batches)
    assert not workers[0].is_alive()


@pytest.mark.parametrize("leave", [os._exit, exit])
def test_a_worker_that_exits_is_reported_and_the_next_epoch_starts_afresh(leave):
    fatal = FORK.Value("i", 2)
    dataset = Samples(4, lambda index: leave(3) if index == fatal.value else index)
    loader = DataLoader(dataset, None, num_workers=1, persistent_workers=True)
    with pytest.raises(
        RuntimeError, match=r"\(pid\(s\) \d+\) exited unexpectedly with exit code 3.*samples 2"
    ):
        list(loader)
    fatal.value = -1
    assert list(loader) == [0, 1, 2, 3]


def test_a_timeout_has_torchs_words_and_can_be_waited_out():
    release = FORK.Event()
    batches = iter(
        DataLoader(Samples(2, lambda n: release.wait() and n), None, num_workers=1, timeout=0.2)
    )
    with pytest.raises(RuntimeError, match=r"^DataLoader timed out after 0\.2 seconds$"):
        next(batches)
    release.set()
    time.sleep(0.5)
    assert list(batches) == [0, 1]


def test_a_hang_gives_one_warning_with_the_workers_stack():
    def slow_sample(index):
        time.sleep(2.5 if index == 3 else 0)
        return index

    batches = iter(DataLoader(Samples(4, slow_sample), 2, num_workers=2, warn_after=1))
    pid = batches._workers[1].pid
    with pytest.warns(RuntimeWarning) as caught:
        assert len(list(batches)) == 2
    (text,) = (str(each.message) for each in caught if "worker 1" in str(each.message))
    assert all(words in text for words in ("rank 0", f"pid {pid}", "[2, 3]", "in slow_sample"))


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(first)
        self.lock = threading.Lock()


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_what_cannot_be_pickled_is_a_clear_error_and_the_epoch_goes_on():
    class Local(LookupError):
        pass

    def sample(index):
        if index in (1, 2):
            raise Unpicklable("odd", 0) if index == 1 else Local("local")
        graph = torch.ones(1, requires_grad=True) * 2
        return {0: threading.Lock(), 3: Unloadable(), 4: graph}.get(index, index)

    batches = iter(DataLoader(Samples(6, sample), None, num_workers=1))
    for kind, words in [
        (TypeError, "cannot be pickled"),
        (RuntimeError, "Unpicklable: odd"),
        (LookupError, "Local: local"),
        (ValueError, "unpickling a batch"),
        (TypeError, "detach"),
    ]:
        with pytest.raises(kind, match=words):
            next(batches)
    assert list(batches) == [5]


@pytest.mark.parametrize("dataset", [Samples(2), Stream(2)])
def test_a_failing_worker_init_fn(dataset):
    with pytest.raises(ZeroDivisionError, match="worker process 0"):
        list(DataLoader(dataset, num_workers=1, worker_init_fn=lambda worker: 1 / worker))


def test_break_two_iterators_at_once_and_nested_loaders():
    inner = Samples(2, lambda index: sum(DataLoader(range(3), None)) + index)
    loader = DataLoader(Samples(4, int), None, num_workers=2)
    batches = iter(loader)
    workers = batches._workers
    next(batches)
    del batches
    assert not any(worker.is_alive() for worker in workers)
    assert list(zip(loader, loader, strict=True)) == [(n, n) for n in range(4)]
    assert [[n, *DataLoader(inner, None, num_workers=1)] for n in loader] == [
        [n, 3, 4] for n in range(4)
    ]


def test_a_loader_outlives_the_thread_that_started_it():
    started = []
    thread = threading.Thread(
        target=lambda: started.append(iter(DataLoader(range(50), None, num_workers=1)))
    )
    thread.start()
    thread.join()
    time.sleep(0.4)
    assert list(started.pop()) == list(range(50))


def test_ctrl_c_and_a_killed_trainer():
    trainer = start_python("""
        import ctypes, multiprocessing, time
        from ringfeed.torch import DataLoader
        from torch_helpers import Samples

        mode = multiprocessing.RawValue("i", 0)

        def sample(index):
            while mode.value == 0:
                time.sleep(0.01)
            if mode.value == 2:
                ctypes.PyDLL(None).sleep(600)  # It holds the GIL.
            return index

        loader = DataLoader(Samples(4, sample), None, num_workers=2, persistent_workers=True)
        pids = lambda: [worker.pid for worker in loader._iterator._workers]
        try:
            batches = iter(loader)
            print(*pids(), flush=True)
            next(batches)
        except KeyboardInterrupt:
            mode.value = 1
            print(list(loader), *pids(), flush=True)
        mode.value = 2
        batches = iter(loader)
        print("stuck", flush=True)
        next(batches)
    """)
    try:
        pids = trainer.stdout.readline()
        time.sleep(0.5)
        os.killpg(trainer.pid, signal.SIGINT)
        assert trainer.stdout.readline() == f"[0, 1, 2, 3] {pids}"
        assert trainer.stdout.readline() == "stuck\n"
        time.sleep(0.2)
    finally:
        trainer.kill()
    eventually(lambda: all(map(has_ended, pids.split())))
    assert trainer.communicate() == ("", "")


def test_close_ends_persistent_workers_even_stuck_ones():
    loader = DataLoader(Samples(4, stuck_at(1)), None, num_workers=2, persistent_workers=True)
    batches = iter(loader)
    workers = batches._workers
    os.kill(workers[0].pid, signal.SIGSTOP)
    loader.close()
    assert not any(worker.is_alive() for worker in workers)
    with pytest.raises(RuntimeError, match="closed"):
        next(batches)


def test_workers_sleep_for_a_slow_trainer_and_stats_say_who_is_slow():
    loader = DataLoader(Samples(16, image), 2, num_workers=2)
    batches = iter(loader)
    workers = [psutil.Process(worker.pid) for worker in batches._workers]
    time.sleep(0.5)
    before = sum(
        worker.num_ctx_switches().voluntary + sum(worker.cpu_times()[:2]) * 1000
        for worker in workers
    )
    time.sleep(1)
    after = sum(
        worker.num_ctx_switches().voluntary + sum(worker.cpu_times()[:2]) * 1000
        for worker in workers
    )
    assert after - before < 100  # Wake-ups and milliseconds.
    list(batches)
    assert loader.stats()["bottleneck"] == "trainer"

    loader = DataLoader(Samples(8, lambda _: time.sleep(0.1) or 0), num_workers=2)
    list(loader)
    assert loader.stats()["bottleneck"] == "workers"

    slow_sampler = (time.sleep(0.05) or [0] for _ in range(12))
    loader = DataLoader(range(1), batch_sampler=slow_sampler, num_workers=2)
    list(loader)
    assert loader.stats()["bottleneck"] == "workers"
    assert loader.stats()["trainer_wait_seconds"] >= 0.6


class TestRestart:
    @staticmethod
    def failing_once(how, *fatal):
        pending = FORK.RawArray("b", [True] * len(fatal))

        def sample(index):
            made = random_sample(index)
            if index in fatal and pending[fatal.index(index)]:
                pending[fatal.index(index)] = False
                how()
            return made

        return Samples(40, sample)

    @pytest.mark.parametrize(
        ("how", "options"),
        [
            (lambda: os.kill(os.getpid(), signal.SIGKILL), {}),
            (lambda: os._exit(1), {"persistent_workers": True, "snapshot_every_n_steps": 3}),
            (lambda: time.sleep(600), {"timeout": 2}),
        ],
    )
    def test_the_batches_are_those_of_an_unbroken_run(self, how, options):
        def two_epochs(dataset):
            seed_all(0)
            loader = DataLoader(dataset, 2, num_workers=2, restart_workers=2, **options)
            return list(itertools.chain(loader, loader)), loader.stats()["restarts"]

        expected, _ = two_epochs(Samples(40))
        with pytest.warns(RuntimeWarning, match="Starting another") as caught:
            got, restarts = two_epochs(self.failing_once(how, 3, 29))
        assert_same(got, expected)
        assert sum(each.category is RuntimeWarning for each in caught) == restarts == 2

    @pytest.mark.parametrize(("allowed", "words"), [(9, "has ended 3 workers"), (1, "had its 1")])
    def test_it_gives_up_on_a_batch_that_always_kills(self, allowed, words):
        dataset = Samples(8, lambda index: os._exit(1) if index == 5 else index)
        with warnings.catch_warnings(), pytest.raises(RuntimeError, match=rf"\[4, 5\].*{words}"):
            warnings.simplefilter("ignore")
            list(DataLoader(dataset, 2, num_workers=2, restart_workers=allowed))

    def test_an_iterable_dataset_is_refused(self):
        with pytest.raises(ValueError, match="indexed"):
            iter(DataLoader(Stream(4), num_workers=1, restart_workers=1))

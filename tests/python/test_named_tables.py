"""share and cache among processes: names, deaths, stops, and a full /dev/shm."""

import json
import os
import shutil
import signal
import subprocess
import time

import pytest
from helpers import BUILD, FORK, PATIENCE, eventually, run_python, start_python
from table_helpers import Decoding, Probe, Records, record

import ringfeed

pytestmark = pytest.mark.unsanitized


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "shm").mkdir()
    monkeypatch.setenv("RINGFEED_DIR", str(tmp_path / "shm"))
    yield tmp_path / "shm"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_worker_gets_a_handle_and_not_the_contents(method):
    dataset = ringfeed.share(Probe(1000), quiet=True)
    loader = ringfeed.Loader(
        dataset, batch_size=None, num_workers=1, multiprocessing_context=method
    )
    assert list(loader) == [(1, record(each)) for each in range(1000)]


def rank(results, make, stay):
    index = ringfeed.share(name="index", make=make, quiet=True)
    results.put(index[0])
    stay.wait(PATIENCE)


def start_ranks(makes):
    results, stay = FORK.SimpleQueue(), FORK.Event()
    ranks = [FORK.Process(target=rank, args=(results, make, stay)) for make in makes]
    for each in ranks:
        each.start()
    return ranks, results, stay


def test_one_rank_builds_and_the_others_attach(folder):
    ranks, results, stay = start_ranks([lambda: time.sleep(2.5) or [os.getpid()]] * 4)
    builders = {results.get() for _ in ranks}
    assert len(builders) == 1 and builders < {each.pid for each in ranks}
    stay.set()
    for each in ranks:
        each.join()
    eventually(lambda: not os.listdir(folder))


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP, signal.SIGINT])
def test_another_rank_takes_over_from_a_builder_that_is_killed_or_stopped(fate, folder):
    began = FORK.Event()

    def make():
        began.set()
        os.kill(os.getpid(), fate)
        return ["first"]

    (first,), results, stay = start_ranks([make])
    began.wait(PATIENCE)
    index = ringfeed.share(name="index", make=lambda: ["second"])
    assert index == ["second"]
    if fate == signal.SIGSTOP:
        os.kill(first.pid, signal.SIGCONT)
        assert results.get() == "second"
        stay.set()
    first.join()
    del index
    assert not os.listdir(folder)


def test_ctrl_c_ends_the_wait_for_a_builder():
    def make():
        waiter = start_python(
            "import ringfeed; print(flush=True); ringfeed.share(name='a', make=list)"
        )
        waiter.stdout.readline()
        time.sleep(0.2)
        waiter.send_signal(signal.SIGINT)
        return [waiter.communicate(timeout=PATIENCE)[1]]

    assert "KeyboardInterrupt" in ringfeed.share(name="a", make=make)[0]


def test_the_program_may_end_while_a_daemon_thread_builds():
    run_python(
        """
        import threading, time, ringfeed
        def make():
            began.set()
            while True: time.sleep(0.001)
        began = threading.Event()
        threading.Thread(target=lambda: ringfeed.share(name="a", make=make), daemon=True).start()
        began.wait()
        """
    )


@pytest.mark.parametrize("make", [lambda: Records(1000), lambda: ringfeed.share(Records(1000))])
def test_make_may_return_a_dataset(make):
    built = ringfeed.share(name="dataset", make=make, version=1, quiet=True)
    again = ringfeed.share(name="dataset", make=pytest.fail, version=1)
    assert again is not built and again.rows is again.same_rows and again[7] == record(7)
    assert type(again.rows) is not list
    with pytest.raises(ringfeed.Error, match='version "1", not "2"'):
        ringfeed.share(name="dataset", make=pytest.fail, version=2)
    with pytest.raises(ValueError, match="in use as a share"):
        ringfeed.cache(repr, name="dataset", version=1)


def test_another_job_shares_a_named_cache_and_it_goes_with_its_last_user(folder, tmp_path):
    job = start_python(
        f"""
        import pathlib, signal, ringfeed, table_helpers
        source = table_helpers.Decoding(pathlib.Path({str(tmp_path / "theirs")!r}))
        cached = ringfeed.cache(source, name="decoded", version="1")
        print(len(list(cached)), flush=True)
        signal.pause()
        """
    )
    assert job.stdout.readline() == "40\n"
    source = Decoding(tmp_path / "ours")
    cached = ringfeed.cache(source, name="decoded", version="1")
    assert [each[0] for each in cached] == list(range(40)) and source.made() <= 5
    with pytest.raises(ringfeed.Error, match='version "1", not ""'):
        ringfeed.cache(source, name="decoded")
    with pytest.raises(ValueError, match="others use the cache's name"):
        ringfeed.cache(list(range(40)), name="decoded", version="1")[3]
    job.kill()
    job.communicate()
    assert os.listdir(folder) == ["ringfeed-table.decoded"] and cached[39][0] == 39
    del cached
    eventually(lambda: not os.listdir(folder))


def test_a_name_goes_even_if_every_user_is_killed(folder):
    job = start_python(
        """
        import signal, ringfeed
        cached = ringfeed.cache(repr, name="a")
        print(flush=True)
        signal.pause()
        """
    )
    job.stdout.readline()
    assert os.listdir(folder) == ["ringfeed-table.a"]
    os.killpg(job.pid, signal.SIGKILL)
    job.communicate()
    eventually(lambda: not os.listdir(folder))


def test_a_full_shm_is_a_miss_for_the_cache_and_an_error_for_share():
    small = 'mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", small, "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode != 0:
        pytest.skip("this system allows no mount namespace")
    said = run_python(
        """
        import contextlib, os, numpy as np, pytest, ringfeed
        make = lambda each: np.full(100_000, each, np.uint8)
        cached = ringfeed.cache(make, name="a", capacity="1GiB")
        with pytest.warns(RuntimeWarning, match="admits no more.*shm-size"):
            assert [cached(each % 20)[-1] for each in range(40)] == list(range(20)) * 2
        assert 0 < cached.stats()["hits"] < 10
        with contextlib.suppress(OSError), open("/dev/shm/filler", "wb", 0) as filler:
            while True: filler.write(bytes(4096))
        with pytest.warns(RuntimeWarning, match="a cache of its own"):
            assert ringfeed.cache(make, name="c")(3)[0] == 3
        os.remove("/dev/shm/filler")
        with pytest.raises(ringfeed.Error, match="/dev/shm has no room.*shm-size"):
            ringfeed.share(name="b", make=lambda: list(range(100_000)))
        print(ringfeed.share(list(range(100_000)))[-1])
        """,
        prefix=prefix,
        RINGFEED_DIR="",
    )
    assert said == "99999\n"


def test_inspect_ring_lists_both_and_cleans_what_is_dead(folder):
    def inspect(*words):
        command = [BUILD / "tools/inspect-ring", *words, "--interval", "0.01"]
        return subprocess.check_output(command, text=True)

    cached = ringfeed.cache(abs, name="listed", version=3, capacity="1MiB")
    shared = ringfeed.share([1, 2, 3])
    assert [cached(-1) for _ in range(4)] == [shared[0]] * 4
    stay = FORK.Event()
    child = FORK.Process(target=stay.wait)
    child.start()
    listed = json.loads(inspect("--pid", str(os.getpid()), "--json"))["tables"]
    stay.set()
    child.join()
    named = next(each for each in listed if each["name"] == "listed")
    assert (named["kind"], named["version"], named["hit_rate"]) == ("cache", "3", 0.75)
    assert named["users"] == sorted([os.getpid(), child.pid])
    assert any((each["kind"], each["entries"], each["hits"]) == ("share", 3, 1) for each in listed)
    row = inspect("listed").splitlines()[1].split()
    assert row[:2] + row[3:] == ["listed", "cache", "1", "1", "64", "KiB", "1", "MiB", "75%"]
    assert 'ringfeed_table_hits_total{table="listed"' in inspect("--prometheus")

    shutil.copy(folder / "ringfeed-table.listed", folder / "ringfeed-table.dead")
    assert "1 table removed, 1 in use" in inspect("--clean")
    assert os.listdir(folder) == ["ringfeed-table.listed"]

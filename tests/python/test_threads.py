"""Threads that share one object. `make test-pythons` runs these with no GIL too."""

import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import PATIENCE

import ringfeed

THREADS = 4


@pytest.fixture(autouse=True)
def the_gil_stays_off():
    yield
    assert not (sysconfig.get_config_var("Py_GIL_DISABLED") and sys._is_gil_enabled())


def together(*calls):
    start = threading.Barrier(len(calls))

    def run(call):
        start.wait()
        return call()

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(run, calls))


def numbered(number):
    return {"number": number, "data": np.full(20_000 if number % 50 == 0 else 3, number)}


def number_of(item):
    assert (item["data"] == item["number"]).all()
    return item["number"]


def test_threads_share_a_sender_and_a_receiver():
    each = 1000
    with ringfeed.Receiver(senders=1) as rx, ringfeed.Sender(rx.handle) as tx:

        def send(first):
            for number in range(first, first + each):
                tx.send(numbered(number), name=str(number) * 9)

        def receive():
            numbers = []
            for _ in range(each):
                numbers.append(number_of(rx.receive(PATIENCE)))
                name = rx.last_name
                assert name == name[: len(name) // 9] * 9
            return numbers

        senders = [lambda n=n: send(n * each) for n in range(THREADS)]
        got = together(*senders, *[receive] * THREADS)[THREADS:]
    assert sorted(number for some in got for number in some) == list(range(THREADS * each))
    for some in got:
        assert sorted(some) == sorted(some, key=lambda number: number // each)


def test_threads_reserve_in_one_sender():
    with ringfeed.Receiver(senders=1) as rx, ringfeed.Sender(rx.handle) as tx:

        def fill(value):
            for _ in range(50):
                with tx.reserve([(20_000, "int32")]) as batch:
                    batch[0][...] = value

        def receive():
            return [np.unique(rx.receive(PATIENCE)[0]).item() for _ in range(50 * THREADS)]

        got = together(receive, *[lambda n=n: fill(n) for n in range(THREADS)])[0]
    assert sorted(got) == sorted([*range(THREADS)] * 50)


def test_any_thread_may_close_in_the_middle():
    def until_closed(call):
        with pytest.raises(ringfeed.Error, match="closed|aborted"):
            while True:
                call()

    def one_round():
        rx = ringfeed.Receiver(senders=1)
        tx = ringfeed.Sender(rx.handle)
        busy = threading.Event()

        def receive():
            if number_of(rx.receive(PATIENCE)) == 1 and rx.stats()["datasets"] > 20:
                busy.set()

        closers = [lambda end=end: busy.wait(PATIENCE) and end.close() for end in (rx, rx, tx, tx)]
        users = [lambda: until_closed(receive), lambda: until_closed(lambda: tx.send(numbered(1)))]
        together(*users * 2, *closers)
        return rx.closed and tx.closed

    assert all(one_round() for _ in range(30))


def test_threads_share_a_cache_and_a_shared_list():
    records = ringfeed.share([{"id": n} for n in range(300)])
    load = ringfeed.cache(numbered)

    def read():
        return [number_of(load(record["id"])) for record in records]

    assert together(*[read] * THREADS) == [list(range(300))] * THREADS

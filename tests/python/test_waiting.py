"""Signals, threads and event loops."""

import asyncio
import contextlib
import os
import select
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import FORK, PATIENCE, eventually, run_python

import ringfeed


@contextlib.contextmanager
def interrupted():
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()  # It can run only if the wait lets go of the GIL.
    with pytest.raises(KeyboardInterrupt):
        yield
    timer.join()


def start_receiving(rx, pool):
    """Returns once that call has the receiver's turn."""
    waiting = pool.submit(rx.receive)
    eventually(lambda: "another thread" in str(pool.submit(rx.receive, 0).exception()))
    return waiting


def test_every_wait_answers_ctrl_c_and_loses_nothing():
    with (
        ringfeed.Receiver(senders=1, depth=1, capacity="64KiB") as rx,
        ringfeed.Sender(rx.handle) as tx,
    ):
        with interrupted():
            rx.receive()
        with interrupted():
            tx.send(np.zeros(1_000_000))
        with pytest.raises(TimeoutError):
            rx.receive(0.01)
        tx.send(1)
        with interrupted():
            tx.send(2)
        with interrupted():
            ringfeed.Sender("test-nobody", timeout=None)
        assert rx.receive() == 1


def test_threads_may_share_both_ends():
    with (
        ringfeed.Receiver(depth=2) as rx,
        ringfeed.Sender(rx.handle) as tx,
        ThreadPoolExecutor(6) as pool,
    ):
        for start in (0, 1, 2):
            pool.submit(
                lambda start=start: [tx.send(np.full(9000, n)) for n in range(start, 300, 3)]
            )
        takers = [pool.submit(lambda: [rx.receive(PATIENCE) for _ in range(100)]) for _ in range(3)]
        got = [each for taker in takers for each in taker.result()]
    assert sorted(each.min() + each.max() for each in got) == list(range(0, 600, 2))


def test_threads_that_give_up_their_turn_leave_it_to_one_at_a_time():
    def take(timeout):
        while len(got) < 300:
            with contextlib.suppress(TimeoutError):
                got.append(rx.receive(timeout))

    got = []
    with (
        ringfeed.Receiver(depth=1) as rx,
        ringfeed.Sender(rx.handle) as tx,
        ThreadPoolExecutor(4) as pool,
    ):
        takers = [pool.submit(take, timeout) for timeout in (0.0001, 0.0001, 0.0003, 0.001)]
        for number in range(300):
            tx.send(number, PATIENCE)
        for taker in takers:
            taker.result(PATIENCE)
        assert sorted(got) == list(range(300))

        waiting = start_receiving(rx, pool)
        with interrupted():
            rx.receive()
        tx.send("last")
        assert waiting.result(PATIENCE) == "last"
        assert rx.size() == 0


def test_a_signal_handler_cannot_enter_the_call_that_it_interrupts():
    previous = signal.signal(signal.SIGUSR1, lambda *_: rx.receive(PATIENCE))
    try:
        with ringfeed.Receiver() as rx, pytest.raises(ValueError, match="middle of a call"):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
            rx.receive(PATIENCE)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_closing_ends_a_wait_on_another_thread():
    rx = ringfeed.Receiver()
    with ThreadPoolExecutor() as pool:
        waiting = start_receiving(rx, pool)
        rx.close()
        assert isinstance(waiting.exception(PATIENCE), ringfeed.Stopped)


def test_daemon_threads_that_wait_do_not_spoil_the_exit():
    code = """
        import threading, time, ringfeed

        def poll(rx):
            while True:
                try:
                    rx.receive(0.0005)
                except TimeoutError:
                    pass

        for _ in range(4):
            threading.Thread(target=poll, args=(ringfeed.Receiver(),), daemon=True).start()
        time.sleep(0.05)
        print("done")
    """
    assert run_python(code) == "done\n"


def test_a_forked_child_cannot_use_or_end_what_it_inherits():
    def child():
        with pytest.raises(ValueError, match="fork"):
            tx.send(1)
        tx.close()
        rx.close()

    with ringfeed.Receiver(senders=1) as rx, ringfeed.Sender(rx.handle) as tx:
        rx.fileno()
        process = FORK.Process(target=child)
        process.start()
        process.join()
        tx.send(2)
        assert (process.exitcode, rx.receive(PATIENCE)) == (0, 2)


def test_fileno_is_readable_when_there_is_something():
    def readable(seconds):
        return bool(select.select([rx], [], [], seconds)[0])

    with ringfeed.Receiver() as rx, ringfeed.Sender(rx.handle) as tx:
        assert not readable(0.05)
        tx.send([np.zeros(1)])
        tx.send([np.zeros(2)])
        assert readable(PATIENCE)
        rx.receive_many(2)  # It has to put the second back.
        assert readable(0)
        rx.receive(0)
        assert not readable(0)


@pytest.mark.parametrize("device", [None, "host"])
def test_cancelling_receive_async_loses_nothing(device):
    def send():
        with ringfeed.Sender(rx.handle) as tx:
            for number in range(500):
                tx.send(number)
                if number % 7 == 0:
                    threading.Event().wait(0.002)

    async def receive():
        got, cancelled = [], 0
        while len(got) < 500:
            task = asyncio.ensure_future(rx.receive_async())
            await asyncio.sleep(0.0003 * (len(got) % 3))
            cancelled += task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                got.append(await task)
        return got + [each async for each in rx], cancelled

    with ringfeed.Receiver(senders=1, depth=1, device=device) as rx:
        sender = FORK.Process(target=send)
        sender.start()
        got, cancelled = asyncio.run(receive())
        sender.join()
    assert got == list(range(500))
    assert cancelled > 0


def test_several_tasks_wait_and_closing_wakes_them():
    async def main():
        tasks = [asyncio.ensure_future(rx.receive_async()) for _ in range(3)]
        await asyncio.sleep(0.01)
        tx.send(1)
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        rx.close()
        return await asyncio.gather(*tasks, return_exceptions=True)

    rx = ringfeed.Receiver()
    tx = ringfeed.Sender(rx.handle)
    assert sorted(type(each).__name__ for each in asyncio.run(main())) == [
        "Stopped",
        "Stopped",
        "int",
    ]

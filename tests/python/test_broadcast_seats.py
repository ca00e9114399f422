"""A broadcast's seat is taken again after its receiver has closed or died."""

import os
import signal

import numpy as np
import pytest
from helpers import FORK, PATIENCE, eventually

import ringfeed

NAME = f"test-seats-{os.getpid()}"


def batch(number):
    return np.full(100_000, number)


@pytest.mark.parametrize("name", [NAME, None], ids=["named", "unnamed"])
def test_each_trial_of_a_sweep_gets_the_last_ones_seat(name):
    options = {"senders": 1, "receivers": 2, "capacity": "4MiB"}
    with ringfeed.Receiver(name, **options) as staying, ringfeed.Sender(staying.handle) as tx:
        kept = []
        for number in range(10):
            with ringfeed.Receiver(name or staying.handle, **options) as trial:
                with pytest.raises(ringfeed.Error, match="every seat .* is taken"):
                    ringfeed.Receiver(staying.handle)
                tx.send(batch(number), PATIENCE)
                kept.append(trial.receive(PATIENCE))
                assert (trial.stats()["missed"], trial.stats()["datasets"]) == (number, 1)
            assert (staying.receive(PATIENCE) == number).all()
        assert all((each == number).all() for number, each in enumerate(kept))


def test_a_killed_receivers_seat_is_taken_while_the_sender_is_stopped():
    def send():
        with ringfeed.Sender(NAME) as tx:
            for number in range(8):
                tx.send(batch(number))

    def take_one_and_die():
        rx = ringfeed.Receiver(NAME)
        for _kept in rx:
            os.kill(os.getpid(), signal.SIGKILL)

    with ringfeed.Receiver(NAME, senders=1, depth=2, receivers=2) as staying:
        sender, doomed = (
            FORK.Process(target=each, daemon=True) for each in (send, take_one_and_die)
        )
        sender.start()
        doomed.start()
        doomed.join()
        assert doomed.exitcode == -signal.SIGKILL
        eventually(lambda: staying.size() == 2)
        os.kill(sender.pid, signal.SIGSTOP)
        try:
            newcomer = ringfeed.Receiver(NAME)
        finally:
            os.kill(sender.pid, signal.SIGCONT)
    with newcomer:
        assert [int(each[-1]) for each in newcomer] == list(range(2, 8))
    sender.join()
    assert sender.exitcode == 0


@pytest.mark.parametrize("device", [None, "host"])
@pytest.mark.parametrize("ordered", [False, True])
def test_only_a_newcomers_first_epoch_is_partial_though_a_sender_ran_ahead(device, ordered):
    def send_epoch(lane, *numbers):
        with ringfeed.Sender(staying.handle, lane=lane) as tx:
            for number in numbers:
                tx.send(batch(number), PATIENCE)

    def epoch(rx):
        return sorted(int(np.from_dlpack(each)[-1]) for each in rx)

    with ringfeed.Receiver(senders=2, receivers=2, depth=8, ordered=ordered) as staying:
        ringfeed.Receiver(staying.handle, device=device).close()
        send_epoch(0, 0)
        send_epoch(1, 1)
        send_epoch(0, 10)
        send_epoch(0, 20, 22)
        with ringfeed.Receiver(staying.handle, device=device) as newcomer:
            send_epoch(1, 11)
            send_epoch(1, 21)
            assert [epoch(staying) for _ in range(3)] == [[0, 1], [10, 11], [20, 21, 22]]
            send_epoch(0, 30, 32, 34)  # Into any block that the newcomer does not protect.
            assert [epoch(newcomer) for _ in range(2)] == [[11], [20, 21, 22]]
            assert newcomer.stats()["missed"] == 3


def test_a_drain_leaves_its_seat_and_takes_another_drains():
    options = {"senders": 1, "receivers": 2, "capacity": "4MiB"}
    with ringfeed.Receiver(**options) as staying, ringfeed.Sender(staying.handle) as tx:
        kept = []
        for number in range(0, 12, 2):
            with ringfeed.Receiver(staying.handle, device="host") as trial:
                for each in (number, number + 1):  # The trial leaves the second unread.
                    tx.send(batch(each), PATIENCE)
                    assert (staying.receive(PATIENCE) == each).all()
                kept.append(np.from_dlpack(trial.receive(PATIENCE)))
        assert all((each == 2 * nth).all() for nth, each in enumerate(kept))

"""One transport between two pinned processes. The receiver keeps the time."""

import gc
import itertools
import os
import signal
import time
from collections.abc import Callable
from typing import NoReturn

from bench.arrays.stream import DISTINCT, Stream
from bench.arrays.transports import Transport
from bench.cases import Reading, TrialError
from bench.isolation import FORK, TIME_LIMIT


def time_transport(make: Callable[[Stream], Transport], stream: Stream, seconds: float) -> Reading:
    """To be run by `isolated`, as it pins this process."""
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        raise TrialError("the sender and the receiver need a CPU each, and there is only one")
    gc.freeze()  # Or a contender that makes garbage would pay for walking all that was imported.
    transport, receiver_is_open = make(stream), FORK.Event()

    def send_for_ever() -> None:
        signal.alarm(2 * TIME_LIMIT)  # In case the suite is killed.
        os.sched_setaffinity(0, {cpus[1]})
        receiver_is_open.wait()
        send = transport.sender()
        for array in itertools.cycle(stream.arrays):
            send(array)

    def sender_ended(*_: object) -> NoReturn:
        raise TrialError(f"the sender ended, with exit code {sender.exitcode}")

    sender = FORK.Process(target=send_for_ever)
    sender.start()
    signal.signal(signal.SIGCHLD, sender_ended)
    os.sched_setaffinity(0, {cpus[0]})
    receive, digest = transport.receiver(), stream.digest
    receiver_is_open.set()
    digests = stream.digests * (stream.lap // DISTINCT)

    def receive_lap() -> None:
        for expected in digests:
            if digest(receive()) != expected:
                raise TrialError("an array arrived with the wrong bytes, or out of turn")

    try:
        stream.warm_up(receive_lap)
        cpu_before = time.process_time_ns() + _cpu_ns(sender.pid)
        count, elapsed = stream.run(receive_lap, seconds)
        cpu = time.process_time_ns() + _cpu_ns(sender.pid) - cpu_before
    finally:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        sender.kill()  # Before it can see the receiver go.
    return {"rate": count / elapsed, "cpu_ns_per_byte": cpu / (count * stream.size)}


def _cpu_ns(pid: int) -> int:
    return time.clock_gettime_ns(~pid << 3 | 2)  # What clock_getcpuclockid(3) gives on Linux.

"""The cases of ringfeed_bench, which cases.cpp lists, in suites."""

import functools
import itertools
import re
import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

from bench.cases import Outcome, Plan, Reading
from bench.machine import await_two_cores
from bench.native import program

PACKAGES: tuple[str, ...] = ()
BETWEEN_PROCESSES = ("iceoryx", "message_queue", "ZeroMQ", "socket")
TRIES = 3
"""Of each contender in a round. Their median counts."""
MOST_ROUNDS = 5
LONG = re.compile(r"latency/|idle/|senders/|.*/256 MiB|scaling/(datasets|bytes, from 24|kept)")
"""These have one try in a round."""
QUICK = re.compile(
    r"throughput/(64 B|4 KiB)/|throughput/(1|32) MiB/(channel|bare|iceoryx|memcpy)|round trip/"
    r"|senders/64 B/channel, (1|64)$|scaling/(datasets|.* from (10|400 B)/)|devices/.* 32 MiB"
    r"|micro/"
)


def _median(tries: list[Reading]) -> Reading:
    return {key: statistics.median(each[key] for each in tries) for key in tries[0]}


def _outcomes(tables: tuple[str, ...], plan: Plan) -> Iterator[Outcome]:
    cases = [
        name
        for name in program.names()
        if name.split("/")[0] in tables and (not plan.quick or QUICK.match(name))
        if plan.wants(name.split("/")[1])
    ]
    return outcomes_of(cases, plan)


def outcomes_of(
    cases: list[str],
    plan: Plan,
    most_tries: int = TRIES,
    condition: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Iterator[Outcome]:
    """The trials run inside `condition()`."""
    for (table, row), group in itertools.groupby(cases, lambda name: name.split("/")[:2]):
        contenders = {name.split("/", 2)[2]: name for name in group}
        outcome = Outcome.begin(table, row)
        outcome.cache_line_ns.append(await_two_cores())
        is_long = plan.quick or LONG.match(f"{table}/{row}")
        rounds, tries = min(plan.rounds, MOST_ROUNDS), 1 if is_long else most_tries
        with condition():
            report = program.run(list(contenders.values()), rounds * tries, plan.seconds)
        for contender, name in contenders.items():
            if name in report.failures:
                outcome.fail(contender, report.failures[name])
                continue
            each = report.readings[name]
            outcome.readings[contender] = [
                _median(each[first : first + tries]) for first in range(0, len(each), tries)
            ]
        yield outcome


throughput = functools.partial(_outcomes, ("throughput",))
senders = functools.partial(_outcomes, ("senders",))
latency = functools.partial(_outcomes, ("round trip", "latency", "idle"))
scaling = functools.partial(_outcomes, ("scaling",))
devices = functools.partial(_outcomes, ("devices",))
micro = functools.partial(_outcomes, ("micro",))

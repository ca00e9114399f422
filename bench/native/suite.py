"""Which trials of ringfeed_trial are compared."""

import functools
from collections.abc import Callable, Iterator
from itertools import cycle, islice

from bench.cases import Case, Plan, Reading, size_name
from bench.native import program

KIB, MIB = 1 << 10, 1 << 20
SUBJECTS = {
    "channel": "channel",
    "channel, named": "named-channel",
    "ring": "ring",
    "bare ring": "bare",
    "iceoryx": "iceoryx",
    "iceoryx, WaitSet": "iceoryx-wait-set",
    "message_queue": "message-queue",
    "ZeroMQ": "zeromq",
    "socket": "socket",
    "moodycamel": "moodycamel",
}
BETWEEN_PROCESSES = ("iceoryx", "message_queue", "ZeroMQ", "socket")
ICEORYX_DEPTH = 256  # The most that it is built for.
TRIES = 3

PACKAGES: tuple[str, ...] = ()
Trial = Callable[[], Reading]


def depth_for(size: int) -> int:
    """As many as fill ringfeed's smallest usual ring, and four at least."""
    return max(256 * KIB // size, 4)


def trial(plan: Plan, scenario: str, name: str, size: int = 64, **options: float) -> Trial:
    options = {"size": size, "depth": depth_for(size), "seconds": plan.seconds} | options
    run = program.run
    if name.startswith("iceoryx"):
        run, options["depth"] = program.run_with_roudi, min(options["depth"], ICEORYX_DEPTH)
    return functools.partial(run, scenario, SUBJECTS.get(name, name), **options)


def best_of(*trials: Trial) -> Trial:
    """A host may put the two CPUs near or far apart for each trial, which outweighs all else. So
    every contender has as many tries in a round, whether or not it has settings to try."""

    def speed(reading: Reading) -> float:
        return reading.get("rate") or 1 / reading["round_trip_ns"]

    return lambda: max((each() for each in islice(cycle(trials), TRIES)), key=speed)


def with_tries(contenders: dict[str, Trial]) -> dict[str, Trial]:
    return {name: best_of(each) for name, each in contenders.items()}


def flood(plan: Plan, name: str, size: int) -> Trial:
    """ringfeed has its defaults. The others try a few settings."""
    with_options = functools.partial(trial, plan, "flood", name, size)
    trials = [with_options()]
    if name == "bare ring" and size <= 4 * KIB:
        trials += [
            with_options(pause_ns=2000),
            with_options(pause_ns=6000, depth=16 * depth_for(size)),
        ]
    elif name not in ("channel", "channel, named", "ring", "socket"):
        # Which depth suits the caches depends on the CPU.
        other = 2 if size >= MIB else 128 if size == 64 else 16 * depth_for(size)
        trials.append(with_options(depth=other))
    return best_of(*trials)


def throughput(plan: Plan) -> Iterator[Case]:
    sizes = (64, 4 * KIB, 64 * KIB, MIB, 4 * MIB, 32 * MIB, 256 * MIB)
    for size in (64, 4 * KIB, MIB, 32 * MIB) if plan.quick else sizes:
        contenders = {"channel": flood(plan, "channel", size)}
        if size <= 4 * KIB:
            contenders |= {
                "channel, named": flood(plan, "channel, named", size),
                "channel, shapes changing": best_of(
                    trial(plan, "flood", "channel", size, shapes=3)
                ),
                "ring": flood(plan, "ring", size),
            }
        peers = ["iceoryx"] if plan.quick and size >= MIB else [*BETWEEN_PROCESSES, "moodycamel"]
        contenders |= {name: flood(plan, name, size) for name in ("bare ring", *peers)}
        contenders["memcpy"] = functools.partial(
            program.run, "memcpy", size=size, seconds=plan.seconds / 2
        )
        most_rounds = 3 if size > 32 * MIB else 5 if size in (64 * KIB, 4 * MIB) else None
        yield Case("throughput", size_name(size), contenders, most_rounds)


def senders(plan: Plan) -> Iterator[Case]:
    """Long trials, as 64 senders take turns at a CPU."""
    seconds = 2 * plan.seconds
    for size in (64,) if plan.quick else (64, 4 * KIB, MIB):
        many = functools.partial(trial, plan, "flood", size=size, seconds=seconds)
        contenders = {
            f"channel, {count}": many("channel", senders=count)
            for count in ((1, 64) if plan.quick else (1, 4, 16, 64))
        }
        for name in () if plan.quick else BETWEEN_PROCESSES:
            # Two of them have one queue for all, which gets as much room as ringfeed's lanes.
            queues = 64 if name in ("iceoryx", "message_queue") else 1
            contenders[f"{name}, 64"] = many(name, senders=64, depth=queues * depth_for(size))
        yield Case("senders", size_name(size), with_tries(contenders), 3)


def latency(plan: Plan) -> Iterator[Case]:
    names = ("ring", "channel", "bare ring", *BETWEEN_PROCESSES, "moodycamel")
    contenders = {name: trial(plan, "round-trip", name) for name in names}
    contenders["bare ring"] = trial(plan, "round-trip", "bare ring", depth=4)  # Its quickest.
    contenders["cache line"] = functools.partial(program.run, "cache-line", seconds=plan.seconds)
    yield Case("round trip", "64 B", with_tries(contenders))
    if plan.quick:
        return

    names = ("channel", "iceoryx, WaitSet", *BETWEEN_PROCESSES)
    for size, pace, seconds in ((64, 20_000, 0.5), (64, 2_000, 1.5), (MIB, 1_000, 1.5)):
        contenders = {
            name: trial(plan, "paced", name, size, pace=pace, seconds=seconds) for name in names
        }
        yield Case("latency", f"{size_name(size)}, {pace:,} a second", contenders, 5)

    contenders = {name: trial(plan, "idle", name, seconds=0.5) for name in names}
    contenders["channel, 256 senders"] = trial(plan, "idle", "channel", senders=256, seconds=1)
    yield Case("idle", "64 B", contenders, 3)


def scaling(plan: Plan) -> Iterator[Case]:
    def pair(row: str, once: dict[str, float], tenfold: dict[str, float]) -> Case:
        channel = functools.partial(trial, plan, "flood", "channel")
        return Case(
            "scaling", row, with_tries({"once": channel(**once), "tenfold": channel(**tenfold)}), 5
        )

    yield pair("datasets of 64 B", {}, {"seconds": 10 * plan.seconds})
    for count in (10,) if plan.quick else (1, 10, 100, 1000):
        yield pair(
            f"tensors of 64 B, from {count:,}",
            {"size": 64 * count, "tensors": count},
            {"size": 640 * count, "tensors": 10 * count},
        )
    for size in (400,) if plan.quick else (400, 40 * KIB, 400 * KIB, 4 * MIB, 24 * MIB):
        yield pair(f"bytes, from {size_name(size)}", {"size": size}, {"size": 10 * size})


def devices(plan: Plan) -> Iterator[Case]:
    for device in program.run("describe")["devices"]:
        for ours, bare in (("drain", "bare-write"), ("outfeed", "bare-read")):
            for size in (32 * MIB,) if plan.quick else (4 * MIB, 32 * MIB):
                run = functools.partial(program.run, size=size, seconds=plan.seconds)
                contenders = {
                    "ringfeed": functools.partial(run, ours, device),
                    "bare copy": functools.partial(run, bare, device),
                }
                yield Case("devices", f"{ours}, {device}, {size_name(size)}", contenders, 5)
